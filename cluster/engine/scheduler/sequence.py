"""The scheduler's records of a request, and of each of its choices."""

from collections.abc import Iterator
from functools import cached_property

from seriatim.cluster.engine.scheduler.block_pool import block_key
from seriatim.cluster.engine.scheduler.block_table import BlockTable
from seriatim.cluster.protocol.request import EngineRequest
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.protocol.scheduler_output import NewSequenceData


class RequestState:
    """A request in the scheduler: its sequences, and which of them have not ended."""

    def __init__(
        self, request: EngineRequest, numbers: Iterator[int], root_key: bytes, config: WorkerConfig
    ) -> None:
        self.request = request
        self.sequences = [
            Sequence(next(numbers), self, index, root_key, config) for index in range(len(request.choices))
        ]
        self.live = {each.index: each for each in self.sequences if not each.ended}
        self.num_running = 0
        self.traffic_class: object = None  # The requests of one class are admitted strictly in order.

    @property
    def num_waiting(self) -> int:
        return len(self.live) - self.num_running


class Sequence:
    """One choice in the scheduler: its tokens, its blocks and how far it has been computed."""

    def __init__(
        self, number: int, state: RequestState, index: int, root_key: bytes, config: WorkerConfig
    ) -> None:
        self.number = number
        self.state = state
        self.request = request = state.request
        self.index = index
        self.choice = choice = request.choices[index]
        self.max_inputs = len(choice.prompt) + choice.params.max_tokens - 1  # Its very last token is none.
        self.num_records = choice.num_records
        self.weight = 0  # Its share of the engine, in `FairShare`'s units.
        self.num_uncached: int | None = None  # While it waits: an estimate of the tokens to compute.
        self.ended = not choice.needs_model
        self.num_cached_tokens = 0
        self._keys = [root_key]
        self._block_size = config.block_size
        self._runs_ahead = int(config.num_stages == 1)  # A pipeline's first stage has to be told each token.

        # The rest describes the current admission.
        self.epoch = 0
        self.seq_index: int | None = None
        self.tables: list[BlockTable] = []
        # Of recurrent state, that it reads or has yet to fill, by blocks.
        self.snapshots: dict[int, int] = {}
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
    def num_wanted(self) -> int:
        """Its known tokens that no plan covers, or else the one that the worker will have sampled."""
        return min(max(len(self.tokens) - self.num_planned, self._runs_ahead), self.num_unplanned)

    @property
    def next_record(self) -> int:
        return self.choice.params.first_record(len(self.choice.prompt)) + self.num_records

    def block_key(self, index: int) -> bytes:
        while (known := len(self._keys) - 1) <= index:
            start = known * self._block_size
            stop = (known + 1) * self._block_size
            images = [span for span in self.choice.images if start <= span.start < stop]
            self._keys.append(block_key(self._keys[-1], self.tokens[start:stop], images))
        return self._keys[index + 1]

    def rekey(self, root_key: bytes) -> None:
        """For other weights."""
        self._keys = [root_key]
        self.num_uncached = None

    def admit(
        self, seq_index: int, num_cached: int, adapter: tuple[int, str] | None, state_slots: dict[int, int]
    ) -> NewSequenceData:
        self.epoch += 1
        self.num_uncached = None
        self.seq_index = seq_index
        self.num_admitted_tokens = len(self.tokens)
        self.num_computed = num_cached
        self.num_in_flight = 0
        self.num_spare = 0
        if self.epoch == 1:
            self.num_cached_tokens = self.num_computed
        return NewSequenceData(
            seq_index=seq_index,
            sequence=self.number,
            epoch=self.epoch,
            tokens=tuple(self.tokens),
            prompt_len=len(self.choice.prompt),
            num_computed=self.num_computed,
            next_record=self.next_record,
            choice=self.choice.noise,
            params=self.choice.params,
            images=self.choice.images,
            adapter=adapter,
            first_state=state_slots.pop(num_cached, None),
            snapshots=tuple(state_slots.items()),
        )
