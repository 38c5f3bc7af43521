"""`seriatim check-gpu`, from a checkout that is not installed."""

import argparse
import sys
from pathlib import Path
from types import ModuleType

# The checkout's folders become seriatim.cluster and so on, as they would once installed.
sys.modules["seriatim"] = ModuleType("seriatim")
sys.modules["seriatim"].__path__ = [str(Path(__file__).resolve().parents[1])]

if __name__ == "__main__":
    from seriatim.cluster.cli.gpu_check import command

    parser = argparse.ArgumentParser(description=__doc__)
    command.add_arguments(parser)
    sys.exit(command.run(parser.parse_args()))
