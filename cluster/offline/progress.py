"""The progress bar of offline work."""

import time
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

Progress = bool | Callable[..., Any]  # Whether to show one, or what makes it in place of tqdm.


class ProgressBar:
    """Counts requests that have ended, and shows the rates of their tokens."""

    def __init__(self, use_tqdm: Progress, total: int, num_done: int = 0) -> None:
        make: Callable[..., Any] = use_tqdm if callable(use_tqdm) else tqdm
        options = {"total": total, "initial": num_done, "desc": "Processed prompts", "dynamic_ncols": True}
        self._bar = make(**options) if use_tqdm else None
        self._started = time.monotonic()
        self._num_input = self._num_output = 0

    def add(self, num_input_tokens: int, num_output_tokens: int) -> None:
        if self._bar is None:
            return
        self._num_input += num_input_tokens
        self._num_output += num_output_tokens
        seconds = time.monotonic() - self._started
        rates = f"{self._num_input / seconds:,.0f} in, {self._num_output / seconds:,.0f} out"
        self._bar.set_postfix_str(f"tokens/s: {rates}", refresh=False)
        self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
