"""Adding drafts to a pass, and following each for as long as the sampler agrees with it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.protocol.scheduler_output import DraftCounts, SchedulerOutput
from seriatim.workers.runner.sampler import Sampler
from seriatim.workers.runner.sequence_states import SequenceState, SequenceStates
from seriatim.workers.runner.staging import IntBuffer
from seriatim.workers.spec_decode.draft_length import ROW_COST, DraftLength
from seriatim.workers.spec_decode.proposer import DraftRequest, Target
from seriatim.workers.spec_decode.registry import proposer_class


class Drafts:
    """Runs a proposer's drafts through the model, and accepts what the sampler agrees with.

    A draft's rows are sampled one after another, each only once the one before has proved right.

    The sampler, with its masks and grammars, therefore never meets a token that is not the sequence's own.
    """

    def __init__(
        self, config: WorkerConfig, target: Target, states: SequenceStates, sampler: Sampler
    ) -> None:
        self._states = states
        self._sampler = sampler
        self._max_rows = config.max_draft_rows
        # Of all of a pass's drafts. Recurrent layers may have fewer spare slots.
        self.max_tokens = self._max_rows
        speculation = config.speculation
        self._longest = speculation.num_tokens if speculation else 0
        self._proposer = proposer_class(speculation.method)(speculation, target) if speculation else None
        self._token_cost = ROW_COST[config.device] + (self._proposer.cost if self._proposer else 0)
        self._lengths: dict[int, DraftLength] = {}  # By sequence index.
        self._rows = IntBuffer(self._max_rows, target.device)
        self._open: tuple[Tensor, list[tuple[SequenceState, int]]] | None = None
        self.counts = DraftCounts()

    @property
    def are_open(self) -> bool:
        return self._open is not None

    def start(self, plan: SchedulerOutput) -> None:
        if self._proposer:
            for new_seq in plan.new_seqs:
                self._proposer.start(new_seq.seq_index)
                self._lengths[new_seq.seq_index] = DraftLength(self._token_cost)

    def observe(self, spans: Sequence[tuple[int, int, int]]) -> None:
        """Call it after each pass is launched."""
        if self._proposer:
            self._proposer.observe(spans)

    def _request(self, seq: SequenceState, most: int) -> DraftRequest:
        seq_index = seq.new_seq.seq_index
        return DraftRequest(
            seq_index, seq.tokens, self._lengths[seq_index].choose(seq.tokens, seq.draft_room(most))
        )

    def are_likely(self, shares: Sequence[tuple[SequenceState, int]]) -> bool:
        """Whether it is worth waiting for the last pass's tokens, without which there can be no draft."""
        if self._proposer is None or self._room(shares) <= 0:
            return False
        requests = (self._request(seq, 1) for seq, _ in shares)
        return any(request.most and self._proposer.is_promising(request) for request in requests)

    def add(self, shares: Sequence[tuple[SequenceState, int]]) -> None:
        """Give drafts to those that decode and whose tokens are all known, while the pass has room."""
        if self._proposer is None or (room := self._room(shares)) <= 0:
            return
        most = min(room, self._longest)
        if self._proposer.cost:  # It would draft tokens for which the pass has no room.
            most = min(most, max(1, room // len(shares or [0])))
        asked = ((seq, self._request(seq, most)) for seq, _ in shares if seq.num_launched < len(seq.tokens))
        takers = [(seq, request) for seq, request in asked if request.most][
            : room if self._proposer.cost else None
        ]
        proposals = self._proposer.propose([request for _, request in takers]) if takers else []
        for (seq, request), proposal in zip(takers, proposals, strict=True):
            self._lengths[request.seq_index].note(len(seq.tokens), proposal)
            if draft := proposal[: seq.draft_room(min(room, most))]:
                self._states.set_draft(seq, draft)
                room -= len(draft)
                self.counts.num_drafts += 1
                self.counts.num_drafted += len(draft)

    def expect(self, logits: Tensor, sequences: Sequence[SequenceState]) -> None:
        """The logits have a row for each sequence, and then those of each one's draft."""
        drafted = []
        row = len(sequences)
        for seq in sequences:
            if seq.draft:
                drafted.append((seq, row))
                row += len(seq.draft)
        self._open = logits, drafted

    def settle(self) -> None:
        """Call it once the sampler has settled the pass's first picks."""
        if self._open is None:
            return
        logits, drafted = self._open
        self._open = None
        while drafted := [(seq, row) for seq, row in drafted if seq.accept_draft()]:
            sequences, rows = zip(*drafted, strict=True)
            self._sampler.sample(torch.index_select(logits, 0, self._rows.fill(rows)), sequences)
            self._sampler.settle()
            self.counts.num_accepted += len(drafted)
            drafted = [(seq, row + 1) for seq, row in drafted]

    def _room(self, shares: Sequence[tuple[SequenceState, int]]) -> int:
        if len(shares) >= self._max_rows:
            return 0
        return min(self.max_tokens, self._max_rows - sum(count for _, count in shares))
