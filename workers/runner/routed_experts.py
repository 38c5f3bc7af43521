"""Which experts each token went to. They are kept by KV block, so a cached prefix has them too."""

from collections.abc import Sequence

import numpy as np

from seriatim.workers.devices.base import Array, Device, Download
from seriatim.workers.layers.moe import routes_buffer
from seriatim.workers.models.causal_lm import CausalLM
from seriatim.workers.protocol.scheduler_output import SequenceOutput
from seriatim.workers.runner.sequence_states import SequenceState


class RoutedExperts:
    """A copy on the host, as [slots, layers, k]. A dense layer's entries are zeros."""

    def __init__(self, model: CausalLM, device: Device) -> None:
        self._device = device
        self._block_size = model.config.block_size
        self._of_pass = routes_buffer(model.workspace, model.config.spec)
        self._pending: tuple[Array, Download] | None = None
        self.allocate(0)

    def allocate(self, num_blocks: int) -> None:
        layers, _, k = self._of_pass.shape
        self._stored = np.empty((num_blocks * self._block_size, layers, k), np.uint16)

    def note(self, spans: Sequence[tuple[SequenceState, int, int]]) -> None:
        """Call it after their pass is launched, once the one before has been settled."""
        slots = np.concatenate([self._slots(*span) for span in spans])
        self._pending = slots, self._device.download(self._of_pass[:, : len(slots)].contiguous())

    def settle(self) -> None:
        if self._pending:
            slots, download = self._pending
            self._stored[slots] = download()[0].swapaxes(0, 1)
            self._pending = None

    def attach(self, seq: SequenceState, output: SequenceOutput) -> SequenceOutput:
        """A sampled token's record gets the position that predicted it. The first gets the whole prompt."""
        prompt_len = seq.new_seq.prompt_len
        num_reported = sum(record.failure is None for record in output.records)
        records = list(output.records)
        for index, position in enumerate(range(seq.next_record - num_reported, seq.next_record)):
            if position >= prompt_len:
                start = (
                    min(position, seq.params.routed_experts_from) if position == prompt_len else position - 1
                )
                records[index] = records[index]._replace(
                    experts=self._stored[self._slots(seq, start, position)].tobytes()
                )
        return output._replace(records=tuple(records))

    def _slots(self, seq: SequenceState, start: int, stop: int) -> Array:
        size = self._block_size
        blocks, offsets = np.divmod(np.arange(start, stop), size)
        own = np.array(seq.blocks[start // size : -(-stop // size)], np.int64)
        return np.asarray(own[blocks - start // size] * size + offsets)
