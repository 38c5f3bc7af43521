"""Images as requests and plans carry them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

Options = Mapping[str, Any]  # Arguments of the image processor that change an image's size.


class BadImage(ValueError):
    """What is wrong with an image or its options, in words for whoever sent it."""

    def __init__(self, problem: str, key: str | None = None) -> None:
        super().__init__(problem)
        self.key = key


class Grid(NamedTuple):
    """How many embeddings an image has. With a multimodal rope, this is also how they lie."""

    rows: int
    columns: int

    @property
    def size(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class ImageFile:
    """An image's bytes, with its cache key and its size in embeddings."""

    key: str  # A hash of the data, the options and the cache salt. Only the server computes one.
    data: bytes
    options: Options
    grid: Grid
    param: str  # The field that gave it.


class ImageSpan(NamedTuple):
    """An image's place in a prompt. Each image token from `start` to `stop` takes its next embedding."""

    key: str
    start: int
    stop: int
    grid: Grid
