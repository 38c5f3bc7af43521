"""Prompts and conversations as a Python program holds them, rewritten as the fields of a request."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import numpy as np
from PIL import Image
from pydantic import BaseModel

from seriatim.cluster.media.urls import as_data_url
from seriatim.cluster.offline.params import plain_ids
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.protocol.json_text import Json

_PASSED_ON = ("mm_processor_kwargs", "cache_salt")
_KNOWN_KEYS = {"prompt", "prompt_token_ids", "multi_modal_data", "multi_modal_uuids", *_PASSED_ON}
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def prompt_fields(prompt: Any, media_folder: Path | None) -> Json:
    if not isinstance(prompt, Mapping):
        return {"prompt": plain_ids(prompt)}
    given = {key: value for key, value in prompt.items() if value is not None}
    if unknown := sorted(given.keys() - _KNOWN_KEYS):
        raise bad_field(str(unknown[0]), "is not supported in a prompt, which has prompt or prompt_token_ids")
    fields = {"prompt": plain_ids(given.get("prompt_token_ids", given.get("prompt")))}
    for modality, items in given.get("multi_modal_data", {}).items():
        if modality != "image":
            raise bad_field(f"multi_modal_data.{modality}", "is not supported, only image")
        fields["images"] = [
            {"url": _image_url(item, f"multi_modal_data.image[{index}]", media_folder)}
            for index, item in enumerate(items if isinstance(items, list | tuple) else [items])
        ]
    return fields | {key: given[key] for key in _PASSED_ON if key in given}


def chat_fields(messages: Any, media_folder: Path | None) -> Json:
    """Whatever is not a list of messages is left for the endpoint to refuse."""
    if not isinstance(messages, list | tuple):
        return {"messages": messages}
    plain = []
    for index, given in enumerate(messages):
        message = given.model_dump(exclude_none=True) if isinstance(given, BaseModel) else given
        if isinstance(message, Mapping) and isinstance(parts := message.get("content"), list | tuple):
            paths = (f"messages[{index}].content[{place}]" for place in range(len(parts)))
            content = [_part(part, path, media_folder) for part, path in zip(parts, paths, strict=True)]
            message = {**message, "content": content}
        plain.append(message)
    return {"messages": plain}


def _part(part: Any, param: str, media_folder: Path | None) -> Any:
    """vLLM spells an image that is in memory `image_pil`, and transformers `image`."""
    if not isinstance(part, Mapping):
        return part
    for key in ("image_pil", "image", "image_url"):
        if (image := part.get(key)) is not None:
            image = image.get("url") if isinstance(image, Mapping) and key == "image_url" else image
            return {"type": "image_url", "image_url": {"url": _image_url(image, param, media_folder)}}
    return part


def _image_url(image: Any, param: str, media_folder: Path | None) -> str:
    if isinstance(image, str):
        return as_data_url(_read_file(image, param, media_folder)) if image.startswith("file:") else image
    if isinstance(image, bytes):
        return as_data_url(image)
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3):
        image = Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise bad_field(param, "must be a PIL image, an array of uint8, a file's bytes or a URL")
    image = image if image.mode in _PNG_MODES else image.convert("RGB")
    image.save(file := io.BytesIO(), "PNG", compress_level=1)  # It keeps every pixel.
    return as_data_url(file.getvalue())


def _read_file(url: str, param: str, folder: Path | None) -> bytes:
    path = Path(url2pathname(urlsplit(url).path)).resolve()
    if folder is None or not path.is_relative_to(folder):
        raise bad_field(param, "is a file outside allowed_local_media_path")
    try:
        return path.read_bytes()
    except OSError as error:
        raise bad_field(param, f"cannot be read: {error}") from None
