"""Drafts from a smaller model with the same tokenizer."""

from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata
from seriatim.workers.config.worker import Speculation
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.models.causal_lm import CausalLM
from seriatim.workers.spec_decode.model_proposer import Feed, ModelProposer, Slot
from seriatim.workers.spec_decode.proposer import Target


class DraftModelProposer(ModelProposer):
    """Runs any family that can be served."""

    def __init__(self, speculation: Speculation, target: Target) -> None:
        super().__init__(speculation, target)
        self._model = CausalLM(self._config, self._weights, self._kernels, SingleRank())
        self._caches = self._model.new_caches(self._num_blocks)

    def _valid_inputs(self, slot: Slot, tokens: list[int]) -> int:
        if len(tokens) - slot.first > self._context:
            slot.first = len(tokens) - max(1, self._context // 2)
            slot.inputs = []
        # Only the last draft can be wrong. The last token is always fed, for its logits.
        valid = max(0, len(slot.inputs) - self._speculation.num_tokens)
        most = min(len(slot.inputs), len(tokens) - slot.first - 1)
        while valid < most and slot.inputs[valid] == tokens[slot.first + valid]:
            valid += 1
        return min(valid, most)

    def _forward(
        self, feeds: list[Feed], tokens: Tensor, metadata: list[AttentionMetadata], step: int
    ) -> None:
        self._model.forward(tokens, metadata, self._caches)

    def _score(self, rows: Tensor, out: Tensor) -> None:
        """Two models of a family may pad their vocabularies differently."""
        logits = self._model.logits(rows)[:, : out.shape[1]]
        out[:, : logits.shape[1]] = logits
        out[:, logits.shape[1] :] = float("-inf")
