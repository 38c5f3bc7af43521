"""Hashes named values into a fingerprint. No class's name or repr enters it, so a rename changes nothing."""

import dataclasses
import hashlib
import json
from typing import Any


def _as_json(value: Any) -> Any:
    """A dataclass leaves out what is at its default, so that a new option changes no other model's hash."""
    if hasattr(value, "named_values"):
        return value.named_values()
    if dataclasses.is_dataclass(value):
        return values_of(value)
    if isinstance(value, set | frozenset):
        return sorted(value)
    raise TypeError(f"a {type(value).__name__} has no named values")


def values_of(record: Any, *left_out: str) -> dict[str, Any]:
    """A dataclass's fields, but for those at their defaults."""
    values = {}
    for field in dataclasses.fields(record):
        default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        if field.name not in left_out and getattr(record, field.name) != default:
            values[field.name] = getattr(record, field.name)
    return dict(sorted(values.items()))


def fingerprint_of(**values: Any) -> str:
    """The order within a dict counts, since a template can see it."""
    return hashlib.sha256(json.dumps(sorted(values.items()), default=_as_json).encode()).hexdigest()
