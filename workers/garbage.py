"""The garbage collector's settings for a process that handles every token."""

import gc

# Each token makes a few tuples that live until it is sent. At Python's 700, the collector walks them often.
_YOUNG_OBJECTS = 50_000


def collect_rarely() -> None:
    """Call it once the process has started. What it has loaded by then is never walked again."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
