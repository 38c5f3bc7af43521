"""The LoRA adapters that one rank holds: many on the host, and a few in the slots that passes read."""

import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from seriatim.kernels.lora import Groups, Lora
from seriatim.workers.devices.base import Device
from seriatim.workers.errors import StartupError
from seriatim.workers.layers.adapters import AdapterFitter
from seriatim.workers.layers.context import AdapterRows
from seriatim.workers.loader.reader import FLOATS, TYPES, LazyTensor
from seriatim.workers.models.causal_lm import CausalLM
from seriatim.workers.protocol.tensors import AdapterFiles
from seriatim.workers.runner.staging import IntBuffer

_T = TypeVar("_T")
_WORK_S = 0.001
_REST_S = 0.005


class AdapterStore:
    """The engine says which to hold, and each plan which slot an adapter has."""

    def __init__(self, model: CausalLM, device: Device) -> None:
        config = self._config = model.config
        self._own_layers = model.own_layers
        self._sites = model.decoder.lora_sites
        self._num_slots = config.lora.num_slots if config.lora else 0
        self._thread = ThreadPoolExecutor(1, "adapters")
        self._held: dict[str, Future[list[Lora | None]]] = {}
        self._placed: dict[int, str] = {}
        self._slots, self._pairs = (IntBuffer(config.max_num_batched_tokens, device) for _ in range(2))
        self._starts = IntBuffer(self._num_slots + 1, device)
        # A graph cannot leave kernels out, so there they are always launched, and return early.
        self._is_always_on = device.runs_ahead and self._num_slots > 0
        self._is_on = self._is_always_on
        self._staged_at = -1.0

    def add(self, key: str, files: AdapterFiles) -> None:
        """It is packed on a spare thread, so that no step waits."""
        self._held[key] = self._thread.submit(self._pack, files)

    def verdict(self, key: str, wait: bool = False) -> str | None:
        """None while it is being packed, and then what is wrong with it, which may be nothing."""
        if not (wait or self._held[key].done()):
            return None
        if wait:  # No pass runs meanwhile, so packing need not rest.
            self._staged_at = -1.0
        error = self._held[key].exception()
        return "" if error is None else str(error) if isinstance(error, StartupError) else repr(error)

    def drop(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._held.pop(key, None)

    def place(self, slot: int, key: str) -> None:
        if self._placed.get(slot) != key:
            for site, packed in zip(self._sites, self._held[key].result(), strict=True):
                count = len(site.lora.a) // self._num_slots
                site.lora.place(slot * count, count, packed)
            self._placed[slot] = key

    @contextmanager
    def always_on(self) -> Iterator[None]:
        """Passes then launch the adapters' kernels though no row has one, which compiles them."""
        before, self._is_always_on = self._is_always_on, self._num_slots > 0
        try:
            yield
        finally:
            self._is_always_on = before

    def stage(self, slots: Sequence[int], lengths: Sequence[int]) -> None:
        """For a pass of spans with these slots and lengths."""
        self._staged_at = time.monotonic()
        self._is_on = self._is_always_on or max(slots, default=-1) >= 0
        if self._is_on:
            by_token = np.repeat(slots, lengths)
            adapted = np.flatnonzero(by_token >= 0)
            self._slots.fill(by_token)
            self._pairs.fill(adapted[np.argsort(by_token[adapted], kind="stable")])
            self._starts.fill(np.cumsum(np.bincount(by_token[adapted] + 1, minlength=self._num_slots + 1)))

    def rows(self, count: int) -> AdapterRows | None:
        """What was last staged."""
        if not self._is_on:
            return None
        return AdapterRows(
            self._slots.tensor[:count], Groups(self._starts.tensor, self._pairs.tensor[:count])
        )

    def _pack(self, files: AdapterFiles) -> list[Lora | None]:
        dtype: torch.dtype = getattr(torch, self._config.dtype)
        for name, each in files.tensors.items():
            if TYPES.get(each.stored_type) not in FLOATS:
                raise StartupError(f"its tensor {name} is of type {each.stored_type}, which is not supported")
        tensors = ((name, LazyTensor(each, dtype)[()]) for name, each in files.with_data().items())
        fitter = AdapterFitter(files, self._paced(tensors), self._config)
        fitted = fitter.fit(self._paced(self._sites), self._own_layers)
        return [
            site.lora.packed(units) if units else None
            for site, units in self._paced(zip(self._sites, fitted, strict=True))
        ]

    def _paced(self, items: Iterable[_T]) -> Iterator[_T]:
        """Packing takes the interpreter's lock from the passes, so while they run it is spread over many."""
        rested_at = time.thread_time()
        for item in items:
            yield item
            if time.thread_time() - rested_at > _WORK_S and time.monotonic() - self._staged_at < 1:
                time.sleep(_REST_S)
                rested_at = time.thread_time()
