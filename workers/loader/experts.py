"""One layer's experts, as each family publishes them."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch

from seriatim.kernels.matrices import MXFP4_GROUP, FourBit, Matrix
from seriatim.workers.config.model import ExpertLayout, ExpertSpec, ModelSpec
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.projections import Projection, fuse, ignore_projection, read_projection
from seriatim.workers.loader.quantization.methods import Gptq, Mxfp4
from seriatim.workers.loader.reader import Weights


class StoredExperts(ABC):
    """Each method reads one expert's `rows` of outputs, and nothing else."""

    router: str  # Its name within the layer.
    router_bias = False

    def __init__(self, weights: Weights, layer: str, spec: ModelSpec, experts: ExpertSpec) -> None:
        self._weights, self._layer, self._quantization = weights, layer, spec.quantization
        self._count, self._hidden, self._inner = experts.count, spec.hidden_size, experts.intermediate_size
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


def _alternated(halves: Matrix) -> Matrix:
    rows = torch.arange(halves.shape[0]).view(2, -1).T.flatten()
    return halves[rows] if isinstance(halves, FourBit) else halves[:][rows]


class _Qwen(StoredExperts):
    """Three plain linear layers an expert, so GPTQ applies to them."""

    router = "mlp.gate"

    def _name(self, expert: int, part: str) -> str:
        return f"{self._layer}.mlp.experts.{expert}.{part}_proj"

    def _read(self, expert: int, part: str, shape: tuple[int, int], rows: range) -> Projection:
        weight, _ = read_projection(
            self._weights, self._quantization, self._name(expert, part), shape, rows, False
        )
        shuffles = isinstance(self._quantization, Gptq) and self._quantization.desc_act
        if shuffles and isinstance(weight, FourBit) and weight.order is None:  # As its fellows have one.
            weight = replace(weight, order=torch.arange(shape[1], dtype=torch.int32))
        return Projection(weight)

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
            ignore_projection(self._weights, self._name(expert, part))


class _Granite(StoredExperts):
    """[experts, out, in], with every gate before every up."""

    router = "block_sparse_moe.router.layer"

    def _open(self) -> None:
        block, count, hidden, inner = (
            f"{self._layer}.block_sparse_moe",
            self._count,
            self._hidden,
            self._inner,
        )
        self._gate_up = self._weights.take(f"{block}.input_linear.weight", (count, 2 * inner, hidden))
        self._down = self._weights.take(f"{block}.output_linear.weight", (count, hidden, inner))

    def gate_up(self, expert: int, rows: range) -> Projection:
        halves = [self._gate_up[expert, first + rows.start : first + rows.stop] for first in (0, self._inner)]
        return Projection(_alternated(torch.cat(halves)))

    def down(self, expert: int, rows: range) -> Projection:
        return Projection(self._down[expert, rows.start : rows.stop])


class _GptOssStack:
    """Floats are [experts, in, out]. MXFP4 is [experts, out, in / 32, 16 bytes], with a scale for each 32."""

    def __init__(self, weights: Weights, name: str, packed: bool, count: int, width: int, depth: int) -> None:
        self._bias, self._scales = weights.take(f"{name}_bias", (count, width)), None
        if not (packed and weights.has(f"{name}_blocks")):
            self._values = weights.take(name, (count, depth, width))
            return
        if depth % MXFP4_GROUP:
            raise StartupError(f"MXFP4 needs a multiple of {MXFP4_GROUP} inputs, and {name} has {depth}")
        groups = (count, width, depth // MXFP4_GROUP)
        self._values = weights.take(f"{name}_blocks", (*groups, MXFP4_GROUP // 2), torch.uint8)
        self._scales = weights.take(f"{name}_scales", groups, torch.uint8)

    def read(self, expert: int, own: slice) -> Projection:
        if self._scales is None:
            return Projection(self._values[expert, :, own].T, self._bias[expert, own])
        words = self._values[expert, own].flatten(1).view(torch.int32)
        return Projection(FourBit(words, self._scales[expert, own], MXFP4_GROUP), self._bias[expert, own])


class _GptOss(StoredExperts):
    router, router_bias = "mlp.router", True

    def _open(self) -> None:
        packed, hidden, inner = isinstance(self._quantization, Mxfp4), self._hidden, self._inner
        self._gate_up, self._down = (
            _GptOssStack(self._weights, f"{self._layer}.mlp.experts.{name}", packed, self._count, *shape)
            for name, shape in [("gate_up_proj", (2 * inner, hidden)), ("down_proj", (hidden, inner))]
        )

    def gate_up(self, expert: int, rows: range) -> Projection:
        return self._gate_up.read(expert, slice(2 * rows.start, 2 * rows.stop))

    def down(self, expert: int, rows: range) -> Projection:
        return self._down.read(expert, slice(rows.start, rows.stop))


LAYOUTS: dict[ExpertLayout, type[StoredExperts]] = {"gpt-oss": _GptOss, "granite": _Granite, "qwen": _Qwen}
