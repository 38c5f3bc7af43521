"""From a Responses request's input items to a conversation's turns."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from seriatim.cluster.api.conversation import past_call
from seriatim.cluster.api.responses_types import ContentPart, InputItem
from seriatim.cluster.errors import bad_field
from seriatim.cluster.text.messages import Turn

_NEEDS = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
}


def _text(content: str | Sequence[ContentPart] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())


def kept(item: InputItem) -> dict[str, Any]:
    """All that a later turn needs of an item."""
    return item.model_dump(exclude_defaults=True, exclude={"id", *(item.model_extra or ())})


def turns_of(earlier: Sequence[InputItem], given: Sequence[InputItem]) -> list[Turn]:
    """The items that one reply gave, its reasoning, text and calls, become one turn again."""
    turns: list[Turn] = []
    names: dict[str | None, str] = {}
    for index, item in enumerate([*earlier, *given], -len(earlier)):
        for field in _NEEDS.get(item.type, ()):
            if getattr(item, field) is None:
                raise bad_field(f"input[{index}].{field}", f"is required in an item of type {item.type}")
        if item.type == "function_call_output":
            if item.call_id not in names:
                raise bad_field(f"input[{index}].call_id", "is not the id of an earlier function_call")
            turns.append(Turn("tool", _text(item.output), names[item.call_id], call_id=item.call_id))
        elif item.type == "message" and item.role != "assistant":
            turns.append(Turn(str(item.role), _text(item.content)))
        else:
            if not (turns and _goes_on(turns[-1], item)):
                turns.append(Turn("assistant"))
            turns[-1] = _with(turns[-1], item)
            names.update((call.id, call.name) for call in turns[-1].calls[-1:])
    return turns


def _goes_on(turn: Turn, item: InputItem) -> bool:
    """An answer ends a turn, unless calls follow it."""
    return turn.role == "assistant" and (item.type == "function_call" or bool(turn.calls) or not turn.content)


def _with(turn: Turn, item: InputItem) -> Turn:
    if item.type == "function_call":
        return replace(turn, calls=[*turn.calls, past_call(item.call_id, str(item.name), item.arguments)])
    if item.type == "reasoning":
        return replace(turn, reasoning=turn.reasoning + _text(item.content or item.summary))
    return replace(turn, content=turn.content + _text(item.content))
