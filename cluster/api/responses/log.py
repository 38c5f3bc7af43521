"""A response and its numbered events. Only `apply` changes the response, so the two cannot disagree."""

import re
import time
from typing import Any, Literal

from seriatim.cluster.protocol.json_text import JsonArray

Json = dict[str, Any]
ItemType = Literal["message", "reasoning", "function_call", "custom_tool_call"]
ITEM_PREFIXES = {"message": "msg", "reasoning": "rs", "function_call": "fc", "custom_tool_call": "ctc"}
_CALL_TEXTS = {"function_call": "arguments", "custom_tool_call": "input"}
# What an item's deltas are called.
_STREAMS = {
    "message": "output_text",
    "reasoning": "reasoning_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
_ITEM_ID = re.compile(r"(?:msg|rs|fc|ctc)_([0-9a-f]{48})_(\d{1,9})")
CUT_SHORT = ("length", "abort")
ENDED = ("completed", "incomplete", "failed", "cancelled")


def home_of(item_id: str) -> tuple[str, int] | None:
    """The response that an output item is of, and its place there."""
    return (f"resp_{found[1]}", int(found[2])) if (found := _ITEM_ID.fullmatch(item_id)) else None


class ResponseLog:
    """Builds a response, and numbers the events that do so.

    An event shares no object that is changed later, so it can be written out at any time.
    """

    def __init__(self, settings: Json) -> None:
        blanks = dict.fromkeys(("error", "incomplete_details", "usage", "completed_at", "system_fingerprint"))
        self._response = {**settings, **blanks, "object": "response", "status": "queued", "output": []}
        self._open: Json | None = None  # The last item, as it was added.
        self._texts: list[str] = []
        self._logprobs = JsonArray()
        self.id: str = settings["id"]
        self.num_events = 0

    @property
    def is_running(self) -> bool:
        return bool(self._response["status"] == "in_progress")

    @property
    def has_ended(self) -> bool:
        return self._response["status"] in ENDED

    def snapshot(self, open_status: str = "in_progress") -> Json:
        items = [self._filled(self._open, open_status)] if self._open else []
        return {**self._response, "output": [*self._response["output"], *items]}

    def apply(self, event: Json) -> None:
        if event["sequence_number"] != self.num_events or self.has_ended:
            raise RuntimeError(
                f"{self.id} got event {event['sequence_number']} when {self.num_events} was due"
            )
        self.num_events += 1
        if "response" in event:
            self._response = event["response"]
            self._open = None
        elif event["type"] == "response.output_item.added":
            self._open = event["item"]
            self._texts = []
            self._logprobs = JsonArray()
        elif event["type"] == "response.output_item.done":
            self._response = {**self._response, "output": [*self._response["output"], event["item"]]}
            self._open = None
        elif "delta" in event:
            self._texts.append(event["delta"])
            self._logprobs.extend(event.get("logprobs") or JsonArray())

    def _event(self, kind: str, **fields: Any) -> Json:
        self.apply(event := {"type": f"response.{kind}", "sequence_number": self.num_events, **fields})
        return event

    def _change(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, response=self.snapshot("incomplete") | fields)

    def queue(self) -> list[Json]:
        return [self._change("created"), self._change("queued")]

    def begin(self, fingerprint: str) -> list[Json]:
        kinds = ["in_progress"] if self.num_events else ["created", "in_progress"]
        return [self._change(kind, status="in_progress", system_fingerprint=fingerprint) for kind in kinds]

    def finish(self, finish_reason: str, fields: Json) -> Json:
        """OpenAI has no reason for a choice that the server ended, and its clients take no other."""
        if finish_reason not in CUT_SHORT:
            return self._change("completed", status="completed", completed_at=int(time.time()), **fields)
        details = {"reason": "max_output_tokens" if finish_reason == "length" else None}
        return self._change("incomplete", status="incomplete", incomplete_details=details, **fields)

    def fail(self, message: str, status: int = 500) -> Json:
        code = "invalid_prompt" if status < 500 else "server_error"
        error = {"code": "rate_limit_exceeded" if status == 429 else code, "message": message}
        return self._change("failed", status="failed", error=error)

    def cancel(self) -> Json:
        """OpenAI has no event of its own for this."""
        return self._change("incomplete", status="cancelled")

    def open_item(self, kind: ItemType, **fields: str) -> list[Json]:
        index = len(self._response["output"])
        item: Json = {"type": kind, "id": f"{ITEM_PREFIXES[kind]}_{self.id.removeprefix('resp_')}_{index}"}
        blanks: Json = {_CALL_TEXTS[kind]: ""} if kind in _CALL_TEXTS else {"content": []}
        extras: dict[str, Json] = {"message": {"role": "assistant"}, "reasoning": {"summary": []}}
        item |= {"status": "in_progress", **blanks, **extras.get(kind, {}), **fields}
        events = [self._event("output_item.added", output_index=index, item=item)]
        if kind not in _CALL_TEXTS:
            events.append(self._event("content_part.added", **self._place(item), part=self._part(item)))
        return events

    def add_text(self, text: str, logprobs: JsonArray) -> Json:
        if (item := self._open) is None:
            raise RuntimeError(f"{self.id} got text with no item open")
        listed = {"logprobs": logprobs} if item["type"] == "message" else {}
        return self._event(f"{_STREAMS[item['type']]}.delta", **self._place(item), delta=text, **listed)

    def close_item(self, status: str) -> list[Json]:
        if (item := self._open) is None:
            return []
        place = self._place(item)
        whole = self._filled(item, status)
        kind = f"{_STREAMS[item['type']]}.done"
        if item["type"] == "function_call":
            events = [self._event(kind, **place, name=item["name"], arguments=whole["arguments"])]
        elif item["type"] == "custom_tool_call":
            events = [self._event(kind, **place, input=whole["input"])]
        else:
            (part,) = whole["content"]
            said = {key: part[key] for key in ("text", "logprobs") if key in part}
            events = [
                self._event(kind, **place, **said),
                self._event("content_part.done", **place, part=part),
            ]
        return [*events, self._event("output_item.done", output_index=place["output_index"], item=whole)]

    def _place(self, item: Json) -> Json:
        place = {"item_id": item["id"], "output_index": len(self._response["output"])}
        return place if item["type"] in _CALL_TEXTS else place | {"content_index": 0}

    def _part(self, item: Json) -> Json:
        part = {"type": _STREAMS[item["type"]], "text": "".join(self._texts)}
        return (
            part | {"annotations": [], "logprobs": JsonArray().extend(self._logprobs)}
            if item["type"] == "message"
            else part
        )

    def _filled(self, item: Json, status: str) -> Json:
        field = _CALL_TEXTS.get(item["type"])
        return (
            item
            | {"status": status}
            | ({field: "".join(self._texts)} if field else {"content": [self._part(item)]})
        )
