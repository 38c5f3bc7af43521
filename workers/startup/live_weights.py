"""Replacing one rank's weights while it serves, and giving up its memory to a trainer."""

import gc
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch

from seriatim.workers.errors import StartupError
from seriatim.workers.layers.keepers import Checker, Overwriter
from seriatim.workers.layers.loader import Keeper
from seriatim.workers.loader.reader import WeightReader, digests_of
from seriatim.workers.models.decoder import Decoder
from seriatim.workers.models.weight_set import open_weights
from seriatim.workers.protocol.tensors import WeightSet
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.startup.host_memory import free_memory, trim_heap


class _Checked(NamedTuple):
    version: WeightSet
    digest: str
    decoder: Decoder | None  # If there was room to load it beside the one in use.


class LiveWeights:
    """New weights are checked on a spare thread, and switched to between plans.

    A CPU with memory to spare loads them on that thread too, so the switch takes no time. A GPU writes them
    over the old ones, so its graphs stay valid. `neighbours` ranks share this node's memory.
    """

    def __init__(self, runner: ModelRunner, version: WeightSet | None = None, neighbours: int = 1) -> None:
        self._runner = runner
        self._version = version
        self._neighbours = neighbours
        self._thread = ThreadPoolExecutor(1, "weights")
        self._proposed: Future[_Checked] | None = None

    def propose(self, version: WeightSet | None, has_tower: bool) -> None:
        """With None, the last proposal is dropped."""
        self._proposed = None if version is None else self._thread.submit(self._check, version, has_tower)

    def verdict(self, wait: bool = False) -> str | None:
        """None while the check runs, and then what is wrong with the proposal, which may be nothing."""
        if self._proposed is None or not (wait or self._proposed.done()):
            return None
        error = self._proposed.exception()
        return "" if error is None else str(error) if isinstance(error, StartupError) else repr(error)

    def switch(self) -> str:
        """To the proposal. Returns the new fingerprint. Nothing in the cache may be read again."""
        if self._proposed is None:
            raise RuntimeError("no weights were proposed")
        runner = self._runner
        self._version, runner.weights_digest, decoder = self._proposed.result()
        self._proposed = None
        if runner.model.has_weights and decoder:
            runner.model.use(decoder)
        elif runner.model.has_weights and not (runner.device.runs_ahead and self._overwrite()):
            had_cache = runner.has_cache
            self.set_awake(False, False)
            self.set_awake(True, had_cache)
        return runner.fingerprint

    def set_awake(self, weights: bool, cache: bool) -> str:
        """Free or restore each. Returns the fingerprint, which follows files that changed meanwhile."""
        runner = self._runner
        model = runner.model
        if not (weights and cache):
            runner.release_cache()
            if not weights:
                model.use(None)
                model.kernels.forget_weights()
            gc.collect()
            trim_heap()
            runner.device.release_memory()
        if weights and not model.has_weights:
            reader = open_weights(runner.config, self._version)
            model.use(model.read(reader, Keeper(model.kernels), is_between_passes=True))
            runner.weights_digest = reader.digest()
        if weights and cache and not runner.has_cache:
            runner.allocate_cache(runner.num_blocks, max_length=runner.max_length)
        return runner.fingerprint

    def _check(self, version: WeightSet, has_tower: bool) -> _Checked:
        runner = self._runner
        model = runner.model
        reader = open_weights(runner.config, version)
        if has_tower and self._tower_of(reader) != self._tower_of(open_weights(runner.config, self._version)):
            raise StartupError(
                "the vision tower's tensors differ from those in use, and only a restart loads those"
            )
        share = reader.num_bytes // (runner.communicator.size * runner.stages.size)
        has_room = 2 * share * self._neighbours < free_memory()
        if runner.device.runs_ahead or not (has_room and model.has_weights):
            model.read(reader, Checker(model.kernels))
            return _Checked(version, reader.digest(), None)
        model.kernels.forget_weights()
        return _Checked(version, reader.digest(), model.read(reader, Keeper(model.kernels)))

    def _tower_of(self, reader: WeightReader) -> dict[str, str]:
        prefixes = self._runner.config.spec.vision.tower_prefixes if self._runner.config.spec.vision else ()
        return digests_of({name: each for name, each in reader.sources.items() if name.startswith(prefixes)})

    def _overwrite(self) -> bool:
        """Returns whether the graphs still hold. If not, the weights are in no state to be used."""
        model = self._runner.model
        keeper = Overwriter(model.decoder.keeper)
        try:
            model.use(model.read(open_weights(model.config, self._version), keeper, is_between_passes=True))
        except torch.OutOfMemoryError:
            return False
        return keeper.finish()
