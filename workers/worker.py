"""One rank of an engine: the methods that an executor's `collective_rpc` can name."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from seriatim.workers.protocol.grammar import CompiledGrammar
from seriatim.workers.protocol.scheduler_output import ModelRunnerOutput, SchedulerOutput
from seriatim.workers.protocol.tensors import AdapterFiles, WeightSet

if TYPE_CHECKING:
    from seriatim.workers.runner.model_runner import ModelRunner
    from seriatim.workers.vision.prompt_images import Embeddings


class WorkerBase:
    """A loaded rank, in this process or inside the Worker actor. Its calls run one at a time, in order."""

    def __init__(self, runner: "ModelRunner") -> None:
        from seriatim.workers.startup.live_weights import LiveWeights

        self.runner = runner
        self.weights = LiveWeights(runner)

    def execute(self, plan: SchedulerOutput | None) -> ModelRunnerOutput | None:
        return self.runner.execute(plan)

    def ping(self) -> None:
        """It returns once every earlier call has."""

    def add_grammar(self, compiled: CompiledGrammar) -> None:
        self.runner.grammars.add(compiled)

    def has_grammar(self, key: str) -> bool:
        return self.runner.grammars.is_ready(key)

    def drop_grammars(self, keys: Sequence[str]) -> None:
        self.runner.grammars.drop(keys)

    def add_adapter(self, key: str, files: AdapterFiles) -> None:
        self.runner.adapters.add(key, files)

    def adapter_verdict(self, key: str, wait: bool = False) -> str | None:
        return self.runner.adapters.verdict(key, wait)

    def drop_adapters(self, keys: Sequence[str]) -> None:
        self.runner.adapters.drop(keys)

    def propose_weights(self, version: WeightSet | None, has_tower: bool) -> None:
        self.weights.propose(version, has_tower)

    def weights_verdict(self, wait: bool = False) -> str | None:
        return self.weights.verdict(wait)

    def switch_weights(self) -> str:
        return self.weights.switch()

    def set_awake(self, weights: bool, cache: bool) -> str:
        return self.weights.set_awake(weights, cache)

    def add_image(self, key: str, embeddings: "Embeddings") -> None:
        """On Ray the array lies in shared memory, so a node's ranks hold one copy."""
        self.runner.embeddings[key] = embeddings

    def has_image(self, key: str) -> bool:
        return key in self.runner.embeddings

    def drop_images(self, keys: Sequence[str]) -> None:
        for key in keys:
            self.runner.embeddings.pop(key, None)  # One that failed to encode never came.
