"""Request and reply fields that the endpoints share."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictBool,
    StrictInt,
    model_validator,
)

from seriatim.workers.protocol.sampling_params import MAX_LOGIT_BIASES, MAX_LOGPROB_TOKEN_IDS, MAX_SCALE

MAX_CHOICES = 1024  # n times the number of prompts.


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    return value


def _int64(value: int) -> int:
    if not -(2**63) <= value < 2**63:
        raise ValueError("must be from -2^63 to 2^63 - 1")
    return value


def _given_seed(value: int | None) -> int | None:
    """To vLLM's and llama.cpp's clients, -1 means "draw one"."""
    return None if value == -1 else value


def _few_biases(value: Any) -> Any:
    if isinstance(value, Mapping) and len(value) > MAX_LOGIT_BIASES:
        raise ValueError(f"may have at most {MAX_LOGIT_BIASES} entries")
    return value


Int = Annotated[int, BeforeValidator(_not_boolean)]
Float = Annotated[float, BeforeValidator(_not_boolean)]
TokenId = Annotated[StrictInt, Field(ge=0)]
_Item = TypeVar("_Item")
# Or a long list of wrong items would cost an error object each.
Items = Annotated[list[_Item], Field(fail_fast=True)]
TokenCount = Annotated[Int, Field(le=2**31)]
Phrase = Annotated[str, Field(min_length=1, max_length=1024)]
JsonSchema = dict[str, Any] | StrictBool | str
Choices = Annotated[Items[str], Field(min_length=1)]

ANY_OBJECT: dict[str, Any] = {"type": "object"}
# Fields of OpenAI's or vLLM's that would change the output, with the values that ask for nothing.
UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    "guided_whitespace_pattern": (),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "early_stopping": (False,),
    "logits_processors": ([],),
    "prompt_embeds": (),
    "multi_modal_data": ({},),
    "truncation_side": ("left",),
    "repetition_detection": (),
    "thinking_token_budget": (),
    "lora_request": (),
    "kv_transfer_params": ({},),
    "vllm_xargs": ({},),
}
# Fields that cannot change the output.
BOOKKEEPING = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "prediction"}
    | {
        "prompt_cache_key",
        "prompt_cache_retention",
        "guided_decoding_backend",
        "spaces_between_special_tokens",
    }
)


class Fields(BaseModel):
    """A JSON object in a request. A null is the same as leaving the field out."""

    model_config = ConfigDict(
        extra="allow", allow_inf_nan=False, serialize_by_alias=True, protected_namespaces=()
    )

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    misplaced: ClassVar[Mapping[str, str]] = {}  # Where each of these fields belongs.
    bookkeeping: ClassVar[frozenset[str]] = frozenset()
    keeps_null: ClassVar[frozenset[str]] = frozenset()
    is_strict: ClassVar[bool] = False  # An unknown field in it, at any depth, is refused.

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {key: value for key, value in given.items() if value is not None or key in cls.keeps_null}
        return given


def text_or_image(image_type: str) -> Discriminator:
    """Tells the two kinds of a message's part apart, as JSON or as models."""

    def tag(part: Any) -> str:
        fields = part if isinstance(part, Mapping) else vars(part) if isinstance(part, BaseModel) else {}
        is_image = fields["type"] == image_type if fields.get("type") else "image_url" in fields
        return "<image>" if is_image else "<text>"

    return Discriminator(tag)


class ImageLink(Fields):
    """A part of a message that names an image. Once that is fetched, the URL is a data: one."""

    bookkeeping = frozenset({"detail"})

    url: str


class ModelRequest(Fields):
    """Any request that may name a model."""

    bookkeeping = BOOKKEEPING

    model: str | None = None

    def image_links(self) -> dict[str, ImageLink]:
        """By the path of each one's URL."""
        return {}


class StreamOptions(Fields):
    """Whether a stream reports usage."""

    bookkeeping = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchemaFormat(Fields):
    """The `json_schema` of a response format."""

    bookkeeping = frozenset({"name", "description", "strict"})  # Every schema is enforced strictly.

    schema_: JsonSchema | None = Field(None, alias="schema")


class ResponseFormat(Fields):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema", "structural_tag"] = "text"
    json_schema: JsonSchemaFormat | None = None
    format: dict[str, Any] | None = None
    structures: Items[dict[str, Any]] = []
    triggers: Items[str] = []


