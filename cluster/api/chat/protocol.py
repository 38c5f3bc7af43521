"""The bodies of /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from seriatim.cluster.api.inputs.fields import (
    UNSUPPORTED,
    GenerationRequest,
    Int,
    PromptLogprobs,
    ReplyChoice,
    ReplyEnvelope,
    TokenCount,
)
from seriatim.cluster.api.inputs.messages import UNSUPPORTED_IN_PROMPTS, Conversation


def _switch(value: Any) -> Any:
    if isinstance(value, int) and value > 1:
        raise ValueError("is true or false in chat; top_logprobs is the number of alternatives")
    return value


class ChatRequest(GenerationRequest, Conversation):
    """The body of a chat request."""

    unsupported = {
        **UNSUPPORTED,
        **UNSUPPORTED_IN_PROMPTS,
        "function_call": ("none", "auto"),
        "verbosity": (),
        "modalities": (["text"],),
        "audio": (),
        "web_search_options": (),
        "echo": (False,),
    }

    max_tokens: TokenCount | None = Field(None, ge=1)
    logprobs: Annotated[bool, BeforeValidator(_switch)] = False
    top_logprobs: Int = Field(0, ge=-1)
    include_reasoning: bool = True


class TopLogprob(BaseModel):
    """One likely token at a position."""

    token: str
    logprob: float
    bytes: list[int]


class TokenLogprob(TopLogprob):
    """A sampled token, with the likeliest ones at its position."""

    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    """A choice's logprobs, one entry a token."""

    content: list[TokenLogprob]


class ReplyFunction(BaseModel):
    """The name and arguments of a call, or a chunk's part of them."""

    name: str | None = None  # In a stream, only a call's first chunk has its name and its id.
    arguments: str


class ReplyToolCall(BaseModel):
    """One tool call in a reply."""

    index: int | None = None
    id: str | None = None
    type: Literal["function"] | None = None
    function: ReplyFunction


class ReplyMessage(BaseModel):
    """The assistant's message, or a chunk's part of it."""

    role: Literal["assistant"] | None = None
    content: str | None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ReplyToolCall] | None = None


class ChatChoice(ReplyChoice):
    """One choice of a whole reply."""

    message: ReplyMessage
    logprobs: ChatLogprobs | None = None


class ChatChunkChoice(ReplyChoice):
    """One choice's part of a chunk."""

    delta: ReplyMessage
    logprobs: ChatLogprobs | None = None


class ChatEnvelope(ReplyEnvelope):
    """The fields that a whole chat reply and its chunks share."""

    template_date: str
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class ChatCompletion(ChatEnvelope):
    """A whole chat reply."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]


class ChatCompletionChunk(ChatEnvelope):
    """One chunk of a streamed chat reply."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
