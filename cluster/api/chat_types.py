"""The bodies of /v1/chat/completions."""

import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from seriatim.cluster.api.fields import (
    BOOKKEEPING,
    UNSUPPORTED,
    Fields,
    GenerationRequest,
    Int,
    Items,
    PromptLogprobs,
    ReplyChoice,
    ReplyEnvelope,
    TokenCount,
)

UNSUPPORTED_IN_PROMPTS: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "functions": ([],),
    "documents": ([],),
    "chat_template": (),
    "mm_processor_kwargs": ({},),
    "media_io_kwargs": ({},),
}


def _text_part(part: Any) -> Any:
    if isinstance(part, dict) and part.get("type", "text") != "text":
        raise ValueError(f"content of type {part['type']!r} is not supported, only text")
    return {"text": part} if isinstance(part, str) else part


def _switch(value: Any) -> Any:
    if isinstance(value, int) and value > 1:
        raise ValueError("is true or false in chat; top_logprobs is the number of alternatives")
    return value


def _iso_date(value: Any) -> Any:
    if not isinstance(value, str | datetime.date):
        raise ValueError("must be a date such as 2026-01-31")
    return datetime.date.fromisoformat(value) if isinstance(value, str) else value


class TextPart(Fields):
    bookkeeping = frozenset({"cache_control"})

    type: Literal["text"] = "text"
    text: str


class Message(Fields):
    unsupported = {"audio": (), "function_call": ()}
    bookkeeping = frozenset({"refusal", "annotations"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Annotated[TextPart, BeforeValidator(_text_part)]] | None = None
    name: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[dict[str, Any]] = []
    tool_call_id: str | None = None


class Conversation(Fields):
    """The fields that decide a chat prompt."""

    messages: Items[Message] = Field(min_length=1)
    add_generation_prompt: bool | None = None  # By default on, unless the final message is continued.
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    template_date: Annotated[datetime.date, BeforeValidator(_iso_date)] | None = None


class ChatRequest(GenerationRequest, Conversation):
    unsupported = {
        **UNSUPPORTED,
        **UNSUPPORTED_IN_PROMPTS,
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "reasoning_effort": (),
        "include_reasoning": (True,),
        "verbosity": (),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "echo": (False,),
    }
    bookkeeping = BOOKKEEPING | {"parallel_tool_calls"}

    max_tokens: TokenCount | None = Field(None, ge=1)
    logprobs: Annotated[bool, BeforeValidator(_switch)] = False
    top_logprobs: Int = Field(0, ge=0)


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[TokenLogprob]


class ReplyMessage(BaseModel):
    role: Literal["assistant"] | None = None
    content: str


class ChatChoice(ReplyChoice):
    message: ReplyMessage
    logprobs: ChatLogprobs | None = None


class ChatChunkChoice(ReplyChoice):
    delta: ReplyMessage
    logprobs: ChatLogprobs | None = None


class ChatEnvelope(ReplyEnvelope):
    template_date: str
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class ChatCompletion(ChatEnvelope):
    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatCompletionChunk(ChatEnvelope):
    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
