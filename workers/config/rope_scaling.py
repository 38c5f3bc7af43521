"""How a config stretches its rotary embeddings."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from typing import Any

from seriatim.workers.config.values import Config, flag, listed, number, section
from seriatim.workers.errors import StartupError

_ORIGINAL = "original_max_position_embeddings"


@dataclass(frozen=True)
class Llama3Scaling:
    """Llama 3's scaling of the rope's low frequencies."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_position_embeddings: float


@dataclass(frozen=True)
class YarnScaling:
    """The parameters of YaRN."""

    factor: float
    original_max_position_embeddings: float
    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float | None


@dataclass(frozen=True)
class LinearScaling:
    """Positions are divided by a factor."""

    factor: float


@dataclass(frozen=True)
class ProportionalScaling:
    """Only the first of a head's pairs turn, each as fast as if all did."""

    partial_rotary_factor: float
    factor: float


@dataclass(frozen=True)
class LongRopeScaling:
    """Phi's factor for each pair. A server uses one of the two lists for every sequence."""

    short_factor: tuple[float, ...]
    long_factor: tuple[float, ...]
    original_max_position_embeddings: float
    attention_factor: float
    is_long: bool = False


RopeScaling = Llama3Scaling | YarnScaling | LinearScaling | ProportionalScaling | LongRopeScaling | None


def read_rope(config: Config, own_options: Collection[str] = ()) -> tuple[float, RopeScaling]:
    """transformers 4 wrote rope_theta and rope_scaling, and transformers 5 writes rope_parameters."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = section(config, key)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in _KINDS:
        raise StartupError(
            f"the model's {key} has rope_type {kind!r}; these are supported: {', '.join(_KINDS)}"
        )
    read, names = _KINDS[kind]
    for name, value in rope.items():
        is_idle = (name, value) == ("partial_rotary_factor", 1)
        if name not in ("rope_type", "type", "rope_theta", *names.split(), *own_options) and not is_idle:
            raise StartupError(f"the model's config option {key}.{name}={value!r} is not supported")
    theta = number(
        {"rope_theta": 10000, **config, **section(config, "rope_parameters"), **rope}, "rope_theta"
    )
    return theta, read(rope, config)


def rope_options(config: Config) -> dict[str, Any]:
    """Both spellings' keys."""
    return section(config, "rope_parameters") | section(config, "rope_scaling")


def yarn_gain(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(max(factor, 1))


def _llama3(rope: Config, config: Config) -> Llama3Scaling:
    return Llama3Scaling(*(number(rope, field.name) for field in fields(Llama3Scaling)))


def _yarn(given: Config, config: Config) -> YarnScaling:
    defaults = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
    rope = {**defaults, _ORIGINAL: config["max_position_embeddings"], **given}
    factor = number(rope, "factor")
    gain = number(rope, "attention_factor") if "attention_factor" in rope else None
    if gain is None and rope.get("mscale") and rope.get("mscale_all_dim"):
        gain = yarn_gain(factor, number(rope, "mscale")) / yarn_gain(factor, number(rope, "mscale_all_dim"))
    return YarnScaling(
        factor=factor,
        original_max_position_embeddings=number(rope, _ORIGINAL),
        beta_fast=number(rope, "beta_fast"),
        beta_slow=number(rope, "beta_slow"),
        truncate=flag(rope, "truncate"),
        attention_factor=gain,
    )


def _proportional(given: Config, config: Config) -> ProportionalScaling:
    rope = {"partial_rotary_factor": 1, "factor": 1, **given}
    return ProportionalScaling(number(rope, "partial_rotary_factor"), number(rope, "factor"))


def _longrope(given: Config, config: Config) -> LongRopeScaling:
    original = number(config if _ORIGINAL in config else given, _ORIGINAL)
    rope = {"factor": number(config, "max_position_embeddings") / original, **given}
    gain = math.sqrt(1 + math.log(max(number(rope, "factor"), 1)) / math.log(max(original, 2)))
    short, long = (
        tuple(number({name: each}, name) for each in listed(rope, name))
        for name in ("short_factor", "long_factor")
    )
    return LongRopeScaling(
        short, long, original, number({"attention_factor": gain, **rope}, "attention_factor")
    )


# How each is read, and the keys that it honours.
_KINDS: dict[str, tuple[Callable[[Config, Config], RopeScaling], str]] = {
    "default": (lambda rope, config: None, ""),
    "linear": (lambda rope, config: LinearScaling(number(rope, "factor")), "factor"),
    "llama3": (_llama3, f"factor low_freq_factor high_freq_factor {_ORIGINAL}"),
    "longrope": (_longrope, f"factor short_factor long_factor attention_factor {_ORIGINAL}"),
    "proportional": (_proportional, "factor partial_rotary_factor"),
    "yarn": (_yarn, f"factor beta_fast beta_slow truncate attention_factor {_ORIGINAL}"),
}
