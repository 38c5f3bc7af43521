"""How a config stretches its rotary embeddings."""

from dataclasses import dataclass, fields

from seriatim.workers.config.values import Config, flag, number, section
from seriatim.workers.errors import StartupError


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


RopeScaling = Llama3Scaling | YarnScaling | None
_KINDS = {"default": None, "llama3": Llama3Scaling, "yarn": YarnScaling}


def read_rope(config: Config) -> tuple[float, RopeScaling]:
    """transformers 4 wrote rope_theta and rope_scaling, and transformers 5 writes rope_parameters."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = section(config, key)
    newer = section(config, "rope_parameters")
    kind = rope.get("rope_type", rope.get("type", "default"))
    if not isinstance(kind, str) or kind not in _KINDS:
        raise StartupError(
            f"the model's {key} has rope_type {kind!r}; these are supported: {', '.join(_KINDS)}"
        )
    own = [field.name for field in fields(scaling)] if (scaling := _KINDS[kind]) else []
    for name, value in rope.items():
        if name not in ("rope_type", "type", "rope_theta", *own) and (name, value) != (
            "partial_rotary_factor",
            1,
        ):
            raise StartupError(f"the model's config option {key}.{name}={value!r} is not supported")
    theta = number({"rope_theta": 10000, **config, **newer, **rope}, "rope_theta")
    if scaling is YarnScaling:
        return theta, _yarn(rope, config["max_position_embeddings"])
    return theta, Llama3Scaling(*(number(rope, name) for name in own)) if scaling else None


def _yarn(given: Config, max_positions: int) -> YarnScaling:
    defaults = {"beta_fast": 32, "beta_slow": 1, "truncate": True}
    rope = {**defaults, "original_max_position_embeddings": max_positions, **given}
    return YarnScaling(
        factor=number(rope, "factor"),
        original_max_position_embeddings=number(rope, "original_max_position_embeddings"),
        beta_fast=number(rope, "beta_fast"),
        beta_slow=number(rope, "beta_slow"),
        truncate=flag(rope, "truncate"),
        attention_factor=number(rope, "attention_factor") if "attention_factor" in rope else None,
    )
