"""The recurrent layers' states on one rank, and which slots each token of a pass reads and writes."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from seriatim.kernels.recurrent import NO_SLOT, RecurrentState
from seriatim.workers.config.worker import StateSlots
from seriatim.workers.devices.base import Device
from seriatim.workers.models.causal_lm import CausalLM
from seriatim.workers.runner.sequence_states import SequenceState
from seriatim.workers.runner.staging import IntBuffer


class RecurrentStates:
    """A sequence's own slot has the state after its last certain token.

    The state after each token of a draft goes to a spare slot, and is copied over only if that token was
    right.
    """

    def __init__(self, model: CausalLM, device: Device) -> None:
        self._model = model
        self._table = IntBuffer(3 * model.config.max_num_batched_tokens, device)
        # Each with its certain length, and its first spare slot.
        self._drafted: list[tuple[SequenceState, int, int]] = []
        self.slots = StateSlots()
        self.states: list[RecurrentState] = []

    def allocate(self, num_blocks: int) -> None:
        self.slots = self._model.config.state_slots(num_blocks)
        self.states = self._model.new_states(self.slots.total)

    def release(self) -> None:
        self.states = []

    def stage(self, spans: Sequence[tuple[SequenceState | None, int, int]]) -> None:
        """Each span is a sequence, or None for padding, with a start and a stop."""
        table = np.full((sum(stop - start for _, start, stop in spans), 3), NO_SLOT, np.int32)
        spare = self.slots.drafts.start
        self._drafted = []
        end = 0
        for seq, start, stop in spans:
            rows = table[end : (end := end + stop - start)]
            if seq is None:
                continue
            new_seq = seq.new_seq
            # A warm-up's sequences may have no slot.
            own = new_seq.seq_index if new_seq.seq_index in self.slots.running else NO_SLOT
            is_first = start == new_seq.num_computed
            rows[0, 0] = (
                own if not is_first else NO_SLOT if new_seq.first_state is None else new_seq.first_state
            )
            certain = stop - len(seq.draft)
            rows[certain - 1 - start :, 1] = [own, *range(spare, spare + len(seq.draft))]
            for length, slot in new_seq.snapshots:
                if start < length <= certain:
                    rows[length - 1 - start, 2] = slot
            if seq.draft:
                self._drafted.append((seq, certain, spare))
                spare += len(seq.draft)
        self._table.fill(table.ravel())

    def rows(self, count: int) -> Tensor:
        return self._table.tensor[: 3 * count].view(count, 3)

    def keep_accepted_drafts(self) -> None:
        """Call it once the last pass's drafts have been judged."""
        for seq, certain, spare in self._drafted:
            if (accepted := seq.num_computed - certain) > 0:
                for tensor in (each for state in self.states for each in (state.inputs, state.matrices)):
                    tensor[seq.new_seq.seq_index].copy_(tensor[spare + accepted - 1])
        self._drafted = []
