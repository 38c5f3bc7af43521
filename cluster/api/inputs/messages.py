"""The fields of a conversation in chat's spelling: messages, their parts, and the template's options."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag, model_validator

from seriatim.cluster.api.inputs.fields import (
    Fields,
    ImageLink,
    Items,
    ModelRequest,
    text_or_image,
)
from seriatim.cluster.api.inputs.history import plain_call, plain_message, plain_part
from seriatim.cluster.api.inputs.tools import ChatTools
from seriatim.cluster.config.setting_types import Date

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
UNSUPPORTED_IN_PROMPTS: dict[str, tuple[Any, ...]] = {
    "functions": ([],),
    "documents": ([],),
    "chat_template": (),
    "media_io_kwargs": ({},),
}


def _known_part(given: Any) -> Any:
    part = plain_part(given)
    if isinstance(part, dict) and part.get("type") == "input_image":
        return part | {"type": "image_url"}
    if isinstance(part, dict) and part.get("type") not in (None, "text", "reasoning", "image_url"):
        raise ValueError(f"content of type {part['type']!r} is not supported, only text and image_url")
    return part


class TextPart(Fields):
    """A piece of text in a message."""

    bookkeeping = frozenset({"cache_control", "annotations", "logprobs", "citations", "id", "index"})

    type: Literal["text", "reasoning"] = "text"
    text: str


class ImagePart(Fields):
    """An image in a message."""

    bookkeeping = frozenset({"cache_control", "uuid", "detail"})  # An image is known by its content alone.

    type: Literal["image_url"] = "image_url"
    image_url: Annotated[ImageLink, BeforeValidator(lambda v: {"url": v} if isinstance(v, str) else v)]


Part = Annotated[
    Annotated[TextPart, Tag("<text>")] | Annotated[ImagePart, Tag("<image>")],
    text_or_image("image_url"),
    BeforeValidator(_known_part),
]


class CalledFunction(Fields):
    """The name and arguments of an earlier call."""

    bookkeeping = frozenset({"parsed_arguments"})

    name: str
    arguments: str | dict[str, Any] = "{}"


class PastToolCall(Fields):
    """A tool call in an earlier assistant's message."""

    bookkeeping = frozenset({"index", "extra_content", "provider_specific_fields"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Fields):
    """One message of a conversation."""

    unsupported = {"audio": ()}
    misplaced = {"images": "content, as image_url parts"}
    bookkeeping = frozenset({"refusal", "annotations", "parsed", "provider_specific_fields", "cache_control"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Part] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[Annotated[PastToolCall, BeforeValidator(plain_call)]] = []
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return plain_message({key: value for key, value in given.items() if value is not None})


class PromptOptions(Fields):
    """The fields that steer the chat template."""

    add_generation_prompt: bool | None = None  # By default on, unless the final message is continued.
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    mm_processor_kwargs: dict[str, Any] = {}
    template_date: Date | None = None

    @property
    def opens_turn(self) -> bool:
        return not self.continue_final_message and self.add_generation_prompt is not False


class Conversation(ModelRequest, PromptOptions, ChatTools):
    """The fields that decide a chat prompt."""

    messages: Items[Message] = Field(min_length=1)
    reasoning_effort: Effort | None = None

    def image_links(self) -> dict[str, ImageLink]:
        return {
            image_path(index, place): part.image_url
            for index, message in enumerate(self.messages)
            if isinstance(message.content, list)
            for place, part in enumerate(message.content)
            if isinstance(part, ImagePart)
        }


def image_path(message: int, part: int) -> str:
    return f"messages[{message}].content[{part}].image_url.url"
