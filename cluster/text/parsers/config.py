"""A model's parsers, and what one request's replies can hold."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from seriatim.cluster.text.parsers import detection
from seriatim.cluster.text.parsers.formats import CALL_FORMATS, REASONING_FORMATS, CallFormat, ReasoningFormat
from seriatim.workers.errors import StartupError

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
HARMONY_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)


@dataclass(frozen=True)
class ParserConfig:
    """A model's reasoning and tool-call parsers, and their marker tokens.

    The names are vLLM's. Harmony, which is gpt-oss's, has both parsers or neither.
    """

    reasoning: str | None = None
    tools: str | None = None
    # Markers that are tokens of their own are known by id alone, so their spelling in other tokens is text.
    markers: Mapping[str, int] = field(default_factory=dict)

    @property
    def end_token_ids(self) -> list[int]:
        """Those that end a reply, beside the checkpoint's own."""
        return [self.markers[marker] for marker in (CALL, RETURN) if marker in self.markers]

    @property
    def is_harmony(self) -> bool:
        return self.tools == "openai"

    @property
    def calls(self) -> CallFormat:
        """A model with no format of its own can still be made to call, by a grammar."""
        return CALL_FORMATS.get(self.tools or "", CALL_FORMATS["hermes"])

    @property
    def thoughts(self) -> ReasoningFormat:
        return REASONING_FORMATS.get(self.reasoning or "", ReasoningFormat())

    def split(self, framing: str) -> list[str]:
        """Into the markers that are tokens, and the texts between them."""
        markers = "|".join(map(re.escape, self.markers)) or "(?!)"
        return list(filter(None, re.split(f"({markers})", framing)))


# Where a reply begins: in reasoning that the prompt opened, before any that it may have, or in the answer.
Opening = Literal["reasoning", "undecided", "answer"]


@dataclass(frozen=True)
class Syntax:
    """What one request's replies can hold."""

    parsers: ParserConfig
    opening: Opening = "answer"
    tool_names: frozenset[str] = frozenset()  # A call of anything else is text.
    has_set_answer: bool = False  # A constrained one, which may hold anything. Calls can only replace it.
    one_call: bool = False  # The reply ends with its first call.
    schemas: Mapping[str, Any] = field(default_factory=dict)  # Of each tool's arguments, as they were given.


def read_parser_config(
    template: str,
    added_tokens: Mapping[str, int],
    reasoning: str = "auto",
    tools: str = "auto",
    architecture: str = "",
) -> ParserConfig:
    missing = [marker for marker in HARMONY_MARKERS if marker not in added_tokens]
    for flag, name, own in [
        ("--reasoning-parser", reasoning, "openai_gptoss"),
        ("--tool-call-parser", tools, "openai"),
    ]:
        if name == own and missing:
            raise StartupError(f"{flag} {name} reads harmony, but the tokenizer has no {missing[0]}")
        if name not in ("auto", own) and not missing:
            raise StartupError(f"this model writes harmony, so {flag} can only be {own}, not {name}")
    if not missing:
        return ParserConfig(
            "openai_gptoss", "openai", {marker: added_tokens[marker] for marker in HARMONY_MARKERS}
        )

    own_calls = detection.detect_calls(template, added_tokens, architecture)
    own_reasoning = detection.detect_reasoning(template, added_tokens, own_calls)
    named = ParserConfig(
        detection.reasoning_version(
            {"auto": own_reasoning, "none": None}.get(reasoning, reasoning), template
        ),
        detection.calls_version({"auto": own_calls, "none": None}.get(tools, tools), template, added_tokens),
    )
    used = [*named.calls.markers, *((named.thoughts.start, named.thoughts.end) if named.reasoning else ())]
    return ParserConfig(
        named.reasoning,
        named.tools,
        {marker: added_tokens[marker] for marker in used if marker in added_tokens},
    )
