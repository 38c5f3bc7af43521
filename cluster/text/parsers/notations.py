"""The ways in which models write a call's arguments, other than as JSON."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

BARE_KEY = r"[A-Za-z0-9_.$@-]+"
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Parameters:
    """Each argument between tags. A string is written as it is, so only the schema tells it from JSON."""

    before_key: str
    before_value: str
    after_value: str

    @property
    def framing(self) -> tuple[str, ...]:
        return self.before_key, self.before_value, self.after_value

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = {key: each if isinstance(each, str) else as_json(each) for key, each in arguments.items()}
        return "".join(
            f"{self.before_key}{key}{self.before_value}{text}{self.after_value}"
            for key, text in texts.items()
        )


@dataclass(frozen=True)
class Literals:
    """Arguments as a programming language lists them. A value in JSON is understood too."""

    assign: str  # Between an argument's name and its value.
    comma: str
    quote: str = ""  # Round a string that has no escapes. With none, values are Python's.
    sorts_keys: bool = False

    @property
    def framing(self) -> tuple[str, ...]:
        return (self.quote,)

    def key(self, key: str, is_nested: bool) -> str:
        """With what stands between it and its value."""
        if is_nested and not self.quote:
            return f"{as_json(key)}: "
        return (key if re.fullmatch(BARE_KEY, key) else as_json(key)) + self.assign

    def in_order(self, keys: Mapping[str, Any]) -> list[str]:
        return sorted(keys, key=str.lower) if self.sorts_keys else list(keys)

    def write(self, arguments: Mapping[str, Any], is_nested: bool = False) -> str:
        return self.comma.join(
            self.key(key, is_nested) + self._value(arguments[key]) for key in self.in_order(arguments)
        )

    def _value(self, value: Any) -> str:
        if isinstance(value, dict):
            return f"{{{self.write(value, is_nested=True)}}}"
        if isinstance(value, list):
            return f"[{self.comma.join(map(self._value, value))}]"
        if isinstance(value, str):
            return f"{self.quote}{value}{self.quote}" if self.quote else as_json(value)
        return as_json(value) if self.quote else repr(value)
