"""A prompt's images as vLLM's `features`, and back. Nothing that a client says of an image is trusted."""

from collections.abc import Sequence
from typing import Any

from seriatim.cluster.api.generate.protocol import Features
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.media.packing import pack, unpack
from seriatim.cluster.media.prompt import Tokens
from seriatim.cluster.protocol.errors import bad_field
from seriatim.workers.protocol.images import ImageFile, ImageSpan

_LISTS = ("mm_hashes", "mm_placeholders", "kwargs_data")


def write_features(spans: Sequence[ImageSpan], files: Sequence[ImageFile]) -> dict[str, Any]:
    return {
        "mm_hashes": {"image": [file.key for file in files]},
        "mm_placeholders": {"image": [{"offset": s.start, "length": s.stop - s.start} for s in spans]},
        "kwargs_data": {"image": list(map(pack, files))},
    }


def read_features(
    model: ServedModel, ids: list[int], features: Features | None, cache_salt: str | None
) -> Tokens:
    return Tokens(ids, _images(model, ids, features, cache_salt) if features else ())


def _images(
    model: ServedModel, ids: list[int], features: Features, cache_salt: str | None
) -> list[tuple[ImageSpan, ImageFile]]:
    places = features.mm_placeholders.get("image", [])
    items = features.kwargs_data.get("image", [])
    for name in _LISTS:
        lists = getattr(features, name)
        if other := next((modality for modality in lists if modality != "image" and lists[modality]), None):
            raise bad_field(
                f"features.{name}", f"has the modality {other[:50]!r}, and only image is supported"
            )
        if (count := len(lists.get("image", []))) != len(places) and (count or name == "kwargs_data"):
            raise bad_field(
                f"features.{name}.image", f"has {count} item(s), for {len(places)} placeholder(s)"
            )
    if not (params := [f"features.kwargs_data.image[{index}]" for index in range(len(items))]):
        return []
    reader = model.reader_of(params)
    files = []
    for param, item in zip(params, items, strict=True):
        if item is None:
            raise bad_field(param, "is required: an image is never found by a hash that a client gives")
        data, options = unpack(item, param)
        files.append((param, data, reader.options(options, param)))

    placed = []
    end = 0
    for index, (place, image) in enumerate(zip(places, reader.read(files, cache_salt), strict=True)):
        param = f"features.mm_placeholders.image[{index}]"
        if place.offset < end:
            raise bad_field(f"{param}.offset", "lies before the end of the last placeholder")
        if place.length != len(image.tokens):
            raise bad_field(
                f"{param}.length", f"is {place.length}, but its image takes {len(image.tokens)} tokens"
            )
        if ids[place.offset : (end := place.offset + place.length)] != image.tokens:
            raise bad_field(f"{param}.offset", "is not where its image's tokens stand in token_ids")
        placed.append(image.at(place.offset))
    return placed
