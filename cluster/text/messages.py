"""A conversation as both endpoints hand it to whichever renders it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PastCall:
    id: str | None
    name: str
    arguments: str  # As the model wrote them.
    parsed: Any  # As data, or the same text if it is not JSON that a body could hold.


@dataclass(frozen=True)
class Turn:
    role: str
    content: str = ""
    name: str | None = None  # For a tool's result, the tool's.
    reasoning: str = ""
    calls: Sequence[PastCall] = ()
    call_id: str | None = None


@dataclass(frozen=True)
class Function:
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def described(self) -> dict[str, Any]:
        """As chat templates expect a tool."""
        fields = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {
            "type": "function",
            "function": {key: each for key, each in fields.items() if each is not None},
        }
