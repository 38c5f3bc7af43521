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
    Admission,
    Failure,
    FinishReason,
    Plan,
    RowResult,
    TokenRecord,
)
from seriatim.workers.spec_decode.ngram import DRAFTERS, Drafter
from seriatim.workers.vision.prompt_images import Embeddings, PromptImages

# The per-seat settings that are a request's own, under the same names.
_SETTINGS = {
    "seed": np.int64,
    "top_k": np.int32,
    **dict.fromkeys(("temperature", "top_p", "min_p"), np.float32),
    **dict.fromkeys(("repetition_penalty", "frequency_penalty", "presence_penalty"), np.float32),
}
_COUNTS = dict.fromkeys(("prompt_len", "vocab_limit", "choice", "num_biases"), np.int32)


@dataclass(slots=True)
class Seated:
    """One admission of one sequence."""

    admission: Admission
    params: SamplingParams
    tokens: list[int]
    num_computed: int  # By passes that are settled.
    num_launched: int
    next_record: int
    filter: TokenFilter | None
    grammar: GrammarFilter | None = None
    images: PromptImages | None = None
    num_blocks: list[int] = field(default_factory=list)  # In each of its block tables.
    finished: bool = False
    records: list[TokenRecord] = field(default_factory=list)
    drafter: Drafter | None = None
    num_spare: int = 0  # Slots that the open plan has left for drafts.
    draft: Sequence[int] = ()  # Tokens that the last pass computed on a guess, and no pick has yet judged.

    @property
    def is_in_prompt(self) -> bool:
        return self.num_launched < self.admission.prompt_len

    @property
    def max_inputs(self) -> int:
        """Its very last token is never one, and has no slot in the cache."""
        return self.admission.prompt_len + self.params.max_tokens - 1

    @property
    def needs_pass(self) -> bool:
        """Right drafts leave a plan with passes to spare, which may be launched before the end is known.

        A prompt is finished even if scoring it has failed, since other choices may read its blocks.
        """
        return self.num_launched < self.max_inputs and (not self.finished or self.is_in_prompt)

    def guess(self, most: int) -> Sequence[int]:
        """Tokens that may follow those that are known."""
        known = len(self.tokens)
        most = min(most, self.num_spare, self.max_inputs - known)
        if (
            self.drafter is None
            or most <= 0
            or self.finished
            or not self.next_record == known <= self.num_launched + 1
        ):
            return ()
        return self.drafter.propose(self.tokens, most)

    def accept_draft(self) -> bool:
        """Call it after each pick. If the draft foretold that, the pass has computed one more position."""
        if self.finished or not self.draft or self.draft[0] != self.tokens[-1]:
            self.draft = ()
            return False
        self.draft, self.num_spare = self.draft[1:], self.num_spare - 1
        self.num_computed = self.num_launched = self.num_launched + 1
        return True

    def report(
        self, token: int, logprob: float | None, rank: int | None, top: tuple[tuple[int, float], ...]
    ) -> None:
        """Record the token at `next_record`, and decide whether the sequence ends with it."""
        finish: FinishReason | None = None
        if self.next_record == len(self.tokens):
            self.tokens.append(token)
            finish = "stop" if self.params.stops_at(token) else None
        self.next_record += 1
        if finish is None and self.next_record == self.admission.prompt_len + self.params.max_tokens:
            finish = "length"
        self.finished = finish is not None
        self.records.append(TokenRecord(token, logprob, rank, top, finish))

    def fail(self, failure: Failure) -> None:
        self.finished = True
        self.records.append(TokenRecord(NO_TOKEN, failure=failure))

    def take_result(self) -> RowResult:
        records, self.records = tuple(self.records), []
        return RowResult(self.admission.sequence, self.admission.epoch, self.num_computed, records)


