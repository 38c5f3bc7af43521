"""A worker's state for each running sequence: lists on the host, and tensors that the kernels read."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from seriatim.kernels.interface import NO_TOKEN, SamplingState
from seriatim.workers.config import WorkerConfig
from seriatim.workers.masks import TokenFilter
from seriatim.workers.params import MAX_LOGIT_BIASES, SamplingParams
from seriatim.workers.plan import NULL_BLOCK, Admission, Failure, FinishReason, Row, RowResult, TokenRecord

_FLOAT_SETTINGS = (
    "temperature",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
)


@dataclass(slots=True)
class Seated:
    """One admission of one sequence."""

    admission: Admission
    params: SamplingParams
    tokens: list[int]
    num_computed: int
    next_record: int
    filter: TokenFilter | None
    num_blocks: int = 0
    finished: bool = False
    records: list[TokenRecord] = field(default_factory=list)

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
    def __init__(self, config: WorkerConfig, device: torch.device) -> None:
        def per_seat(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(config.max_num_seqs, *shape, dtype=dtype, device=device)

        self._vocab_size = config.spec.vocab_size
        self._seated: dict[int, Seated] = {}
        self.block_tables = per_seat(torch.int32, config.max_blocks_per_sequence).fill_(NULL_BLOCK)
        self.sampling = SamplingState(
            history=per_seat(torch.int32, config.max_model_len),
            prompt_len=per_seat(torch.int32),
            vocab_limit=per_seat(torch.int32),
            seed=per_seat(torch.int64),
            choice=per_seat(torch.int32),
            top_k=per_seat(torch.int32),
            num_biases=per_seat(torch.int32),
            bias_ids=per_seat(torch.int32, MAX_LOGIT_BIASES),
            bias_values=per_seat(torch.float32, MAX_LOGIT_BIASES),
            **{name: per_seat(torch.float32) for name in _FLOAT_SETTINGS},
        )

    def admit(self, admission: Admission) -> None:
        seat, params, state = admission.seat, admission.params, self.sampling
        token_filter = TokenFilter(params, self._vocab_size) if TokenFilter.is_needed(params) else None
        self._seated[seat] = Seated(
            admission,
            params,
            list(admission.tokens),
            admission.num_computed,
            admission.next_record,
            token_filter,
        )
        state.history[seat, : len(admission.tokens)] = torch.tensor(admission.tokens)
        state.prompt_len[seat], state.choice[seat] = admission.prompt_len, admission.choice
        state.vocab_limit[seat] = params.vocab_limit or self._vocab_size
        for name in ("seed", "top_k", *_FLOAT_SETTINGS):
            getattr(state, name)[seat] = getattr(params, name)
        state.num_biases[seat] = count = len(params.logit_bias)
        if count:
            ids, values = zip(*params.logit_bias, strict=True)
            state.bias_ids[seat, :count], state.bias_values[seat, :count] = (
                torch.tensor(ids),
                torch.tensor(values),
            )

    def claim(self, row: Row) -> Seated:
        """The row's sequence, with the row's new blocks added to its table."""
        seated = self._seated[row.seat]
        if (seated.admission.sequence, seated.admission.epoch) != (row.sequence, row.epoch):
            raise RuntimeError(f"seat {row.seat} does not hold sequence {row.sequence} at epoch {row.epoch}")
        if row.new_blocks:
            start, seated.num_blocks = seated.num_blocks, seated.num_blocks + len(row.new_blocks)
            self.block_tables[row.seat, start : seated.num_blocks] = torch.tensor(row.new_blocks)
        return seated
