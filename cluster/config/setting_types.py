"""The kinds of value that settings take, and the spellings that each accepts."""

import datetime
import json
import re
from decimal import Decimal
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    SecretStr,
    TypeAdapter,
    WithJsonSchema,
    model_validator,
)

from seriatim.workers.config.worker import Speculation
from seriatim.workers.spec_decode.registry import PROPOSERS

# The variables of a chat template that are ours to set.
RESERVED_NAMES = frozenset(
    {"messages", "conversations", "tools", "documents", "chat_template", "add_generation_prompt"}
    | {"continue_final_message", "return_assistant_tokens_mask", "strftime_now", "pinned_date"}
)

_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_LOOKUP_MIN = 3
_LOOKUP_MAX = 8
NGRAM_MODELS = (None, "ngram", "[ngram]")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def _count(value: Any) -> Any:
    """As in vLLM, 4k is 4,000 and 4K is 4,096."""
    if isinstance(value, bool):
        raise ValueError("must be a number, not true or false")
    if isinstance(value, str) and (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT])", value.strip())):
        return int(Decimal(match[1]) * _UNITS[match[2]])
    if isinstance(value, str) and not re.fullmatch(r"-?[\d_]+", value.strip()):
        raise ValueError("must be a whole number, or have one suffix, as in 4k (4,000) or 4K (4,096)")
    return value


def json_object(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _listed(value: Any) -> Any:
    """vLLM's flag takes one JSON list."""
    words = [value] if isinstance(value, str) else value
    is_json = isinstance(words, list | tuple) and len(words) == 1 and str(words[0]).startswith("[")
    return json.loads(words[0]) if is_json else words


def iso_date(value: Any) -> Any:
    if not isinstance(value, str | datetime.date):
        raise ValueError("must be a date such as 2026-01-31")
    return datetime.date.fromisoformat(value) if isinstance(value, str) else value


def origins(names: tuple[str, ...]) -> tuple[str, ...]:
    """As a browser sends them, since they are compared as text."""
    tidy = tuple(name.lower().removesuffix("/") for name in names)
    for name in tidy:
        if not re.fullmatch(r"\*|null|[a-z][\w+.-]*://[^/*\s,]+", name):
            raise ValueError(f"{name!r} is not an origin, such as https://app.example:8443, or *")
    return tidy


def template_variables(variables: dict[str, Any]) -> dict[str, Any]:
    if reserved := sorted(RESERVED_NAMES & variables.keys()):
        raise ValueError(f"may not set {', '.join(reserved)}")
    return variables


def spelt_as(*schemas: dict[str, Any]) -> Any:
    """Adds to a type's JSON Schema the other spellings that its validator takes."""

    class Spellings:
        def __get_pydantic_json_schema__(self, core: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
            return {"anyOf": [handler(core), *schemas]}

    return Spellings()


def _matching(pattern: str) -> dict[str, Any]:
    return {"type": "string", "pattern": f"^({pattern})$"}


_COUNT_TEXT = r"[1-9][\d_]*|\d+(\.\d+)?[kmgtKMGT]"
AS_JSON_TEXT = spelt_as(_matching(r"\s*\{[\s\S]*"))
_ONE_TEXT = spelt_as({"type": "string", "minLength": 1})
Count = Annotated[int, Field(ge=1), BeforeValidator(_count), spelt_as(_matching(_COUNT_TEXT))]
_COUNT: TypeAdapter[int] = TypeAdapter(Count)


def _model_length(value: Any) -> Any:
    """A union would report that a bad number is not "auto", too."""
    return "auto" if str(value).strip().lower() in ("auto", "-1") else _COUNT.validate_python(value)


ModelLength = Annotated[
    int | Literal["auto"],
    BeforeValidator(_model_length),
    WithJsonSchema(
        {"anyOf": [{"type": "integer", "minimum": 1}, {"const": -1}, _matching(f"auto|-1|{_COUNT_TEXT}")]}
    ),
]
Text = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda v: str(v) if isinstance(v, PurePath) else v)
]
Names = Annotated[tuple[Text, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v), _ONE_TEXT]
Listed = Annotated[tuple[Text, ...], BeforeValidator(_listed), _ONE_TEXT]
JsonObject = Annotated[dict[str, Any], BeforeValidator(json_object), AS_JSON_TEXT]
Date = Annotated[datetime.date, BeforeValidator(iso_date), WithJsonSchema(_matching(r"\d{4}-\d\d-\d\d"))]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error", "critical"],
    BeforeValidator(lambda v: str(v).lower()),
    spelt_as(_matching("DEBUG|INFO|WARNING|ERROR|CRITICAL")),
]
Share = Annotated[float, Field(ge=0.001, le=1)]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"],
    BeforeValidator(lambda v: _DTYPE_ALIASES.get(str(v), v)),
    spelt_as({"enum": list(_DTYPE_ALIASES)}),
]


