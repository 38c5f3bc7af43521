"""What an answer has to match, whichever field asked for it."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

Kind = Literal["json", "regex", "choice", "grammar", "structural_tag", "reply", "tool_input"]


class Refusal(Exception):
    """Why a constraint cannot be enforced, in words for whoever sent it."""


@dataclass(frozen=True)
class Constraint:
    """A JSON schema, regex, choice or grammar that a reply must match."""

    kind: Kind
    source: str  # A regex or a grammar as it was given, and the others as JSON.
    fixed_whitespace: bool = False
    param: str = field(default="", compare=False)  # The field that gave it.

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(f"{self.kind} {self.fixed_whitespace} {self.source}".encode()).hexdigest()


def refuse(keyword: str, path: str, problem: str) -> Refusal:
    return Refusal(f"{keyword!r} at {path[:300]} {problem}")


def step(path: str, key: str | int) -> str:
    """A JSON pointer, one level down."""
    return f"{path}/{str(key).replace('~', '~0').replace('/', '~1')}"
