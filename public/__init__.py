"""Seriatim: same request, same bytes."""

import sys

# kernels/ has no __init__.py, so an editable install finds it only through setuptools' own entry.
__path__.extend(entry for entry in sys.path if entry.startswith("__editable__.seriatim-"))
