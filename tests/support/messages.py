"""Requests to the Messages API, read by Anthropic's own package."""

import asyncio
import json

import anthropic
import httpx2
from anthropic.types import Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.comments import without_comments
from tests.support.dialects import FUNCTIONS
from tests.support.pictures import data_url
from tests.support.strict_json import strict_json

MESSAGES = "/v1/messages"
_EVENT = TypeAdapter(RawMessageStreamEvent)
_OURS = ("seed", "template_date", "temperature", "top_p", "top_k", "logit_bias", "ignore_eos")


def anthropic_tools(*functions, **extra):
    return [
        {"input_schema" if key == "parameters" else key: value for key, value in function.items()} | extra
        for function in functions or FUNCTIONS
    ]


def image_block(image):
    data = data_url(image).partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def with_sdk(api, use, **options):
    """What `use` makes of an AsyncAnthropic that talks to these routes."""

    async def run():
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(api._app)) as session:
            given = {"api_key": "none", "base_url": api.url, "max_retries": 0, "timeout": 120, **options}
            return await use(anthropic.AsyncAnthropic(http_client=session, **given))

    return asyncio.run(run())


async def create(sdk, body, stream=False):
    """A whole reply, or what the package makes of its stream, as JSON."""
    named = {key: value for key, value in body.items() if key not in _OURS}
    extra = {key: value for key, value in body.items() if key in _OURS}
    arguments = {"model": "tiny", "max_tokens": 400, **named, "extra_body": extra}
    if stream:
        async with sdk.messages.stream(**arguments) as events:
            message = await events.get_final_message()
    else:
        message = await sdk.messages.create(**arguments)
    reply = message.model_dump(exclude_none=True, warnings=False)
    for block in reply["content"]:
        block.pop("parsed_output", None)
    Message.model_validate(reply)
    return reply


def ask(api, body, stream=False):
    return with_sdk(api, lambda sdk: create(sdk, body, stream))


def events_in(response):
    """A stream's events, having checked their framing and their types."""
    assert response.status_code == 200, response.text
    *blocks, rest = without_comments(response.text).split("\n\n")
    assert rest == ""
    events = [strict_json(block.rpartition("\ndata: ")[2]) for block in blocks]
    for block, event in zip(blocks, events, strict=True):
        assert block.startswith(f"event: {event['type']}\n")
        assert event["type"] == "error" or _EVENT.validate_python(event).type == event["type"]
    return events


def said_in_message(reply):
    """Its text, thinking and calls."""
    blocks = reply["content"]
    text, thinking = ("".join(block.get(field, "") for block in blocks) for field in ("text", "thinking"))
    return text, thinking, [(block["name"], block["input"]) for block in blocks if "input" in block]


def essence_of_message(reply):
    """All but its id, and how much of its prompt was cached."""
    usage = dict(reply["usage"])
    usage["input_tokens"] += usage.pop("cache_read_input_tokens")
    return json.dumps({**reply, "id": None, "usage": usage}, sort_keys=True, indent=0)
