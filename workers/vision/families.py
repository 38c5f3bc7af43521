"""The class of each kind of vision tower."""

from seriatim.workers.config.model import VisionSpec
from seriatim.workers.config.source import ModelSource
from seriatim.workers.vision.family import VisionFamily
from seriatim.workers.vision.idefics import Idefics
from seriatim.workers.vision.qwen import Qwen, Qwen3, Qwen35

_KINDS: dict[str, type[VisionFamily]] = {"idefics": Idefics, "qwen": Qwen, "qwen3": Qwen3, "qwen3.5": Qwen35}


def open_family(source: ModelSource, spec: VisionSpec) -> VisionFamily:
    return _KINDS[spec.kind](source, spec)
