"""Turns a Messages request's system prompt and messages into a conversation's turns."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from seriatim.cluster.api.inputs.conversation import past_call
from seriatim.cluster.api.messages.protocol import Block, CountTokensRequest, Source, nested
from seriatim.cluster.api.messages.signature import thinking_in
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.text.messages import Picture, Turn, joined

# Claude Code opens its system prompt with this line. It varies, so no two prompts would share a prefix.
_BILLING_LINE = "x-anthropic-billing-header:"
_NEEDS = {
    "text": ("text",),
    "image": ("source",),
    "document": ("source",),
    "tool_use": ("id", "name"),
    "tool_result": ("tool_use_id",),
    "tool_reference": ("tool_name",),
    "tool_addition": ("tool",),
    "tool_removal": ("tool",),
}


class _Placed(NamedTuple):
    role: str
    path: str
    block: Block


def turns_of(request: CountTokensRequest, keeps_later_system: bool) -> list[Turn]:
    """Messages of one role that follow each other are one turn.

    Without `keeps_later_system`, a system message that follows any other kind becomes the user's.
    """
    for path, block in (*nested(request.system, "system"), *request.blocks()):
        for field in _NEEDS.get(block.type, ()):
            if getattr(block, field) is None:
                raise bad_field(f"{path}.{field}", f"is required in a block of type {block.type}")
    turns: list[Turn] = []
    names: dict[str | None, str] = {}  # Of the tools, by the ids of the calls so far.
    for role, run in groupby(_placed(request, keeps_later_system), attrgetter("role")):
        if role == "assistant":
            turns.append(_reply(list(run)))
            names.update((call.id, call.name) for call in turns[-1].calls)
        else:
            turns += _input(role, list(run), names)
    if not turns:
        raise bad_field("messages", "have no content")
    return turns


def _placed(request: CountTokensRequest, keeps_later_system: bool) -> Iterator[_Placed]:
    yield from _instructions("system", request.system, "system")
    roles = [message.role for message in request.messages]
    last_user = max((index for index, role in enumerate(roles) if role == "user"), default=0)
    is_later = False
    for index, message in enumerate(request.messages):
        path = f"messages[{index}].content"
        if message.role != "system":
            is_later = True
            if "content" not in message.model_fields_set:
                raise bad_field(path, "is required", "missing_required_parameter")
            for place, block in enumerate(message.content or [Block(text="")]):
                yield _Placed(message.role, f"{path}[{place}]", block)
        elif message.clear_at == "never" or index > last_user:
            role = "user" if is_later and not keeps_later_system else "system"
            yield from _instructions(role, message.content, path)


def _instructions(role: str, blocks: Sequence[Block], path: str) -> Iterator[_Placed]:
    for index, block in enumerate(blocks):
        if block.type not in ("text", "tool_addition", "tool_removal"):
            raise bad_field(f"{path}[{index}].type", f"cannot be {block.type} in a system prompt")
        if block.text and block.text.startswith(_BILLING_LINE):
            block = Block(text=block.text.partition("\n")[2])
        if block.text:
            yield _Placed(role, f"{path}[{index}]", block)


def _reply(run: Sequence[_Placed]) -> Turn:
    texts = []
    thoughts = []
    calls = []
    for _, path, block in run:
        if block.type == "text":
            texts.append(block.text or "")
        elif block.type == "thinking":
            thoughts.append(block.thinking or thinking_in(block.signature))
        elif block.type == "tool_use":
            calls.append(past_call(block.id, str(block.name), block.input))
        elif block.type != "redacted_thinking":
            raise bad_field(f"{path}.type", f"cannot be {block.type} in the assistant's message")
    return Turn("assistant", "".join(texts), reasoning="".join(thoughts), calls=calls)


def _input(role: str, run: Sequence[_Placed], names: dict[str | None, str]) -> Iterator[Turn]:
    """Tools' results come first, since a template expects them straight after their calls."""
    pieces: list[str | Picture] = []
    for _, path, block in run:
        if block.type != "tool_result":
            pieces += _pieces(block, path)
            continue
        if block.tool_use_id not in names:
            raise bad_field(f"{path}.tool_use_id", "is not the id of an earlier tool_use block")
        content, images = joined(list(_all_pieces(block.content, f"{path}.content")))
        content = f"Error: {content}" if block.is_error else content
        yield Turn("tool", content, names[block.tool_use_id], call_id=block.tool_use_id, images=images)
    if pieces:
        content, images = joined(pieces)
        yield Turn(role, content, images=images)


def _all_pieces(blocks: Sequence[Block], path: str) -> Iterator[str | Picture]:
    for index, block in enumerate(blocks):
        yield from _pieces(block, f"{path}[{index}]")


def _pieces(block: Block, path: str) -> Iterator[str | Picture]:
    source = block.source
    if block.type == "text":
        yield block.text or ""
    elif block.type == "tool_reference":
        yield f"The tool {block.tool_name} can now be called."
    elif block.type == "image":
        if not isinstance(source, Source) or source.type not in ("base64", "url"):
            raise bad_field(f"{path}.source", "must be an object of type base64 or url")
        yield Picture(source.link.url, f"{path}.source")
    elif block.type == "document":
        if not isinstance(source, Source) or source.type not in ("text", "content"):
            problem = "must be of type text or content; send a PDF as its text, or as images of its pages"
            raise bad_field(f"{path}.source", problem, "unsupported_parameter")
        yield from filter(None, (block.title, block.context, source.data))
        yield from _all_pieces(source.content, f"{path}.source.content")
    elif block.type == "search_result":
        yield from filter(None, (block.title, source if isinstance(source, str) else None))
        yield from _all_pieces(block.content, f"{path}.content")
    else:
        raise bad_field(f"{path}.type", f"cannot be {block.type} here")
