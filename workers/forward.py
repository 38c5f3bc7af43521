"""Launching a forward pass: as it comes, or padded to a bucket whose graph was captured at the start."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from seriatim.kernels.interface import Batch, KVCache
from seriatim.workers.collectives import Communicator
from seriatim.workers.config import WorkerConfig
from seriatim.workers.devices.base import Device, Work
from seriatim.workers.models.decoder import NO_IMAGES, Decoder
from seriatim.workers.seats import Seats
from seriatim.workers.staging import IntBuffer
from seriatim.workers.vision.staging import ImageStaging

# Past the last of these, a step is long enough to hide its own launches.
_BUCKETS = (1, 2, 4, 8, 16, 24, 32, *range(48, 256, 16), *range(256, 513, 32))


class Span(NamedTuple):
    """Positions `start` to `stop` of the sequence in a seat."""

    seat: int
    start: int
    stop: int


def buckets(most_rows: int) -> list[int]:
    return sorted({min(size, most_rows) for size in _BUCKETS})


class Forward:
    def __init__(
        self, config: WorkerConfig, model: Decoder, seats: Seats, device: Device, ranks: Communicator
    ) -> None:
        self._model, self._seats, self._device, self._ranks = model, seats, device, ranks
        self._token_seats = IntBuffer(config.max_num_batched_tokens, device)
        self._positions = IntBuffer(config.max_num_batched_tokens, device)
        self._query_starts = IntBuffer(config.max_logit_rows + 1, device)
        self._images = ImageStaging(config, seats, device) if config.spec.vision else None
        self._padding = Span(seats.padding_seat, 0, 1)
        graphs = config.cuda_graphs and ranks.can_be_captured
        self.buckets = buckets(max(config.max_decode_rows, config.max_draft_rows)) if graphs else []
        self.caches: list[KVCache] = []
        self._replays: list[Work] = []

    def release(self) -> None:
        self.caches, self._replays = [], []
        self._model.forget_buffers()

    def bind(self, caches: list[KVCache]) -> None:
        """A graph holds the caches' addresses, so new caches mean new graphs."""
        self.caches = caches
        if self.buckets:
            self._stage([self._padding] * self.buckets[-1])
            works = [partial(self._compute, size, size, size) for size in reversed(self.buckets)]
            self._replays = self._device.capture(works)[::-1]

    def launch(self, spans: Sequence[Span], has_drafts: bool = False) -> None:
        """Tokens are read from the seats' history on the device, so the host need not know them yet."""
        if has_drafts and self.buckets:  # As so many decodes, a graph can run them.
            spans = [Span(seat, at, at + 1) for seat, start, stop in spans for at in range(start, stop)]
        lengths = [span.stop - span.start for span in spans]
        num_decodes = next((index for index, length in enumerate(lengths) if length > 1), len(spans))
        bucket = bisect_left(self.buckets, len(spans))
        is_graphed = num_decodes == len(spans) and bucket < len(self.buckets)
        self._stage([*spans, *[self._padding] * (self.buckets[bucket] - len(spans))] if is_graphed else spans)
        if is_graphed and not (self._images and self._images.num_embeddings):
            self._replays[bucket]()
        else:
            self._compute(sum(lengths), len(spans), num_decodes)

    def _stage(self, spans: Sequence[Span]) -> None:
        seats: list[int] = []
        positions: list[int] = []
        for seat, start, stop in spans:
            seats += [seat] * (stop - start)
            positions += range(start, stop)
        self._token_seats.fill(seats)
        self._positions.fill(positions)
        self._query_starts.fill([0, *accumulate(stop - start for _, start, stop in spans)])
        if self._images:
            self._images.stage(spans, positions)

    def _compute(self, num_tokens: int, num_sequences: int, num_decodes: int) -> None:
        seats, positions = self._token_seats.tensor[:num_tokens], self._positions.tensor[:num_tokens]
        starts = self._query_starts.tensor[: num_sequences + 1]
        batches = [Batch(seats, positions, starts, table, num_decodes) for table in self._seats.block_tables]
        tokens: Tensor = self._seats.sampling.history[seats, positions]
        images = self._images.inputs(num_tokens) if self._images else NO_IMAGES
        self._model.forward(tokens, batches, self.caches, self._ranks, images)
