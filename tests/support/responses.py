"""Reading a Responses stream, and holding it to the protocol and to the openai package's own types."""

import re

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.comments import without_comments
from tests.support.strict_json import strict_json

RESPONSES = "/v1/responses"
_EVENT = TypeAdapter(ResponseStreamEvent)
_ITEM = (
    r"output_item.added "
    r"(content_part.added (output_text.delta )*output_text.done content_part.done "
    r"|content_part.added (reasoning_text.delta )*reasoning_text.done content_part.done "
    r"|(custom_tool_call_input.delta )*custom_tool_call_input.done "
    r"|(function_call_arguments.delta )*function_call_arguments.done )"
    r"output_item.done "
)
_ORDER = re.compile(rf"created (queued )?in_progress ({_ITEM})+(completed|incomplete) ")


def events_in(response):
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, rest = without_comments(response.text).split("\n\n")
    assert rest == ""
    return [event_of(*block.split("\n")) for block in blocks]


def event_of(name, *lines):
    data = lines[-1]
    event = strict_json(data.removeprefix("data: "))
    assert name == f"event: {event['type']}"
    assert _EVENT.validate_python(event).type == event["type"]
    return event


def final_of(events):
    """The response that a whole stream ends with, having checked that the stream adds up to it."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert _ORDER.fullmatch("".join(event["type"].removeprefix("response.") + " " for event in events))
    final = events[-1]["response"]
    assert events[-1]["type"] == f"response.{final['status']}"
    assert {event["response"]["id"] for event in events if "response" in event} == {final["id"]}
    assert [event["item"] for event in events if event["type"].endswith("item.done")] == final["output"]
    for index, item in enumerate(final["output"]):
        own = [event for event in events if event.get("output_index") == index]
        assert {event.get("item_id") or event["item"]["id"] for event in own} == {item["id"]}
        assert "".join(event.get("delta", "") for event in own) == text_in(item)
        wholes = [event[key] for event in own for key in ("text", "arguments", "input") if key in event]
        assert wholes == [text_in(item)]
    return final


def text_in(item):
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def said_in_response(response):
    """As `dialects.said_in` gives for chat."""
    Response.model_validate(response)
    texts = {
        kind: "".join(text_in(item) for item in response["output"] if item["type"] == kind)
        for kind in ("message", "reasoning")
    }
    calls = [(item["name"], text_in(item)) for item in response["output"] if "call_id" in item]
    finish = "length" if response["status"] == "incomplete" else "tool_calls" if calls else "stop"
    return texts["message"], texts["reasoning"], calls, finish


def essence_of(response):
    """All but its ids, times and cache count."""
    kept = {key: value for key, value in response.items() if key not in ("id", "created_at", "completed_at")}
    output = [{**item, "id": None} for item in response["output"]]
    return {**kept, "output": output, "usage": {**response["usage"], "input_tokens_details": None}}


def respond(client, body, stream=False):
    response = client.post({**body, "stream": stream}, RESPONSES)
    assert response.status_code == 200, response.text
    return final_of(events_in(response)) if stream else strict_json(response.text)
