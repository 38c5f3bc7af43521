"""Gives the text of an argument the type that its tool's schema has for it."""

import json
from contextlib import suppress
from typing import Any

from seriatim.cluster.text.parsers.notations import PYTHON_WORDS, as_json

_TYPE_OF = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
_ANY = frozenset({*_TYPE_OF.values(), "null"})
_MOST_VISITS = 200  # References may loop, and this runs beside other streams.


class ArgumentTypes:
    """The JSON types that one argument may have. The schema is the client's, and may be anything."""

    def __init__(self, schema: Any, key: str) -> None:
        self._root = schema
        self._num_visits = 0
        self._types = self._allowed(schema, key) or _ANY

    @property
    def is_text(self) -> bool:
        return self._types == {"string"}

    def expects_json(self, first: str) -> bool:
        """Whether a text that begins so is an array or an object, in whose strings a tag is only text."""
        return self._types != _ANY and {"[": "array", "{": "object"}.get(first) in self._types

    def as_json(self, text: str) -> str:
        """A text that is no other value of the right type is a string."""
        bare = text.strip()
        if self._types != _ANY:
            bare = PYTHON_WORDS.get(bare, bare)
        with suppress(ValueError, RecursionError):
            kind = type_of(json.loads(bare, parse_constant=int))  # `int` refuses NaN and Infinity.
            if kind != "string" and (kind in self._types or "string" not in self._types):
                return bare
        return as_json(text)

    def _allowed(self, schema: Any, key: str | None = None) -> frozenset[str]:
        """The types of the schema's values, or given a key, of that member of them."""
        self._num_visits += 1
        if not isinstance(schema, dict) or self._num_visits > _MOST_VISITS:
            return _ANY
        types = _own_types(schema) if key is None else self._allowed(_member(schema, key))
        if isinstance(reference := schema.get("$ref"), str):
            types &= self._allowed(self._target(reference), key)
        for each in _listed(schema.get("allOf")):
            types &= self._allowed(each, key)
        for keyword in ("anyOf", "oneOf"):
            if branches := _listed(schema.get(keyword))[:_MOST_VISITS]:
                found = [self._allowed(each, key) for each in branches]
                # A branch that does not list the key is not the one that is being written.
                found = [each for each in found if key is None or each != _ANY] or found
                types &= frozenset[str]().union(*found)
        return types

    def _target(self, reference: str) -> Any:
        found = self._root
        for step in reference.split("/")[1:]:
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found


def type_of(value: Any) -> str:
    return "integer" if isinstance(value, float) and value.is_integer() else _TYPE_OF.get(type(value), "null")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _member(schema: dict[str, Any], key: str) -> Any:
    listed = schema.get("properties")
    return listed[key] if isinstance(listed, dict) and key in listed else schema.get("additionalProperties")


def _own_types(schema: dict[str, Any]) -> frozenset[str]:
    named = _listed(schema.get("type")) or [schema.get("type")]
    types = _ANY.intersection(name for name in named if isinstance(name, str)) or _ANY
    types |= {"integer"} if "number" in types else set()
    values = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
    return types & set(map(type_of, values)) if values else types
