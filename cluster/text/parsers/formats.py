"""How each model family marks its reasoning and its calls. The parsers and the grammars follow from it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from seriatim.cluster.text.parsers.notations import Literals, Parameters, as_json

THINK = "<think>"
END_THINK = "</think>"
_MARKER = re.compile(r"<[^<>]+>|\[[A-Z_/]+\]")


@dataclass(frozen=True)
class ReasoningFormat:
    """Reasoning before the answer: `lead`, `start`, `label`, the text, `end` and `gap`."""

    start: str = THINK
    end: str = END_THINK
    lead: str = ""
    label: str = ""
    gap: str = "\n\n"
    is_implied: bool = False  # The model may leave `start` out, so all that comes before `end` is reasoning.
    switch: str = "enable_thinking"  # The template's variable that turns it on.


REASONING_FORMATS = {
    "qwen3": ReasoningFormat(),
    "olmo3": ReasoningFormat(),
    "deepseek_r1": ReasoningFormat(is_implied=True),
    "deepseek_v3": ReasoningFormat(gap="", switch="thinking"),
    "kimi_k2": ReasoningFormat(gap="", switch="thinking"),
    "glm45": ReasoningFormat(lead="\n", gap="\n"),
    "glm47": ReasoningFormat(gap=""),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]", gap=""),
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought", gap=""),
}


@dataclass(frozen=True)
class NamedCall:
    """A call whose name stands outside its arguments: `head`, the name, `neck`, the arguments and `tail`."""

    head: str = ""
    neck: str = ""
    tail: str = ""
    notation: Parameters | Literals | None = None  # With none, the arguments are a JSON object.
    is_numbered: bool = False  # A colon and a number follow the name.
    id_marker: str = ""  # It and an id may follow the name.

    def write(self, name: str, arguments: Any, index: int) -> str:
        members = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        written = self.notation.write(members) if self.notation else as_json(arguments)
        number = f":{index}" if self.is_numbered else ""
        return f"{self.head}{name}{number}{self.neck}{written}{self.tail}"


@dataclass(frozen=True)
class CallFormat:
    """Calls in a block: an opener, `before`, the calls, `after` and any closer.

    A grammar asks for the whitespace that is written here. A parser takes any, except within an opener.
    """

    openers: tuple[str, ...]  # We write the first.
    before: str = ""
    separator: str | None = None  # Between calls. With none, each has a block of its own.
    after: str = ""
    closer: str = ""
    call: NamedCall | None = None  # With none, a call is a JSON object that holds its name.
    arguments_key: str = "arguments"  # In such an object.
    bare: bool = False  # A block at the start of the answer needs no opener.
    between_blocks: str = "\n"
    needs_closer: bool = True
    past_id: str = ""  # What the template needs for the id of an earlier call, from its `name` and `index`.
    # A regex for the added tokens that only the template may write, though the tokenizer has them as text.
    control_tokens: str = ""

    @property
    def markers(self) -> list[str]:
        """The parts of its framing that a tokenizer may have as single tokens."""
        texts = [*self.openers, self.closer]
        if call := self.call:
            texts += (call.head, call.id_marker, call.neck, call.tail)
            texts += call.notation.framing if call.notation else ()
        return [marker for text in texts for marker in _MARKER.findall(text)]

    @property
    def value_ends(self) -> tuple[str, ...]:
        """What ends a value among `Parameters`: its own tag, or what follows where the model forgot that."""
        if not self.call or not isinstance(tags := self.call.notation, Parameters):
            return ()
        newline = "\n" * tags.after_value.startswith("\n")
        last = self.call.tail + self.after + self.closer
        return tags.after_value.strip(), newline + tags.before_key, newline + last

    def may_be_bare(self, has_set_answer: bool) -> bool:
        """Beside a constrained answer, which may look like a call, an opener is needed if there is one."""
        return self.bare and not (has_set_answer and self.openers)

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        written = [
            self.call.write(name, each, index)
            if self.call
            else as_json({"name": name, self.arguments_key: each})
            for index, (name, each) in enumerate(calls)
        ]
        blocks = written if self.separator is None else [self.separator.join(written)]
        opener = self.openers[0] if self.openers else ""
        closer = self.closer if self.needs_closer else ""
        return self.between_blocks.join(
            f"{opener}{self.before}{block}{self.after}{closer}" for block in blocks
        )


_HERMES = CallFormat(("<tool_call>",), before="\n", after="\n", closer="</tool_call>")
_PYTHON_CALL = NamedCall(neck="(", tail=")", notation=Literals("=", ", "))
_QWEN_XML = replace(
    _HERMES,
    call=NamedCall("<function=", ">\n", "</function>", Parameters("<parameter=", ">\n", "\n</parameter>\n")),
    control_tokens="</?tool_call>",
)
_GLM = CallFormat(("<tool_call>",), closer="</tool_call>", control_tokens="</?(tool_call|arg_key|arg_value)>")
_DEEPSEEK = CallFormat(("<｜tool▁calls▁begin｜>",), closer="<｜tool▁calls▁end｜>", control_tokens="<｜.+｜>")
_MISTRAL = CallFormat(("[TOOL_CALLS]",), past_id="call{index:05}", control_tokens=r"\[[A-Z_/]+\]")

CALL_FORMATS = {
    "hermes": _HERMES,
    "granite": CallFormat(("<|tool_call|>", "<tool_call>"), before="[", separator=", ", after="]", bare=True),
    "llama3_json": CallFormat(("<|python_tag|>",), separator="; ", bare=True, arguments_key="parameters"),
    "phi4_mini_json": CallFormat(
        ("functools[", "<|tool_call|>["),
        separator=", ",
        after="]",
        closer="<|/tool_call|>",
        needs_closer=False,
        control_tokens=r"<\|.+\|>",
    ),
    "mistral": replace(_MISTRAL, call=NamedCall(neck="[ARGS]", id_marker="[CALL_ID]"), between_blocks=""),
    # Before Mistral's tokenizers had [ARGS]. The SentencePiece ones put a space before the list.
    "mistral_list": replace(_MISTRAL, before="[", separator=", ", after="]"),
    "mistral_spaced_list": replace(_MISTRAL, before=" [", separator=", ", after="]"),
    "pythonic": CallFormat((), before="[", separator=", ", after="]", call=_PYTHON_CALL, bare=True),
    "olmo3": CallFormat(
        ("<function_calls>",),
        separator="\n",
        closer="</function_calls>",
        call=_PYTHON_CALL,
        control_tokens="</?function(s|_calls)>",
    ),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "glm45": replace(
        _GLM,
        call=NamedCall(
            neck="\n", notation=Parameters("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")
        ),
    ),
    "glm47": replace(
        _GLM,
        call=NamedCall(notation=Parameters("<arg_key>", "</arg_key><arg_value>", "</arg_value>")),
        between_blocks="",
    ),
    "gemma4": CallFormat(
        ("<|tool_call>",),
        closer="<tool_call|>",
        call=NamedCall("call:", "{", "}", Literals(":", ",", '<|"|>', sorts_keys=True)),
        between_blocks="",
        control_tokens=r"<\|.+>|<.+\|>",
    ),
    "deepseek_v3": replace(
        _DEEPSEEK,
        separator="\n",
        call=NamedCall(
            "<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```json\n", "\n```<｜tool▁call▁end｜>"
        ),
    ),
    "deepseek_v31": replace(
        _DEEPSEEK,
        separator="",
        call=NamedCall("<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"),
    ),
    "kimi_k2": CallFormat(
        ("<|tool_calls_section_begin|>",),
        separator="",
        closer="<|tool_calls_section_end|>",
        call=NamedCall(
            "<|tool_call_begin|>functions.",
            "<|tool_call_argument_begin|>",
            "<|tool_call_end|>",
            is_numbered=True,
        ),
        past_id="functions.{name}:{index}",
        control_tokens=r"<\|.+\|>",
    ),
}
