"""A conversation as both endpoints hand it to whichever renders it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

# An image's place in a turn's content. It is half a surrogate pair, which no request's text can hold.
IMAGE_PLACE = "\ud800"
INPUT_KEY = "input"  # The one argument of a custom tool.


class Picture:
    """An image in a turn. It is no dataclass, so that what rewrites a turn's text passes it by."""

    def __init__(self, url: str, param: str) -> None:
        self.url = url
        self.param = param


@dataclass(frozen=True)
class PastCall:
    """A tool call in an earlier turn."""

    id: str | None
    name: str
    arguments: str  # As the model wrote them.
    parsed: Any  # As data, or the same text if it is not JSON that a body could hold.


@dataclass(frozen=True)
class Turn:
    """One message of a conversation."""

    role: str
    content: str = ""
    name: str | None = None  # For a tool's result, the tool's.
    reasoning: str = ""
    calls: Sequence[PastCall] = ()
    call_id: str | None = None
    images: Sequence[Picture] = ()


def joined(parts: Sequence[str | Picture]) -> tuple[str, list[Picture]]:
    """A turn's content and images. Texts that follow each other are joined by newlines."""
    content = "".join(
        "\n".join(map(str, run)) if is_text else IMAGE_PLACE * len(list(run))
        for is_text, run in groupby(parts, lambda part: isinstance(part, str))
    )
    return content, [part for part in parts if isinstance(part, Picture)]


@dataclass(frozen=True)
class Function:
    """A function that the prompt offers."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    is_custom: bool = False  # The client takes its one argument as a text.
    input_grammar: str | None = None  # For that text: the JSON of a syntax and a definition.

    def described(self) -> dict[str, Any]:
        """As chat templates expect a tool."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {
            "type": "function",
            "function": {key: each for key, each in fields.items() if each is not None},
        }
