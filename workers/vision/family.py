"""What differs between families of vision models, on the image's side."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from seriatim.workers.config.model import VisionSpec
from seriatim.workers.config.source import ModelSource, read_json
from seriatim.workers.errors import StartupError
from seriatim.workers.protocol.images import BadImage, Grid, Options

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import Tensor
    from torch.nn import Module

# Options for videos, or for how to compute the same thing.
_IDLE_OPTIONS = ("fps", "use_fast", "truncation")


def whole_number(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or not 0 < value < 2**31:
        raise BadImage(f"{name} must be a whole number from 1 to 2^31 - 1, not {str(value)[:50]}")
    return value


def edges(value: Any, *names: str) -> dict[str, int]:
    """A processor's `size`, which may give these edges."""
    if not isinstance(value, Mapping) or not value.keys() <= set(names):
        raise BadImage(f"size must be an object with {' or '.join(names)}")
    return {name: whole_number(f"size.{name}", each) for name, each in value.items()}


class VisionFamily(ABC):
    """transformers' image processor and tower, and the tokens that stand for an image."""

    marker: ClassVar[str]  # What a chat template writes for an image.
    option_names: ClassVar[tuple[str, ...]]

    def __init__(self, source: ModelSource, spec: VisionSpec) -> None:
        """transformers 5 keeps the image processor's settings inside the processor's."""
        self.spec = spec
        self._vision_config = json.loads(spec.tower_config) | {"attn_implementation": "sdpa"}
        outer = read_json(path) if (path := source.find("processor_config.json")) else {}
        settings = outer.get("image_processor") or read_json(source.require("preprocessor_config.json"))
        try:
            self._processor = self._make_processor(settings)
            if not self._processor.do_resize:
                raise ValueError("do_resize must be true")
            self.identity: str = self._processor.to_json_string()
            self.default_options = self.options({}, self._own_options())
        except Exception as error:
            raise StartupError(f"cannot use the image processor of {source.name!r}: {error}") from None

    def options(self, given: Options, base: Options) -> Options:
        """`base` is complete, and so is the result, which spells equal options alike."""
        if unknown := [name for name in given if name not in (*self.option_names, *_IDLE_OPTIONS)]:
            raise BadImage(f"{unknown[0][:50]!r} is not supported; these are: {', '.join(self.option_names)}")
        return self._merge({name: each for name, each in given.items() if each is not None}, base)

    @abstractmethod
    def _make_processor(self, settings: dict[str, Any]) -> Any: ...

    @abstractmethod
    def _own_options(self) -> Options: ...

    @abstractmethod
    def _merge(self, given: Options, base: Options) -> Options: ...

    @abstractmethod
    def measure(self, height: int, width: int, options: Options) -> tuple[Grid, Callable[[], str]]:
        """An image's embeddings, and a way to spell the text that replaces its one image token."""

    @abstractmethod
    def new_tower(self) -> dict[str, "Module"]:
        """Its modules, by the last part of their weights' prefix."""

    @abstractmethod
    def encode(
        self,
        tower: Mapping[str, "Module"],
        image: "Image",
        options: Options,
        place: Callable[[Any], "Tensor"],
    ) -> "Tensor":
        """[embeddings, hidden]. `place` takes an array to the tower's device, and floats to its dtype."""
