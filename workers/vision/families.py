"""The class of each kind of vision tower."""

from seriatim.workers.models.spec import VisionSpec
from seriatim.workers.vision.family import VisionFamily
from seriatim.workers.vision.idefics import Idefics
from seriatim.workers.vision.qwen import Qwen
from seriatim.workers.weights.source import ModelSource

_KINDS: dict[str, type[VisionFamily]] = {"idefics": Idefics, "qwen": Qwen}


def open_family(source: ModelSource, spec: VisionSpec) -> VisionFamily:
    return _KINDS[spec.kind](source, spec)
