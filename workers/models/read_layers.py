"""Reads which kind of attention each of a model's layers has."""

from dataclasses import replace

from seriatim.workers.config.cache import AttentionCache
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config, listed, size
from seriatim.workers.errors import StartupError


def full_layers(spec: ModelSpec, config: Config, period: int) -> list[bool]:
    """Whether each sees every position: by layer_types, or else the last of each `period`."""
    if not (kinds := listed(config, "layer_types")):
        return [(index + 1) % period == 0 for index in range(spec.num_layers)]
    if len(kinds) < spec.num_layers:
        raise StartupError(f"the model's layer_types lists {len(kinds)} of its {spec.num_layers} layers")
    return [kind == "full_attention" for kind in kinds[: spec.num_layers]]


def with_windows(spec: ModelSpec, config: Config, are_full: list[bool]) -> ModelSpec:
    window = size(config, "sliding_window")
    caches = tuple(AttentionCache(spec.head_dim, window=None if is_full else window) for is_full in are_full)
    return replace(spec, caches=caches)


def with_any_window(spec: ModelSpec, config: Config) -> ModelSpec:
    """A sliding_window holds for every layer. One that no sequence outgrows is none."""
    if "sliding_window" not in config or size(config, "sliding_window") >= spec.max_positions:
        return spec
    return with_windows(spec, config, [False] * spec.num_layers)
