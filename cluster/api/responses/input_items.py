"""A stored response's input, as /v1/responses/ID/input_items lists it."""

from collections.abc import Sequence

from seriatim.cluster.api.responses.log import ITEM_PREFIXES
from seriatim.cluster.api.responses.protocol import InputImage, InputItem, Part
from seriatim.cluster.api.responses.tools import described
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.protocol.json_text import Json

_PLAIN_FIELDS = {"type", "role", "call_id", "name", "namespace", "arguments", "input"}


def page_of(response_id: str, history: Sequence[Json], after: str | None, limit: int, order: str) -> Json:
    """An item keeps the id that it came with, unless an earlier one has that too."""
    by_id: dict[str, Json] = {}
    for index, item in enumerate(history):
        prefix = ITEM_PREFIXES.get(item.get("type", "message"), "item")
        is_usable = item.get("id") and item["id"] not in by_id
        by_id[item["id"] if is_usable else f"{prefix}_{response_id.removeprefix('resp_')}_in{index}"] = item
    ids = list(by_id if order == "asc" else reversed(by_id))
    if after is not None:
        if after not in by_id:
            raise bad_field("after", "is not the id of one of this response's input items")
        ids = ids[ids.index(after) + 1 :]
    data = [{"id": each, **_listed(InputItem.model_validate(by_id[each]))} for each in ids[:limit]]
    return {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(ids) > limit,
    }


def _listed(item: InputItem) -> Json:
    fields = item.model_dump(include=_PLAIN_FIELDS, exclude_none=True)
    if item.type == "additional_tools":
        return fields | {"tools": list(map(described, item.tools))}
    if item.type == "message":
        fields["content"] = _parts(item.content, "output_text" if item.role == "assistant" else "input_text")
    elif item.type == "reasoning":
        fields["content"] = _parts(item.content, "reasoning_text")
        fields["summary"] = _parts(item.summary, "summary_text")
    elif item.output is not None:
        fields["output"] = item.output if isinstance(item.output, str) else _parts(item.output, "input_text")
    return fields | {"status": "completed"}


def _parts(content: str | Sequence[Part] | None, kind: str) -> list[Json]:
    extras: Json = {"annotations": [], "logprobs": []} if kind == "output_text" else {}
    return [
        {"type": "input_image", "image_url": part.url, "detail": "auto"}
        if isinstance(part, InputImage)
        else {"type": kind, "text": part if isinstance(part, str) else part.text, **extras}
        for part in ([content] if isinstance(content, str) else content or ())
    ]
