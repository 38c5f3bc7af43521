"""The bodies of /v1/completions."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from seriatim.cluster.api.inputs.fields import (
    UNSUPPORTED,
    GenerationRequest,
    Items,
    PromptLogprobs,
    ReplyChoice,
    ReplyEnvelope,
    TokenCount,
    TokenId,
)


def _count_or_switch(value: Any) -> Any:
    """Some clients send chat's true or false here."""
    return (0 if value else None) if isinstance(value, bool) else value


def _not_here(value: Any) -> None:
    if value:
        raise ValueError("belongs to chat; here, logprobs is the number of alternatives")


class CompletionRequest(GenerationRequest):
    """The body of a completion request."""

    unsupported = {**UNSUPPORTED, "suffix": ("",)}
    misplaced = {"features": "a request to /inference/v1/generate"}
    keeps_null = frozenset({"max_tokens"})  # As in vLLM, a null lifts the default of 16.

    prompt: str | Items[str] | Items[TokenId] | Items[Items[TokenId]]
    max_tokens: TokenCount | None = Field(16, ge=0)
    logprobs: Annotated[Annotated[int, Field(ge=-1)] | None, BeforeValidator(_count_or_switch)] = None
    top_logprobs: Annotated[None, BeforeValidator(_not_here)] = None
    echo: bool = False
    add_special_tokens: bool = True


class CompletionLogprobs(BaseModel):
    """A choice's logprobs, as parallel lists."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class CompletionChoice(ReplyChoice):
    """One choice of a reply or a chunk."""

    seed: int
    text: str
    logprobs: CompletionLogprobs | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None


class Completion(ReplyEnvelope):
    """A whole reply, or one chunk of a stream."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
