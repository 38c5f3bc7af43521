"""A worker's state for each running sequence: lists on the host, and tensors that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.interface import NO_TOKEN, SamplingState
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.base import Device
from seriatim.workers.grammar.masks import TokenFilter
from seriatim.workers.grammar.matcher import GrammarFilter
from seriatim.workers.grammar.store import GrammarStore
from seriatim.workers.protocol.sampling_params import MAX_LOGIT_BIASES, SamplingParams
from seriatim.workers.protocol.scheduler_output import (
    NULL_BLOCK,
    Failure,
    FinishReason,
    NewSequenceData,
    SchedulerOutput,
    SequenceOutput,
    TokenRecord,
    bare_record,
)
from seriatim.workers.vision.prompt_images import Embeddings, PromptImages

# The per-sequence settings that are a request's own, under the same names.
_SETTINGS = {
    "seed": np.int64,
    "top_k": np.int32,
    **dict.fromkeys(("temperature", "top_p", "min_p"), np.float32),
    **dict.fromkeys(("repetition_penalty", "frequency_penalty", "presence_penalty"), np.float32),
}
_COUNTS = dict.fromkeys(("prompt_len", "vocab_limit", "choice", "num_biases"), np.int32)


@dataclass(slots=True)
class SequenceState:
    """One admission of one sequence."""

    new_seq: NewSequenceData
    params: SamplingParams
    tokens: list[int]
    num_computed: int  # By passes that are settled.
    num_launched: int
    next_record: int
    filter: TokenFilter | None
    grammar: GrammarFilter | None = None
    images: PromptImages | None = None
    num_blocks: list[int] = field(default_factory=list)  # In each of its block tables.
    blocks: list[int] = field(default_factory=list)  # Those of the first.
    finished: bool = False
    records: list[TokenRecord] = field(default_factory=list)
    num_spare: int = 0  # Slots that the open plan has left for drafts.
    draft: Sequence[int] = ()  # Tokens that the last pass computed on a guess, and no pick has yet judged.

    @property
    def is_in_prompt(self) -> bool:
        return self.num_launched < self.new_seq.prompt_len

    @property
    def max_inputs(self) -> int:
        """Its very last token is never one, and has no slot in the cache."""
        return self.new_seq.prompt_len + self.params.max_tokens - 1

    @property
    def needs_pass(self) -> bool:
        """Right drafts leave a plan with passes to spare, which may be launched before the end is known.

        A prompt is finished even if scoring it has failed, since other choices may read its blocks.
        """
        return self.num_launched < self.max_inputs and (not self.finished or self.is_in_prompt)

    def draft_room(self, most: int) -> int:
        """How long a draft it can take now, up to `most`."""
        known = len(self.tokens)
        if self.finished or not self.next_record == known <= self.num_launched + 1:
            return 0
        return max(0, min(most, self.num_spare, self.max_inputs - known))

    def accept_draft(self) -> bool:
        """Call it after each pick. If the draft foretold that, the pass has computed one more position."""
        if self.finished or not self.draft or self.draft[0] != self.tokens[-1]:
            self.draft = ()
            return False
        self.draft = self.draft[1:]
        self.num_spare = self.num_spare - 1
        self.num_computed = self.num_launched = self.num_launched + 1
        return True

    def report(
        self,
        token: int,
        logprob: float | None,
        rank: int | None,
        top: tuple[tuple[int, float], ...],
        top_ranks: tuple[int, ...] = (),
    ) -> None:
        """Record the token at `next_record`, and decide whether the sequence ends with it."""
        finish: FinishReason | None = None
        if self.next_record == len(self.tokens):
            self.tokens.append(token)
            finish = "stop" if self.params.stops_at(token) else None
        self.next_record += 1
        if finish is None and self.next_record == self.new_seq.prompt_len + self.params.max_tokens:
            finish = "length"
        self.finished = finish is not None
        is_bare = logprob is None and finish is None
        self.records.append(
            bare_record(token) if is_bare else TokenRecord(token, logprob, rank, top, finish, None, top_ranks)
        )

    def fail(self, failure: Failure) -> None:
        self.finished = True
        self.records.append(TokenRecord(NO_TOKEN, failure=failure))

    def take_result(self) -> SequenceOutput:
        records = tuple(self.records)
        self.records = []
        return SequenceOutput(self.new_seq.sequence, self.new_seq.epoch, self.num_computed, records)


class SequenceStates:
    """The state of every running sequence, by its index.

    One index more than the scheduler knows of is for padding: token 0, at position 0 of the null block.
    """

    def __init__(self, config: WorkerConfig, device: Device) -> None:
        self.padding_index = config.max_num_seqs
        count = config.max_num_seqs + 1

        def table(dtype: torch.dtype, width: int) -> Tensor:
            return torch.zeros((count, width), dtype=dtype, device=device.kernels.device)

        self._device = device
        self._vocab_size = config.spec.vocab_size
        self.grammars = GrammarStore()
        self._vision = config.spec.vision
        self.embeddings: dict[str, Embeddings] = {}  # By image key. The engine says which to hold.
        self._states: dict[int, SequenceState] = {}
        # The host's copy of each sequence's single values, so that one upload serves all that a plan adds.
        self._values = {name: np.zeros(count, dtype) for name, dtype in (_SETTINGS | _COUNTS).items()}
        shape = (len(config.spec.table_windows), count, config.max_blocks_per_sequence)
        self._tables = torch.full(shape, NULL_BLOCK, dtype=torch.int32, device=device.kernels.device)
        self.block_tables = self._tables.unbind()
        self.sampling = SamplingState(
            history=table(torch.int32, config.max_model_len),
            bias_ids=table(torch.int32, MAX_LOGIT_BIASES),
            bias_values=table(torch.float32, MAX_LOGIT_BIASES),
            **{name: device.upload(values) for name, values in self._values.items()},
        )

    def take(self, plan: SchedulerOutput) -> list[SequenceState]:
        """Add the plan's new sequences, and extend its rows' block tables. Returns each row's sequence."""
        for new_seq in plan.new_seqs:
            self._admit(new_seq)
        if plan.new_seqs:
            for name, values in self._values.items():
                self._device.upload(values, getattr(self.sampling, name))

        sequences = [self._states[row.seq_index] for row in plan.rows]
        _, seq_indices, width = self._tables.shape
        places: list[int] = []
        blocks: list[int] = []
        for row, seq in zip(plan.rows, sequences, strict=True):
            if (seq.new_seq.sequence, seq.new_seq.epoch) != (row.sequence, row.epoch):
                raise RuntimeError(
                    f"index {row.seq_index} does not hold sequence {row.sequence} at epoch {row.epoch}"
                )
            seq.num_spare = row.num_spare
            seq.blocks += row.new_blocks[0]
            for table, new in enumerate(row.new_blocks):
                if new:
                    start = (table * seq_indices + row.seq_index) * width + seq.num_blocks[table]
                    places += range(start, start + len(new))
                    blocks += new
                    seq.num_blocks[table] += len(new)
        if blocks:
            upload = self._device.upload
            tables = self._tables.view(-1)
            tables.index_copy_(0, upload(np.array(places, np.int64)), upload(np.array(blocks, np.int32)))
        self._feed(plan, sequences)
        return sequences

    def _feed(self, plan: SchedulerOutput, sequences: list[SequenceState]) -> None:
        """Take the tokens that another stage has sampled."""
        history = self.sampling.history
        places = []
        tokens = []
        for row, seq in zip(plan.rows, sequences, strict=True):
            if row.last_token is not None and seq.num_launched == len(seq.tokens):
                places.append(row.seq_index * history.shape[1] + len(seq.tokens))
                tokens.append(row.last_token)
                seq.tokens.append(row.last_token)
        if tokens:
            upload = self._device.upload
            history.view(-1).index_copy_(
                0, upload(np.array(places, np.int64)), upload(np.array(tokens, np.int32))
            )

    def at(self, seq_index: int) -> SequenceState | None:
        return None if seq_index == self.padding_index else self._states[seq_index]

    def set_draft(self, seq: SequenceState, draft: Sequence[int]) -> None:
        """A pass reads it from the history, where the picks then take its place."""
        seq.draft = draft
        known = len(seq.tokens)
        own = self.sampling.history[seq.new_seq.seq_index, known : known + len(draft)]
        self._device.upload(np.array(draft, np.int32), own)

    def images_in(self, seq_index: int) -> PromptImages | None:
        return None if seq_index == self.padding_index else self._states[seq_index].images

    def _admit(self, new_seq: NewSequenceData) -> None:
        seq_index = new_seq.seq_index
        params = new_seq.params
        state = self.sampling
        upload = self._device.upload
        self._states[seq_index] = SequenceState(
            new_seq,
            params,
            list(new_seq.tokens),
            num_computed=new_seq.num_computed,
            num_launched=new_seq.num_computed,
            next_record=new_seq.next_record,
            filter=TokenFilter(params, self._vocab_size) if TokenFilter.is_needed(params) else None,
            grammar=self.grammars.new_filter(params),
            num_blocks=[0] * len(self.block_tables),
        )
        if new_seq.images and self._vision:
            self._states[seq_index].images = PromptImages(
                new_seq.images, new_seq.tokens, self._vision.image_token
            )
        upload(np.array(new_seq.tokens, np.int32), state.history[seq_index, : len(new_seq.tokens)])
        values = self._values
        for name in _SETTINGS:
            values[name][seq_index] = getattr(params, name)
        values["prompt_len"][seq_index] = new_seq.prompt_len
        values["choice"][seq_index] = new_seq.choice
        values["vocab_limit"][seq_index] = params.vocab_limit or self._vocab_size
        values["num_biases"][seq_index] = count = len(params.logit_bias)
        if count:
            ids, biases = zip(*params.logit_bias, strict=True)
            upload(np.array(ids, np.int32), state.bias_ids[seq_index, :count])
            upload(np.array(biases, np.float32), state.bias_values[seq_index, :count])
