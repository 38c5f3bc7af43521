"""The table of ways in which checkpoints store their experts."""

from collections.abc import Callable

import torch
from torch import Tensor

from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.loader.experts import GptOssExperts, GraniteExperts, QwenExperts, StoredExperts
from seriatim.workers.loader.projections import Projection
from seriatim.workers.loader.reader import Stored, Weights

Layout = Callable[[Weights, str, ModelSpec, ExpertSpec], StoredExperts]


class _Stacked(StoredExperts):
    """[experts, out, in] with every gate before every up, or the transpose, which Qwen3-VL publishes."""

    router = "mlp.gate"
    block = "mlp.experts"

    def _open(self) -> None:
        name = f"{self._layer}.{self.block}"
        down = f"{name}.down_proj"
        shapes = [(2 * self._inner, self._hidden), (self._hidden, self._inner)]
        found = [
            self._weights.stored_as(each)[0][1:]
            for each in (f"{name}.gate_up_proj", down)
            if self._weights.has(each)
        ]
        self._is_transposed = found == [shape[::-1] for shape in shapes]
        self._gate_up, self._down = (
            self._weights.take(each, (self._count, *(shape[::-1] if self._is_transposed else shape)))
            for each, shape in zip((f"{name}.gate_up_proj", down), shapes, strict=True)
        )

    def _rows(self, stack: Stored, expert: int, start: int, stop: int) -> Tensor:
        return stack[expert, :, start:stop].T if self._is_transposed else stack[expert, start:stop]

    def gate_up(self, expert: int, rows: range) -> Projection:
        halves = [
            self._rows(self._gate_up, expert, first + rows.start, first + rows.stop)
            for first in (0, self._inner)
        ]
        return Projection(torch.stack(halves, 1).flatten(0, 1))

    def down(self, expert: int, rows: range) -> Projection:
        return Projection(self._rows(self._down, expert, rows.start, rows.stop))


class _GemmaStacked(_Stacked):
    router = "router.proj"
    block = "experts"


class _GemmaApart(QwenExperts):
    """As quantisers write them."""

    router = "router.proj"

    def _name(self, expert: int, part: str) -> str:
        return f"{self._layer}.experts.{expert}.{part}_proj"


def _stacked_or_apart(stacked: type[_Stacked], apart: Layout) -> Layout:
    def layout(weights: Weights, layer: str, spec: ModelSpec, experts: ExpertSpec) -> StoredExperts:
        kind = stacked if weights.has(f"{layer}.{stacked.block}.gate_up_proj") else apart
        return kind(weights, layer, spec, experts)

    return layout


LAYOUTS: dict[str, Layout] = {
    "gemma": _stacked_or_apart(_GemmaStacked, _GemmaApart),
    "gpt-oss": GptOssExperts,
    "granite": GraniteExperts,
    "qwen": _stacked_or_apart(_Stacked, QwenExperts),
}
