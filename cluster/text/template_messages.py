"""A conversation as a chat template expects it. What it would leave out is written into the text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from seriatim.cluster.text.messages import IMAGE_PLACE, Function, Turn
from seriatim.cluster.text.parsers.config import ParserConfig
from seriatim.cluster.text.parsers.notations import as_json
from seriatim.cluster.text.template import ChatTemplate

_INSTRUCTING = ("system", "developer")


def template_messages(
    turns: Sequence[Turn],
    tools: Sequence[Function],
    template: ChatTemplate,
    parsers: ParserConfig,
    is_strict: bool = False,
) -> list[dict[str, Any]]:
    """`is_strict` is for a template that has refused the conversation as it was given."""
    fields = {}
    if tools and not template.knows_tools:
        described = [tool.described()["function"] for tool in tools]
        fields = {template.tools_field: as_json(described)} if template.tools_field else {}
        listing = "the functions that are listed here." if fields else "these functions:"
        listing += "".join(f"\n{as_json(each)}" for each in ([] if fields else described))
        example = parsers.calls.write([("NAME", {"PARAMETER": "VALUE"})])
        turns = with_instruction(turns, f"You can call {listing}\n\nTo call one, write:\n{example}")
    if parsers.calls.past_id:
        turns = list(_with_ids(turns, parsers.calls.past_id))
    adapted = [each for turn in turns for each in _adapted(turn, template, parsers)]
    # Some templates leave out any system message but the first, and raise nothing.
    is_strict |= not template.knows_later_system and any(turn.role == "system" for turn in adapted[1:])
    first, *rest = (_message(turn, template) for turn in (_alternating(adapted) if is_strict else adapted))
    return [first | fields, *rest]


def with_instruction(turns: Sequence[Turn], text: str) -> list[Turn]:
    """At the end of the system message, or as one."""
    if turns[0].role in _INSTRUCTING:
        return [replace(turns[0], content=f"{turns[0].content}\n\n{text}"), *turns[1:]]
    return [Turn("system", text), *turns]


def _with_ids(turns: Sequence[Turn], pattern: str) -> Iterator[Turn]:
    """Calls are numbered through the conversation. A result that names none is that of the next in turn."""
    numbers = count()
    renamed: dict[str | None, str] = {}
    unanswered: list[str] = []
    for turn in turns:
        if turn.calls:
            unanswered = [pattern.format(name=call.name, index=next(numbers)) for call in turn.calls]
            pairs = list(zip(turn.calls, unanswered, strict=True))
            renamed |= {call.id: new for call, new in pairs if call.id}
            yield replace(turn, calls=[replace(call, id=new) for call, new in pairs])
        elif turn.role == "tool":
            own = renamed.get(turn.call_id) or next(iter(unanswered), turn.call_id)
            unanswered = [each for each in unanswered if each != own]
            yield replace(turn, call_id=own)
        else:
            yield turn


def _alternating(turns: Sequence[Turn]) -> list[Turn]:
    """With one system message at most, no two turns running from one side, and objects for arguments."""
    kept: list[Turn] = []
    for turn in turns:
        role = turn.role
        if role in _INSTRUCTING:
            role = "system" if all(each.role == "system" for each in kept) else "user"
        calls = [
            call if isinstance(call.parsed, dict) else replace(call, parsed={"arguments": call.parsed})
            for call in turn.calls
        ]
        if kept and role == kept[-1].role != "tool":
            last = kept[-1]
            content = "\n\n".join(filter(None, (last.content, turn.content)))
            reasoning = "\n\n".join(filter(None, (last.reasoning, turn.reasoning)))
            kept[-1] = replace(last, content=content, reasoning=reasoning, calls=[*last.calls, *calls])
        else:
            kept.append(replace(turn, role=role, calls=calls))
    return kept


def _adapted(turn: Turn, template: ChatTemplate, parsers: ParserConfig) -> Iterator[Turn]:
    if turn.calls and not template.knows_tool_calls:
        written = parsers.calls.write([(call.name, call.parsed) for call in turn.calls])
        yield replace(turn, content="\n".join(filter(None, (turn.content, written))), calls=())
    elif turn.calls and parsers.tools == "llama3_json":  # Its template takes one call, and no text beside it.
        if turn.content:
            yield replace(turn, calls=())
        yield from (replace(turn, content="", calls=[call]) for call in turn.calls)
    elif turn.role == "tool" and not template.knows_tool_role:
        yield Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>")
    else:
        yield (
            replace(turn, role="system")
            if turn.role == "developer" and not template.knows_developer_role
            else turn
        )


def _message(turn: Turn, template: ChatTemplate) -> dict[str, Any]:
    as_text = template.needs_arguments_as_text
    calls = [
        {
            "id": call.id,
            "type": "function",
            "function": {"name": call.name, "arguments": as_json(call.parsed) if as_text else call.parsed},
        }
        for call in turn.calls
    ]
    optional = {
        "name": turn.name,
        "thinking" if template.speaks_harmony else "reasoning_content": turn.reasoning,
        "tool_calls": calls,
        "tool_call_id": turn.call_id,
    }
    content = _content(turn.content, template)
    return {"role": turn.role, "content": content} | {key: each for key, each in optional.items() if each}


def _content(text: str, template: ChatTemplate) -> str | list[dict[str, str]]:
    """A vision model's template may take only parts, or only a text."""
    if not template.knows_image_parts:
        return text.replace(IMAGE_PLACE, template.image_marker)
    if IMAGE_PLACE not in text and template.knows_plain_content:
        return text
    pieces = list(filter(None, re.split(f"({IMAGE_PLACE})", text))) or [""]
    return [{"type": "image"} if each == IMAGE_PLACE else {"type": "text", "text": each} for each in pieces]