class StructuredOutputsConfig(BaseModel):
    """The value of --structured-outputs-config.

    vLLM's keys. Only the whitespace is left to choose: the engine follows from the constraint.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    disable_any_whitespace: bool = False
    backend: str = "auto"
    disable_fallback: bool = False
    disable_additional_properties: bool = False


class MediaLimits(BaseModel):
    """The value of --limit-mm-per-prompt.

    vLLM's keys. Videos and audio are refused whatever their limits.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    image: int = Field(default=32, ge=0, le=4096)
    video: Any = 0
    audio: Any = 0


def media_limits(value: Any) -> Any:
    """vLLM also takes image=4,video=0, and {"image": {"count": 4}}."""
    if isinstance(value, str) and re.fullmatch(r"\w+=\d+(,\w+=\d+)*", value):
        return dict(pair.split("=") for pair in value.split(","))
    if isinstance(value := json_object(value), dict) and isinstance(image := value.get("image"), dict):
        return {**value, "image": image.get("count")}
    return value


Media = Annotated[
    MediaLimits,
    BeforeValidator(media_limits),
    AS_JSON_TEXT,
    spelt_as(
        _matching(r"\w+=\d+(,\w+=\d+)*"),
        {"type": "object", "required": ["image"], "properties": {"image": {"type": "object"}}},
    ),
]


def hosts(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", name):
            raise ValueError(f"{name!r} is not a host's name or address; give no scheme, port or wildcard")
    return tuple(name.lower() for name in names)


class Autoscaling(BaseModel):
    """The value of --autoscaling-config.

    Serve's keys. Where there is a None, Serve's default stands, unless `Settings` says otherwise.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_replicas: Count
    min_replicas: Count | None = None
    target_ongoing_requests: float | None = Field(None, gt=0)
    upscale_delay_s: float | None = Field(None, ge=0)
    downscale_delay_s: float | None = Field(None, ge=0)
    look_back_period_s: float | None = Field(None, gt=0)


class SpeculativeConfig(BaseModel):
    """The value of --speculative-config, with vLLM's keys."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    method: str | None = None  # By default ngram, or what the model's own config shows.
    model: str | None = None
    revision: str | None = None
    # These only tune vLLM.
    draft_tensor_parallel_size: Any = None
    max_model_len: Any = None
    disable_by_batch_size: Any = None
    enforce_eager: Any = None
    num_speculative_tokens: Annotated[Count, Field(le=64)] = 7
    prompt_lookup_min: Annotated[Count, Field(le=64)] | None = None
    prompt_lookup_max: Annotated[Count, Field(le=64)] | None = None

    @model_validator(mode="after")
    def _check(self) -> "SpeculativeConfig":
        if self.method not in (None, *PROPOSERS):
            raise ValueError(f"the methods are {', '.join(PROPOSERS)}")
        if self.method == "ngram" and self.has_model:
            raise ValueError("ngram takes no draft model")
        if self.method not in (None, "ngram") and not self.has_model:
            raise ValueError(f"{self.method} needs a model")
        if self.resolved.lookup_min > self.resolved.lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        return self

    @property
    def has_model(self) -> bool:
        return self.model not in NGRAM_MODELS

    @property
    def resolved(self) -> Speculation:
        shortest = self.prompt_lookup_min or min(_LOOKUP_MIN, self.prompt_lookup_max or _LOOKUP_MIN)
        longest = self.prompt_lookup_max or max(_LOOKUP_MAX, shortest)
        return Speculation(self.method or "ngram", self.num_speculative_tokens, shortest, longest)


class WeightTransferConfig(BaseModel):
    """The value of --weight-transfer-config. vLLM's other keys only tune its own back ends."""

    model_config = ConfigDict(extra="ignore", frozen=True)

    backend: str = "nccl"
    allow_partial_updates: bool = False


class LoraModule(BaseModel):
    """One value of --lora-modules."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: Text
    path: Text
    base_model_name: str | None = None


def lora_module(value: Any) -> Any:
    """NAME=PATH, or vLLM's JSON object."""
    if not isinstance(value, str) or value.lstrip().startswith("{"):
        return json_object(value)
    name, is_split, path = value.partition("=")
    if not is_split:
        raise ValueError("must be NAME=PATH, or a JSON object with a name and a path")
    return {"name": name, "path": path}


LoraModules = Annotated[
    tuple[Annotated[LoraModule, BeforeValidator(lora_module), _ONE_TEXT], ...],
    BeforeValidator(lambda v: (v,) if isinstance(v, str) else v),
    _ONE_TEXT,
]
CacheDtype = Annotated[
    Literal["auto", "fp8"],
    BeforeValidator(lambda v: "fp8" if v == "fp8_e4m3" else v),
    spelt_as({"const": "fp8_e4m3"}),
]


def _keys(keys: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
    if not all(re.fullmatch(r"[!-~]([ -~]*[!-~])?", key.get_secret_value()) for key in keys):
        raise ValueError("must be printable ASCII, not empty, and have no space at either end")
    return keys


Keys = Annotated[
    tuple[SecretStr, ...],
    BeforeValidator(lambda v: (v,) if isinstance(v, str | SecretStr) else v),
    AfterValidator(_keys),
]
