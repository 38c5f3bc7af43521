"""A conversation as a chat template expects it. What it would leave out is written into the text."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from seriatim.cluster.text.messages import IMAGE_PLACE, Function, Turn
from seriatim.cluster.text.parsers.config import ParserConfig
from seriatim.cluster.text.template import ChatTemplate


def template_messages(
    turns: Sequence[Turn], tools: Sequence[Function], template: ChatTemplate, parsers: ParserConfig
) -> list[dict[str, Any]]:
    if tools and not template.knows_tools:
        turns = _with_tools_described(turns, tools, parsers)
    return [_message(each, template) for turn in turns for each in _adapted(turn, template, parsers)]


def _with_tools_described(
    turns: Sequence[Turn], tools: Sequence[Function], parsers: ParserConfig
) -> list[Turn]:
    listing = "\n".join(json.dumps(tool.described()["function"], ensure_ascii=False) for tool in tools)
    example = parsers.calls.write([("NAME", {"PARAMETER": "VALUE"})])
    text = f"You can call these functions:\n{listing}\n\nTo call one, write:\n{example}"
    if turns[0].role in ("system", "developer"):
        return [replace(turns[0], content=f"{turns[0].content}\n\n{text}"), *turns[1:]]
    return [Turn("system", text), *turns]


def _adapted(turn: Turn, template: ChatTemplate, parsers: ParserConfig) -> Iterator[Turn]:
    if turn.calls and not template.knows_tool_calls:
        written = parsers.calls.write([(call.name, call.parsed) for call in turn.calls])
        yield replace(turn, content="\n".join(filter(None, (turn.content, written))), calls=())
    elif turn.calls and parsers.tools == "llama3_json":  # Its template takes one call, and no text beside it.
        if turn.content:
            yield replace(turn, calls=())
        yield from (replace(turn, content="", calls=[call]) for call in turn.calls)
    elif turn.role == "tool" and not (template.knows_tools or template.knows_tool_calls):
        yield Turn("user", f"<tool_response>\n{turn.content}\n</tool_response>")
    else:
        yield (
            replace(turn, role="system")
            if turn.role == "developer" and not template.knows_developer_role
            else turn
        )


def _message(turn: Turn, template: ChatTemplate) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.parsed}}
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
