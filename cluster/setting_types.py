"""The kinds of value that settings take, and the spellings that each accepts."""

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
    SecretStr,
    TypeAdapter,
    model_validator,
)

from seriatim.workers.speculation import DRAFTERS, Speculation

_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_LOOKUP_MIN, _LOOKUP_MAX = 3, 8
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


Count = Annotated[int, Field(ge=1), BeforeValidator(_count)]
_COUNT: TypeAdapter[int] = TypeAdapter(Count)


def _model_length(value: Any) -> Any:
    """A union would report that a bad number is not "auto", too."""
    return "auto" if str(value).strip().lower() in ("auto", "-1") else _COUNT.validate_python(value)


ModelLength = Annotated[int | Literal["auto"], BeforeValidator(_model_length)]
Text = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda v: str(v) if isinstance(v, PurePath) else v)
]
Names = Annotated[tuple[Text, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)]
Share = Annotated[float, Field(ge=0.001, le=1)]
Dtype = Annotated[
    Literal["auto", "bfloat16", "float16", "float32"],
    BeforeValidator(lambda v: _DTYPE_ALIASES.get(str(v), v)),
]


class StructuredOutputsConfig(BaseModel):
    """vLLM's keys. Only the whitespace is left to choose: the engine follows from the constraint."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    disable_any_whitespace: bool = False
    backend: str = "auto"
    disable_fallback: bool = False
    disable_additional_properties: bool = False


class MediaLimits(BaseModel):
    """vLLM's keys. Videos and audio are refused whatever their limits."""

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


def hosts(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*", name):
            raise ValueError(f"{name!r} is not a host's name or address; give no scheme, port or wildcard")
    return tuple(name.lower() for name in names)


class Autoscaling(BaseModel):
    """Serve's keys. Where there is a None, Serve's default stands, unless `Settings` says otherwise."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_replicas: Count
    min_replicas: Count | None = None
    target_ongoing_requests: float | None = Field(None, gt=0)
    upscale_delay_s: float | None = Field(None, ge=0)
    downscale_delay_s: float | None = Field(None, ge=0)
    look_back_period_s: float | None = Field(None, gt=0)


class SpeculativeConfig(BaseModel):
    """vLLM's keys for n-gram drafts."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    method: str = "ngram"
    model: str | None = None
    num_speculative_tokens: Annotated[Count, Field(le=64)] = 7
    prompt_lookup_min: Annotated[Count, Field(le=64)] | None = None
    prompt_lookup_max: Annotated[Count, Field(le=64)] | None = None

    @model_validator(mode="after")
    def _check(self) -> "SpeculativeConfig":
        if self.method not in DRAFTERS or self.model not in (None, "ngram", "[ngram]"):
            raise ValueError("the only method is ngram, which takes no draft model")
        if self.resolved.lookup_min > self.resolved.lookup_max:
            raise ValueError("prompt_lookup_min is above prompt_lookup_max")
        return self

    @property
    def resolved(self) -> Speculation:
        shortest = self.prompt_lookup_min or min(_LOOKUP_MIN, self.prompt_lookup_max or _LOOKUP_MIN)
        longest = self.prompt_lookup_max or max(_LOOKUP_MAX, shortest)
        return Speculation(self.method, self.num_speculative_tokens, shortest, longest)


def _keys(keys: tuple[SecretStr, ...]) -> tuple[SecretStr, ...]:
    if not all(re.fullmatch(r"[!-~]([ -~]*[!-~])?", key.get_secret_value()) for key in keys):
        raise ValueError("must be printable ASCII, not empty, and have no space at either end")
    return keys


Keys = Annotated[
    tuple[SecretStr, ...],
    BeforeValidator(lambda v: (v,) if isinstance(v, str | SecretStr) else v),
    AfterValidator(_keys),
]