class Seats:
    """One seat more than the scheduler knows of is for padding: token 0, at position 0 of the null block."""

    def __init__(self, config: WorkerConfig, device: Device) -> None:
        self.padding_seat = config.max_num_seqs
        count = config.max_num_seqs + 1

        def table(dtype: torch.dtype, width: int) -> Tensor:
            return torch.zeros((count, width), dtype=dtype, device=device.kernels.device)

        self._device, self._vocab_size = device, config.spec.vocab_size
        self.grammars, self._vision = GrammarStore(), config.spec.vision
        self._speculation = config.speculation
        self.embeddings: dict[str, Embeddings] = {}  # By image key. The engine says which to hold.
        self._seated: dict[int, Seated] = {}
        # The host's copy of each seat's single values, so that one upload serves all of a plan's admissions.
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

    def take(self, plan: Plan) -> list[Seated]:
        """Seat the plan's admissions and extend its rows' block tables. Returns each row's sequence."""
        for admission in plan.admissions:
            self._admit(admission)
        if plan.admissions:
            for name, values in self._values.items():
                self._device.upload(values, getattr(self.sampling, name))

        sequences = [self._seated[row.seat] for row in plan.rows]
        _, seats, width = self._tables.shape
        places: list[int] = []
        blocks: list[int] = []
        for row, seated in zip(plan.rows, sequences, strict=True):
            if (seated.admission.sequence, seated.admission.epoch) != (row.sequence, row.epoch):
                raise RuntimeError(
                    f"seat {row.seat} does not hold sequence {row.sequence} at epoch {row.epoch}"
                )
            seated.num_spare = row.num_spare
            for table, new in enumerate(row.new_blocks):
                if new:
                    start = (table * seats + row.seat) * width + seated.num_blocks[table]
                    places += range(start, start + len(new))
                    blocks += new
                    seated.num_blocks[table] += len(new)
        if blocks:
            upload = self._device.upload
            tables = self._tables.view(-1)
            tables.index_copy_(0, upload(np.array(places, np.int64)), upload(np.array(blocks, np.int32)))
        return sequences

    def set_draft(self, seated: Seated, draft: Sequence[int]) -> None:
        """A pass reads it from the history, where the picks then take its place."""
        seated.draft, known = draft, len(seated.tokens)
        own = self.sampling.history[seated.admission.seat, known : known + len(draft)]
        self._device.upload(np.array(draft, np.int32), own)

    def images_in(self, seat: int) -> PromptImages | None:
        return None if seat == self.padding_seat else self._seated[seat].images

    def _admit(self, admission: Admission) -> None:
        seat, params, state, upload = admission.seat, admission.params, self.sampling, self._device.upload
        self._seated[seat] = Seated(
            admission,
            params,
            list(admission.tokens),
            num_computed=admission.num_computed,
            num_launched=admission.num_computed,
            next_record=admission.next_record,
            filter=TokenFilter(params, self._vocab_size) if TokenFilter.is_needed(params) else None,
            grammar=self.grammars.new_filter(params),
            num_blocks=[0] * len(self.block_tables),
            drafter=DRAFTERS[self._speculation.method](self._speculation) if self._speculation else None,
        )
        if admission.images and self._vision:
            self._seated[seat].images = PromptImages(
                admission.images, admission.tokens, self._vision.image_token
            )
        upload(np.array(admission.tokens, np.int32), state.history[seat, : len(admission.tokens)])
        values = self._values
        for name in _SETTINGS:
            values[name][seat] = getattr(params, name)
        values["prompt_len"][seat], values["choice"][seat] = admission.prompt_len, admission.choice
        values["vocab_limit"][seat] = params.vocab_limit or self._vocab_size
        values["num_biases"][seat] = count = len(params.logit_bias)
        if count:
            ids, biases = zip(*params.logit_bias, strict=True)
            upload(np.array(ids, np.int32), state.bias_ids[seat, :count])
            upload(np.array(biases, np.float32), state.bias_values[seat, :count])
