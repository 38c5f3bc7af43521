"""How a model marks its reasoning and its tool calls, and how that is told from its files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from seriatim.workers.errors import StartupError

THINK = "<think>"
END_THINK = "</think>"
START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
CALL = "<|call|>"
RETURN = "<|return|>"
HARMONY_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN)


@dataclass(frozen=True)
class CallFormat:
    """Calls as JSON objects, in a block: an opener, `before`, the calls, `after` and any closer."""

    openers: tuple[str, ...]  # We write the first.
    before: str = ""
    separator: str = ""  # Between calls. With none, each has a block of its own, on a new line.
    after: str = ""
    closer: str = ""
    bare: bool = False  # A block at the start of the answer needs no opener.
    arguments_key: str = "arguments"

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        objects = [
            json.dumps({"name": name, self.arguments_key: each}, ensure_ascii=False) for name, each in calls
        ]
        blocks = [self.separator.join(objects)] if self.separator else objects
        return "\n".join(
            f"{self.openers[0]}{self.before}{block}{self.after}{self.closer}" for block in blocks
        )


CALL_FORMATS = {
    "hermes": CallFormat(("<tool_call>",), before="\n", after="\n", closer="</tool_call>"),
    "granite": CallFormat(("<|tool_call|>", "<tool_call>"), before="[", separator=", ", after="]", bare=True),
    "llama3_json": CallFormat(("<|python_tag|>",), separator="; ", bare=True, arguments_key="parameters"),
}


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
        return CALL_FORMATS[self.tools or "hermes"]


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


def _detect_tools(template: str, added_tokens: Mapping[str, int]) -> str | None:
    """A template that shows its format decides. One that was reworded still has its family's tokens."""
    if "<function=" in template or "<arg_key>" in template:  # Those calls are XML.
        return None
    marks = {"<|tool_call|>": "granite", "<tool_call>": "hermes", "<|python_tag|>": "llama3_json"}
    shown = [name for mark, name in marks.items() if mark in template]
    if "<|start_header_id|>" in template and "ipython" in template:
        shown.append("llama3_json")
    return next(iter(shown or [name for mark, name in marks.items() if mark in added_tokens]), None)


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

    detected = "qwen3" if THINK in template or END_THINK in template or END_THINK in added_tokens else None
    named = ParserConfig(
        {"auto": detected, "none": None}.get(reasoning, reasoning),
        {"auto": _detect_tools(template, added_tokens), "none": None}.get(tools, tools),
    )
    used = [*named.calls.openers, named.calls.closer, *((THINK, END_THINK) if named.reasoning else ())]
    return ParserConfig(
        named.reasoning,
        named.tools,
        {marker: added_tokens[marker] for marker in used if marker in added_tokens},
    )
