"""One layer's experts, as each family publishes them."""

from abc import ABC, abstractmethod

import torch

from seriatim.kernels.matrices import Matrix, Quantized
from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.expert_stack import ExpertStack
from seriatim.workers.loader.projections import Projection, fuse, ignore_projection, joined, read_projection
from seriatim.workers.loader.quantization.base import QuantizationMethod, Shape
from seriatim.workers.loader.quantization.registry import method_of
from seriatim.workers.loader.reader import Weights


class StoredExperts(ABC):
    """A checkpoint's layout of one layer's experts.

    Each method reads one expert's `rows` of outputs, and nothing else.
    """

    router: str  # Its name within the layer.
    router_bias = False

    def __init__(self, weights: Weights, layer: str, spec: ModelSpec, experts: ExpertSpec) -> None:
        self._weights = weights
        self._layer = layer
        self._quantization = method_of(spec)
        self._count = experts.count
        self._hidden = spec.hidden_size
        self._inner = experts.intermediate_size
        self._open()

    def _open(self) -> None:  # noqa: B027  (Not every layout has tensors that the experts share.)
        pass

    @abstractmethod
    def gate_up(self, expert: int, rows: range) -> Projection:
        """Twice as many outputs as `rows`, which alternate between gate and up."""

    @abstractmethod
    def down(self, expert: int, rows: range) -> Projection: ...

    def skip(self, expert: int) -> None:  # noqa: B027  (Nor has each expert always tensors of its own.)
        """Leave an expert to another rank."""

    def _as_expert(self, matrix: Matrix) -> Matrix:
        """In the form that its stack shares, and quantised if that is to be done here."""
        return self._quantization.as_expert(matrix) if self._quantization else matrix


def _alternated(halves: Matrix) -> Matrix:
    rows = torch.arange(halves.shape[0]).view(2, -1).T.flatten()
    return halves[rows] if isinstance(halves, Quantized) else halves[:][rows]


class QwenExperts(StoredExperts):
    """Three plain linear layers an expert, so any method for those applies."""

    router = "mlp.gate"

    def _name(self, expert: int, part: str) -> str:
        return f"{self._layer}.mlp.experts.{expert}.{part}_proj"

    def _read(self, expert: int, part: str, shape: tuple[int, int], rows: range) -> Projection:
        weight, _ = read_projection(
            self._weights, self._quantization, self._name(expert, part), shape, rows, False
        )
        return Projection(self._as_expert(weight))

    def gate_up(self, expert: int, rows: range) -> Projection:
        fused = fuse([self._read(expert, part, (self._inner, self._hidden), rows) for part in ("gate", "up")])
        if len(fused) > 1:
            raise StartupError(
                f"{self._name(expert, 'gate')} and its up_proj differ in their quantization or their g_idx, "
                "which is not supported"
            )
        return Projection(_alternated(fused[0].weight))

    def down(self, expert: int, rows: range) -> Projection:
        return self._read(expert, "down", (self._hidden, self._inner), rows)

    def skip(self, expert: int) -> None:
        for part in ("gate", "up", "down"):
            ignore_projection(self._weights, self._quantization, self._name(expert, part))


class GraniteExperts(StoredExperts):
    """[experts, out, in], with every gate before every up."""

    router = "block_sparse_moe.router.layer"

    def _open(self) -> None:
        block = f"{self._layer}.block_sparse_moe"
        shapes = {"input": (2 * self._inner, self._hidden), "output": (self._hidden, self._inner)}
        self._gate_up, self._down = (
            ExpertStack(
                self._weights, self._quantization, f"{block}.{part}_linear.weight", self._count, shape
            )
            for part, shape in shapes.items()
        )

    def gate_up(self, expert: int, rows: range) -> Projection:
        halves = (range(first + rows.start, first + rows.stop) for first in (0, self._inner))
        return Projection(_alternated(joined([self._gate_up.read(expert, half) for half in halves])))

    def down(self, expert: int, rows: range) -> Projection:
        return Projection(self._down.read(expert, rows))


class _GptOssStack:
    """One projection of all the experts, with its biases. Unquantised, it is [experts, in, out]."""

    def __init__(
        self, weights: Weights, method: QuantizationMethod | None, name: str, count: int, shape: Shape
    ) -> None:
        width, depth = shape
        self._bias = weights.take(f"{name}_bias", (count, width))
        self._read_quantized = method.open_experts(weights, name, count, shape) if method else None
        if self._read_quantized is None:
            self._values = weights.take(name, (count, depth, width))

    def read(self, expert: int, own: slice) -> Projection:
        matrix = self._read_quantized(expert, own) if self._read_quantized else self._values[expert, :, own].T
        return Projection(matrix, self._bias[expert, own])


class GptOssExperts(StoredExperts):
    """Stacks whose outputs alternate between gate and up already."""

    router = "mlp.router"
    router_bias = True

    def _open(self) -> None:
        def stack(name: str, shape: Shape) -> _GptOssStack:
            name = f"{self._layer}.mlp.experts.{name}"
            return _GptOssStack(self._weights, self._quantization, name, self._count, shape)

        self._gate_up = stack("gate_up_proj", (2 * self._inner, self._hidden))
        self._down = stack("down_proj", (self._hidden, self._inner))

    def gate_up(self, expert: int, rows: range) -> Projection:
        matrix, bias = self._gate_up.read(expert, slice(2 * rows.start, 2 * rows.stop))
        return Projection(self._as_expert(matrix), bias)

    def down(self, expert: int, rows: range) -> Projection:
        matrix, bias = self._down.read(expert, slice(rows.start, rows.stop))
        return Projection(self._as_expert(matrix), bias)
