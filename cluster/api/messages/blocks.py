"""A reply's content blocks: the events that make them, and what a client makes of those events."""

import json
from collections.abc import Container, Iterator
from contextlib import suppress

from pydantic_core import from_json

from seriatim.cluster.api.messages.signature import signature_of
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.text.parsers.parser import Part, Section

# For each kind of part: the type of its deltas, and the field that holds their text.
_DELTAS = {
    "content": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}
_HELD_PARTS_PER_EVENT = 16  # An empty delta tells a client that counts only events that the model is at work.


class BlockWriter:
    """Makes the events of content blocks from a choice's parts. One block is open at a time.

    Anthropic's clients fail on input that is not JSON, so a call's is held until it is whole, unless its tool
    is one of `eager_tools`.
    """

    def __init__(self, shows_thinking: bool, eager_tools: Container[str | None]) -> None:
        self.kind: Section | None = None  # Of the latest block.
        self._shows_thinking = shows_thinking
        self._eager_tools = eager_tools
        self._index = -1
        self._is_held = False
        self._texts: list[str] = []

    def add(self, part: Part, call_id: str = "") -> Iterator[Json]:
        if part.kind != self.kind or part.name is not None:
            yield from self.close()
            self.kind = part.kind
            self._index += 1
            self._texts = []
            is_shown = {"reasoning": self._shows_thinking, "call": part.name in self._eager_tools}
            self._is_held = not is_shown.get(part.kind, True)
            block = _empty(part, call_id)
            yield {"type": "content_block_start", "index": self._index, "content_block": block}
        if not part.text:
            return
        if part.kind != "content":
            self._texts.append(part.text)
        if not self._is_held:
            yield self._delta(*_DELTAS[part.kind], part.text)
        elif len(self._texts) % _HELD_PARTS_PER_EVENT == 0:
            yield self._delta(*_DELTAS[part.kind], "")

    def close(self) -> Iterator[Json]:
        text = "".join(self._texts)
        if self.kind == "reasoning":
            yield self._delta("signature_delta", "signature", signature_of(text, self._shows_thinking))
        elif self.kind == "call" and self._is_held:
            yield self._delta(*_DELTAS["call"], _as_object(text))
        if self.kind is not None:
            yield {"type": "content_block_stop", "index": self._index}

    def _delta(self, kind: str, field: str, text: str) -> Json:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, field: text}}


def _empty(part: Part, call_id: str) -> Json:
    if part.kind == "call":
        return {"type": "tool_use", "id": call_id, "name": part.name, "input": {}}
    if part.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "text", "text": ""}


class MessageCollector:
    """Joins a stream's events into the whole reply."""

    def __init__(self) -> None:
        self.message: Json = {}
        self._texts: dict[str, list[str]] = {}  # Of the open block, by their fields.

    def add(self, event: Json) -> None:
        match event["type"]:
            case "message_start":
                self.message = event["message"]
            case "content_block_start":
                self.message["content"].append(event["content_block"])
            case "content_block_delta":
                _, (field, text) = event["delta"].items()
                self._texts.setdefault(field, []).append(text)
            case "content_block_stop":
                fields: Json = {field: "".join(texts) for field, texts in self._texts.items()}
                if "partial_json" in fields:  # As text, since it may hold integers that orjson cannot write.
                    fields = {"input": _as_object(fields["partial_json"]).encode()}
                self.message["content"][-1] |= fields
                self._texts.clear()
            case "message_delta":
                self.message |= {**event["delta"], "usage": event["usage"]}


def _as_object(arguments: str) -> str:
    """A call's input as a JSON object. Text that is none, or was cut short, is wrapped in one."""
    with suppress(ValueError):
        if isinstance(parsed := from_json(arguments or "{}"), dict):
            return json.dumps(parsed, ensure_ascii=False, allow_nan=False)
    return json.dumps({"INVALID_JSON": arguments}, ensure_ascii=False)