class StructuredOutputs(Fields):
    """vLLM's `structured_outputs`."""

    unsupported = {"whitespace_pattern": ()}
    bookkeeping = frozenset(
        {"disable_fallback", "disable_additional_properties", "_backend", "_backend_was_auto"}
    )

    json_: JsonSchema | None = Field(None, alias="json")
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None
    json_object: bool = False
    structural_tag: dict[str, Any] | str | None = None
    disable_any_whitespace: bool = False


class SamplingFields(Fields):
    """The fields that decide which tokens are sampled."""

    n: Int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: Int | None = None
    seed: Annotated[Annotated[Int, AfterValidator(_int64)] | None, AfterValidator(_given_seed)] = None
    temperature: Float | None = Field(None, ge=0, le=MAX_SCALE)
    top_p: Float | None = Field(None, gt=0, le=1)
    top_k: Int | None = Field(None, ge=-1)
    min_p: Float | None = Field(None, ge=0, le=1)
    presence_penalty: Float | None = Field(None, ge=-2, le=2)
    frequency_penalty: Float | None = Field(None, ge=-2, le=2)
    repetition_penalty: Float | None = Field(None, ge=1 / MAX_SCALE, le=MAX_SCALE)
    logit_bias: Annotated[
        dict[int, Annotated[Float, Field(ge=-100, le=100)]], BeforeValidator(_few_biases)
    ] = {}
    allowed_token_ids: Items[TokenId] | None = Field(None, min_length=1)
    bad_words: Items[Phrase] = Field([], max_length=1024)
    stop: Phrase | Annotated[Items[Phrase], Field(max_length=64)] = []
    stop_token_ids: Items[TokenId] = Field([], max_length=1024)
    max_completion_tokens: TokenCount | None = Field(None, ge=1)
    min_tokens: Int = Field(0, ge=0)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: Int | None = Field(None, ge=-1)
    prompt_logprobs: Int | None = Field(None, ge=-1)
    logprob_token_ids: Items[TokenId] = Field([], max_length=MAX_LOGPROB_TOKEN_IDS)
    routed_experts_prompt_start: TokenCount = Field(0, ge=0)
    return_weight_versions: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: JsonSchema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    structural_tag: dict[str, Any] | str | None = None


class DeliveryFields(ModelRequest):
    """The fields that decide when and in what form the tokens arrive."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False
    cache_salt: Phrase | None = None
    priority: Annotated[Int, AfterValidator(_int64)] = 0
    deadline_s: Float | None = Field(None, gt=0, le=1e9)


class GenerationRequest(DeliveryFields, SamplingFields):
    """Any request that generates tokens."""

    unsupported = UNSUPPORTED

    return_tokens_as_token_ids: bool | None = None

    def own_json_schema(self) -> tuple[str, JsonSchema] | None:
        """The path and value of a schema for the answer, in a field that only this endpoint has."""
        return None


class PromptTokensDetails(BaseModel):
    """How much of the prompt was cached."""

    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    """How much of the output was reasoning."""

    reasoning_tokens: int


class Usage(BaseModel):
    """A reply's token counts."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails | None = None
    completion_tokens_details: CompletionTokensDetails | None = None


class PromptLogprob(BaseModel):
    """One token's logprob at a position of the prompt."""

    logprob: float
    rank: int
    decoded_token: str


# One entry a prompt token, keyed by token id. The first is None, since nothing predicts it.
PromptLogprobs = list[dict[str, PromptLogprob] | None]


class WeightVersionSpan(BaseModel):
    """The output tokens from `start` up to `end`, and the weights that made them."""

    version: str
    system_fingerprint: str
    start: int
    end: int


class ForTrainers(BaseModel):
    """What a choice's last chunk may tell a trainer."""

    routed_experts: str | None = None  # A .npy file in base64, of [tokens - 1, layers, experts a token].
    weight_versions: list[WeightVersionSpan] | None = None


class ReplyChoice(ForTrainers):
    """The fields that every endpoint's choice has."""

    index: int
    finish_reason: Literal["stop", "length", "tool_calls", "abort"] | None = None
    stop_reason: str | int | None = None
    token_ids: list[int] | None = None


class ReplyEnvelope(BaseModel):
    """The fields that every endpoint's reply has."""

    id: str
    created: int
    model: str
    system_fingerprint: str
    seed: int
    usage: Usage | None = None
