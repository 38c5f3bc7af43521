"""Where Seriatim keeps what it can compute again."""

import os
from pathlib import Path


def cache_dir() -> Path:
    if chosen := os.environ.get("SERIATIM_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "seriatim"
