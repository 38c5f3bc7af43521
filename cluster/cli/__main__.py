"""`python -m seriatim.cluster.cli` is the `seriatim` command."""

import sys

from seriatim.cluster.cli.main import main

sys.exit(main())
