"""Writes JSON whose long arrays are kept as text. As Python objects, logprobs take ten times the memory."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import orjson

Json = dict[str, Any]
_ITEMS_AT_ONCE = 256
_PLACE = b"\0"  # JSON never holds it.
_PLACE_FRAGMENT = orjson.Fragment(_PLACE)


class JsonArray:
    """An array whose items are written already. Arrays that are joined share that text."""

    __slots__ = ("parts",)

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self.parts: list[bytes] = []
        rest = iter(items)
        while some := list(islice(rest, _ITEMS_AT_ONCE)):
            self.parts.append(orjson.dumps(some)[1:-1])

    def __bool__(self) -> bool:
        return bool(self.parts)

    def extend(self, other: "JsonArray") -> "JsonArray":
        self.parts += other.parts
        return self

    def pieces(self) -> Iterator[bytes]:
        yield b"["
        for index, part in enumerate(self.parts):
            if index:
                yield b","
            yield part
        yield b"]"


def pieces_of(value: Any) -> list[bytes]:
    """Its JSON, with no array's text copied. Bytes in it are taken to be JSON already."""
    arrays: list[JsonArray] = []

    def set_aside(array: Any) -> orjson.Fragment:
        if isinstance(array, bytes):
            return orjson.Fragment(array)
        if not isinstance(array, JsonArray):
            raise TypeError
        arrays.append(array)
        return _PLACE_FRAGMENT

    first, *rest = orjson.dumps(value, default=set_aside).split(_PLACE)
    pieces = [first]
    for array, following in zip(arrays, rest, strict=True):
        pieces += array.pieces()
        pieces.append(following)
    return pieces


def dumps(value: Any) -> bytes:
    return b"".join(pieces_of(value))
