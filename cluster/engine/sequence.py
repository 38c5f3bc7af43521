"""The scheduler's record of one choice."""

from functools import cached_property

from seriatim.cluster.engine.block_pool import block_key
from seriatim.cluster.engine.block_table import BlockTable
from seriatim.cluster.engine.request import EngineRequest
from seriatim.workers.plan import Admission


class Sequence:
    def __init__(
        self, number: int, request: EngineRequest, index: int, root_key: bytes, block_size: int
    ) -> None:
        self.number, self.request, self.index = number, request, index
        self.choice = choice = request.choices[index]
        self.max_inputs = len(choice.prompt) + choice.params.max_tokens - 1  # Its very last token is none.
        self.num_records = choice.num_records
        self.priority: float = request.priority
        self.ended = not choice.needs_model
        self.num_cached_tokens = 0
        self._keys, self._block_size = [root_key], block_size

        # The rest describes the current admission.
        self.epoch = 0
        self.seat: int | None = None
        self.tables: list[BlockTable] = []
        self.num_admitted_tokens = 0
        self.num_computed = 0
        self.num_in_flight = 0  # Slots reserved by plans that are not committed yet.
        self.num_spare = 0  # And how much further those plans' drafts may take it.

    @cached_property
    def tokens(self) -> list[int]:
        """The prompt and the committed output. It is not made while the sequence merely queues."""
        return [*self.choice.prompt, *self.choice.output]

    @property
    def num_planned(self) -> int:
        return self.num_computed + self.num_in_flight

    @property
    def num_unplanned(self) -> int:
        """How many more inputs it can ever need."""
        return max(0, self.max_inputs - self.num_computed - self.num_in_flight)

    @property
    def next_record(self) -> int:
        return self.choice.params.first_record(len(self.choice.prompt)) + self.num_records

    def block_key(self, index: int) -> bytes:
        while (known := len(self._keys) - 1) <= index:
            start, stop = known * self._block_size, (known + 1) * self._block_size
            images = [span for span in self.choice.images if start <= span.start < stop]
            self._keys.append(block_key(self._keys[-1], self.tokens[start:stop], images))
        return self._keys[index + 1]

    def admit(self, seat: int, tables: list[BlockTable], num_cached: int) -> Admission:
        self.epoch += 1
        self.seat, self.tables = seat, tables
        self.num_admitted_tokens = len(self.tokens)
        self.num_computed, self.num_in_flight, self.num_spare = num_cached, 0, 0
        if self.epoch == 1:
            self.num_cached_tokens = self.num_computed
        return Admission(
            seat=seat,
            sequence=self.number,
            epoch=self.epoch,
            tokens=tuple(self.tokens),
            prompt_len=len(self.choice.prompt),
            num_computed=self.num_computed,
            next_record=self.next_record,
            choice=self.choice.noise,
            params=self.choice.params,
            images=self.choice.images,
        )
