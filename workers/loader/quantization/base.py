"""What a quantisation method provides: reading its options, and its tensors as matrices for the kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, Self

from seriatim.kernels.matrices import Matrix
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.reader import Weights

Shape = tuple[int, int]  # Outputs and inputs.
ExpertReader = Callable[[int, slice], Matrix]  # Gives some outputs of one expert.


def refuse(label: str, config: Config, unsupported: Mapping[str, bool]) -> None:
    """Names the first option for which `unsupported` is true."""
    for name, found in unsupported.items():
        if found:
            raise StartupError(f"{label} weights with {name}={config.get(name)!r:.200} are not supported")


class QuantizationMethod(ABC):
    """Reads one format of quantised weights.

    A subclass is a frozen dataclass of its options, all of which enter the fingerprint.

    A checkpoint may leave any layer unquantised, so each reader gives None where its tensors are absent.
    That honours a list of ignored layers, in any spelling, without reading it.
    """

    method: ClassVar[str]  # As quant_method names it.
    tensors: ClassVar[tuple[str, ...]] = ()  # What it stores in place of a linear layer's `weight`.
    unused_tensors: ClassVar[tuple[str, ...]] = ()  # What it may store beside one, and we have no need of.

    @classmethod
    @abstractmethod
    def from_config(cls, config: Config) -> Self:
        """From a quantization_config. It raises StartupError for an option that it does not honour."""

    @property
    @abstractmethod
    def bits_per_weight(self) -> float:
        """Roughly, in a layer that it has quantised, with the scales."""

    def check(self, spec: ModelSpec) -> None:  # noqa: B027
        """Raise StartupError if it cannot serve this model."""

    def read_linear(self, weights: Weights, name: str, shape: Shape, rows: range) -> Matrix | None:
        """Those outputs of one linear layer."""
        return None

    def open_experts(self, weights: Weights, name: str, count: int, shape: Shape) -> ExpertReader | None:
        """For experts that are stored as one stack."""
        return None

    def as_expert(self, matrix: Matrix) -> Matrix:
        """An expert's matrix, quantised or not, in the form that all the experts of a stack have to share."""
        return matrix
