"""The bodies of /inference/v1/generate. The render routes give its request as their reply."""

from typing import Literal

from pydantic import BaseModel, Field, StrictInt

from seriatim.cluster.api.inputs.fields import (
    BOOKKEEPING,
    UNSUPPORTED,
    DeliveryFields,
    Fields,
    ForTrainers,
    Int,
    Items,
    PromptLogprobs,
    SamplingFields,
    TokenCount,
    TokenId,
    Usage,
)
from seriatim.cluster.api.inputs.tools import ChatTools
from seriatim.cluster.text.parsers.config import Opening


class SamplingParams(SamplingFields):
    """The `sampling_params` of a generate request."""

    is_strict = True
    unsupported = {
        **UNSUPPORTED,
        "extra_args": ({},),
        "watermarking": (False,),
        "prompt_logprob_token_ids": (),
        "prompt_logprob_start": (0,),
        "trace_decode_token_ids": (),
    }
    misplaced = {"guided_decoding": "structured_outputs"}
    # vLLM's fields for how its own results are held and passed.
    bookkeeping = frozenset(
        {"detokenize", "output_kind", "flat_logprobs", "skip_clone", "stream_interval"}
        | {"spaces_between_special_tokens", "skip_reading_prefix_cache", "output_text_buffer_length"}
    )

    max_tokens: TokenCount | None = Field(None, ge=0)
    logprobs: Int | None = Field(None, ge=-1)
    include_stop_str_in_output: bool = True  # A trainer wants every token that was sampled.


class Placeholder(Fields):
    """Where an image's tokens are in the prompt."""

    offset: StrictInt = Field(ge=0)
    length: StrictInt = Field(ge=1)


class Features(Fields):
    """A prompt's images. Each field has a list for each modality, and the only one is `image`."""

    mm_hashes: dict[str, Items[str]] = {}
    mm_placeholders: dict[str, Items[Placeholder]] = {}
    kwargs_data: dict[str, Items[str | None]] = {}


class ReplyFormat(ChatTools):
    """What a chat request said of its reply, beyond the prompt: where reasoning stands, and its tools."""

    opening: Opening = "answer"


class GenerateRequest(DeliveryFields):
    """The body of a generate request."""

    unsupported = {
        **UNSUPPORTED,
        "content_parts": ([],),
        "ec_transfer_params": ({},),
        "output_mode": ("tokens",),
        "reasoning_ended": (True,),
    }
    misplaced = dict.fromkeys(SamplingParams.model_fields, "sampling_params")
    bookkeeping = BOOKKEEPING | {"token_offsets"}

    request_id: str | None = Field(None, max_length=1024)
    token_ids: Items[TokenId]
    sampling_params: SamplingParams = Field(default_factory=lambda: SamplingParams.model_validate({}))
    features: Features | None = None
    reply_format: ReplyFormat | None = None


class RankedLogprob(BaseModel):
    """A token's logprob and its rank."""

    token_id: int
    logprob: float
    rank: int


class SampledLogprob(RankedLogprob):
    """A sampled token, with the likeliest ones at its position."""

    top_logprobs: list[RankedLogprob]


class GenerateLogprobs(BaseModel):
    """A choice's logprobs, one entry a token."""

    content: list[SampledLogprob]


class GenerateChoice(ForTrainers):
    """One choice of a reply or a chunk."""

    index: int
    token_ids: list[int]
    logprobs: GenerateLogprobs | None = None
    finish_reason: Literal["stop", "length", "abort"] | None = None
    stop_reason: str | int | None = None


class GenerateResponse(BaseModel):
    """A whole reply, or one chunk of a stream."""

    request_id: str
    created: int
    model: str
    system_fingerprint: str
    seed: int
    choices: list[GenerateChoice]
    usage: Usage | None = None
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: PromptLogprobs | None = None
