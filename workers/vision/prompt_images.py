"""What a sequence's images change in its forward passes: some embeddings, and the rope's positions."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import numpy.typing as npt

from seriatim.workers.protocol.images import ImageSpan

Embeddings = npt.NDArray[np.float32]
Indices = npt.NDArray[np.int64]


class PromptImages:
    """One sequence's images, by their positions in its prompt."""

    def __init__(self, spans: Sequence[ImageSpan], tokens: Sequence[int], image_token: int) -> None:
        self._spans = spans
        self.end = spans[-1].stop
        self.rope_lag = sum(grid.size - max(grid) for *_, grid in spans)  # Of every position from `end`.
        self._positions = [
            span.start + np.flatnonzero(np.array(tokens[span.start : span.stop]) == image_token)
            for span in spans
        ]

    def embeddings(
        self, start: int, stop: int, store: Mapping[str, Embeddings]
    ) -> Iterator[tuple[Indices, Embeddings]]:
        """The positions in this range that take an image's embeddings, and those, image by image."""
        for span, positions in zip(self._spans, self._positions, strict=True):
            if span.start < stop and start < span.stop:
                first, last = np.searchsorted(positions, (start, stop))
                if first < last:
                    yield positions[first:last], store[span.key][first:last]

    def shift_rope(self, start: int, out: npt.NDArray[np.int32]) -> None:
        """Make [tokens, 3] copies of the positions from `start` their time, row and column.

        An image's tokens share one time and count rows and columns from it. Text goes on past the largest.
        """
        stop = start + len(out)
        saved = 0
        for _, first, last, grid in self._spans:
            if (low := max(first, start)) < (high := min(last, stop)):
                rows, columns = np.divmod(np.arange(low - first, high - first), grid.columns)
                out[low - start : high - start] = first - saved + np.stack([0 * rows, rows, columns], axis=1)
            saved += (skipped := grid.size - max(grid))
            out[max(0, last - start) :] -= skipped
