"""Adding drafts to a pass, and following each for as long as the sampler agrees with it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.base import Device
from seriatim.workers.protocol.scheduler_output import DraftCounts
from seriatim.workers.runner.sampler import Sampler
from seriatim.workers.runner.sequence_states import Seated, Seats
from seriatim.workers.runner.staging import IntBuffer


class Drafts:
    """A draft's rows are sampled one after another, each only once the one before has proved right.

    The sampler, with its masks and grammars, therefore never meets a token that is not the sequence's own.
    """

    def __init__(self, config: WorkerConfig, seats: Seats, sampler: Sampler, device: Device) -> None:
        self._seats, self._sampler, self._max_rows = seats, sampler, config.max_draft_rows
        self._longest = config.speculation.num_tokens if config.speculation else 0
        self._rows = IntBuffer(self._max_rows, device)
        self._open: tuple[Tensor, list[tuple[Seated, int]]] | None = None
        self.counts = DraftCounts()

    @property
    def are_open(self) -> bool:
        return self._open is not None

    def are_likely(self, shares: Sequence[tuple[Seated, int]]) -> bool:
        """Whether it is worth waiting for the last pass's tokens, without which there can be no draft."""
        return self._room(shares) > 0 and any(seated.guess(1) for seated, _ in shares)

    def add(self, shares: Sequence[tuple[Seated, int]]) -> None:
        """Give drafts to those that decode and whose tokens are all known, while the pass has room."""
        room = self._room(shares)
        for seated, _ in shares if room > 0 else ():
            is_known = seated.num_launched < len(seated.tokens)
            if is_known and (draft := seated.guess(min(room, self._longest))):
                self._seats.set_draft(seated, draft)
                room -= len(draft)
                self.counts.num_drafts += 1
                self.counts.num_drafted += len(draft)

    def expect(self, logits: Tensor, sequences: Sequence[Seated]) -> None:
        """The logits have a row for each sequence, and then those of each one's draft."""
        drafted, row = [], len(sequences)
        for seated in sequences:
            if seated.draft:
                drafted.append((seated, row))
                row += len(seated.draft)
        self._open = logits, drafted

    def settle(self) -> None:
        """Call it once the sampler has settled the pass's first picks."""
        if self._open is None:
            return
        (logits, drafted), self._open = self._open, None
        while drafted := [(seated, row) for seated, row in drafted if seated.accept_draft()]:
            sequences, rows = zip(*drafted, strict=True)
            self._sampler.sample(torch.index_select(logits, 0, self._rows.fill(rows)), sequences)
            self._sampler.settle()
            self.counts.num_accepted += len(drafted)
            drafted = [(seated, row + 1) for seated, row in drafted]

    def _room(self, shares: Sequence[tuple[Seated, int]]) -> int:
        return self._max_rows - sum(count for _, count in shares) if len(shares) < self._max_rows else 0
