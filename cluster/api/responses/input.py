"""Turns a Responses request's input items into a conversation's turns."""

from collections.abc import Sequence
from typing import Any

from seriatim.cluster.api.inputs.conversation import past_call
from seriatim.cluster.api.responses.protocol import CALLS, OUTPUTS, ContentPart, InputImage, InputItem, Part
from seriatim.cluster.api.responses.tools import described, full_name
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.text.messages import INPUT_KEY, PastCall, Picture, Turn, joined

_NEEDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "custom_tool_call": ("call_id", "name", "input"),
    "custom_tool_call_output": ("call_id", "output"),
}


def _text(content: str | Sequence[Part] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text for part in content or () if isinstance(part, ContentPart))


def _said(item: InputItem, index: int) -> tuple[str, list[Picture]]:
    """A negative index is that of an earlier response's item."""

    def piece(path: str, part: str | Part) -> str | Picture:
        if isinstance(part, InputImage):
            return Picture(part.url, path if index >= 0 else "previous_response_id")
        return part if isinstance(part, str) else part.text

    return joined([piece(path, part) for path, part in item.parts(index).items()])


def kept(item: InputItem) -> dict[str, Any]:
    """All that a later turn needs of an item."""
    fields = item.model_dump(exclude_defaults=True, include=InputItem.model_fields.keys() - {"tools"})
    tools = {"tools": list(map(described, item.tools))} if item.tools else {}
    return tools | {
        name: [{key: part[key] for key in ("type", "text", "image_url") if key in part} for part in value]
        if isinstance(value, list)
        else value
        for name, value in fields.items()
    }


def turns_of(earlier: Sequence[InputItem], given: Sequence[InputItem]) -> list[Turn]:
    """The items that one reply gave, its reasoning, text and calls, become one turn again."""
    turns: list[Turn | _Reply] = []
    names: dict[str | None, str] = {}
    for index, item in enumerate([*earlier, *given], -len(earlier)):
        for field in _NEEDS.get(item.type, ()):
            if getattr(item, field) is None:
                raise bad_field(f"input[{index}].{field}", f"is required in an item of type {item.type}")
        if item.type == "additional_tools":
            continue
        content, images = _said(item, index)
        if item.type in OUTPUTS:
            if item.call_id not in names:
                raise bad_field(
                    f"input[{index}].call_id",
                    f"is not the id of an earlier {item.type.removesuffix('_output')}",
                )
            turns.append(Turn("tool", content, names[item.call_id], call_id=item.call_id, images=images))
        elif item.type == "message" and item.role != "assistant":
            turns.append(Turn(str(item.role), content, images=images))
        elif images:
            raise bad_field(images[0].param, "is an image, which the assistant's own items cannot hold")
        else:
            if not (turns and isinstance(reply := turns[-1], _Reply) and reply.goes_on_with(item)):
                turns.append(reply := _Reply())
            reply.add(item)
            names.update((call.id, call.name) for call in reply.calls[-1:])
    return [turn.joined() if isinstance(turn, _Reply) else turn for turn in turns]


class _Reply:
    def __init__(self) -> None:
        self._texts = list[str]()
        self._thoughts = list[str]()
        self.calls = list[PastCall]()

    def goes_on_with(self, item: InputItem) -> bool:
        """An answer ends a turn, unless calls follow it."""
        return item.type in CALLS or bool(self.calls) or not self._texts

    def add(self, item: InputItem) -> None:
        if item.type in CALLS:
            arguments = item.arguments if item.type == "function_call" else {INPUT_KEY: item.input}
            self.calls.append(past_call(item.call_id, full_name(item.namespace, str(item.name)), arguments))
        elif item.type == "reasoning":
            self._thoughts.append(_text(item.content or item.summary))
        elif isinstance(item.content, list):
            self._thoughts += (_text([part]) for part in item.content if part.type == "reasoning")
            self._add_text(_text([part for part in item.content if part.type != "reasoning"]))
        else:
            self._add_text(item.content or "")

    def _add_text(self, text: str) -> None:
        if text:
            self._texts.append(text)

    def joined(self) -> Turn:
        return Turn("assistant", "".join(self._texts), reasoning="".join(self._thoughts), calls=self.calls)
