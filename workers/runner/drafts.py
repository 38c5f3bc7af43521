"""Adding drafts to a pass, and following each for as long as the sampler agrees with it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.base import Device
from seriatim.workers.protocol.scheduler_output import DraftCounts
from seriatim.workers.runner.sampler import Sampler
from seriatim.workers.runner.sequence_states import SequenceState, SequenceStates
from seriatim.workers.runner.staging import IntBuffer


class Drafts:
    """A draft's rows are sampled one after another, each only once the one before has proved right.

    The sampler, with its masks and grammars, therefore never meets a token that is not the sequence's own.
    """

    def __init__(
        self, config: WorkerConfig, states: SequenceStates, sampler: Sampler, device: Device
    ) -> None:
        self._states, self._sampler, self._max_rows = states, sampler, config.max_draft_rows
        self._longest = config.speculation.num_tokens if config.speculation else 0
        self._rows = IntBuffer(self._max_rows, device)
        self._open: tuple[Tensor, list[tuple[SequenceState, int]]] | None = None
        self.counts = DraftCounts()

    @property
    def are_open(self) -> bool:
        return self._open is not None

    def are_likely(self, shares: Sequence[tuple[SequenceState, int]]) -> bool:
        """Whether it is worth waiting for the last pass's tokens, without which there can be no draft."""
        return self._room(shares) > 0 and any(seq.guess(1) for seq, _ in shares)

    def add(self, shares: Sequence[tuple[SequenceState, int]]) -> None:
        """Give drafts to those that decode and whose tokens are all known, while the pass has room."""
        room = self._room(shares)
        for seq, _ in shares if room > 0 else ():
            is_known = seq.num_launched < len(seq.tokens)
            if is_known and (draft := seq.guess(min(room, self._longest))):
                self._states.set_draft(seq, draft)
                room -= len(draft)
                self.counts.num_drafts += 1
                self.counts.num_drafted += len(draft)

    def expect(self, logits: Tensor, sequences: Sequence[SequenceState]) -> None:
        """The logits have a row for each sequence, and then those of each one's draft."""
        drafted, row = [], len(sequences)
        for seq in sequences:
            if seq.draft:
                drafted.append((seq, row))
                row += len(seq.draft)
        self._open = logits, drafted

    def settle(self) -> None:
        """Call it once the sampler has settled the pass's first picks."""
        if self._open is None:
            return
        (logits, drafted), self._open = self._open, None
        while drafted := [(seq, row) for seq, row in drafted if seq.accept_draft()]:
            sequences, rows = zip(*drafted, strict=True)
            self._sampler.sample(torch.index_select(logits, 0, self._rows.fill(rows)), sequences)
            self._sampler.settle()
            self.counts.num_accepted += len(drafted)
            drafted = [(seq, row + 1) for seq, row in drafted]

    def _room(self, shares: Sequence[tuple[SequenceState, int]]) -> int:
        return self._max_rows - sum(count for _, count in shares) if len(shares) < self._max_rows else 0
