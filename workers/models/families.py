"""How each supported architecture differs from the shared decoder."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Switch = Callable[[Mapping[str, Any]], bool]


def _fixed(value: bool) -> Switch:
    return lambda config: value


def _option(key: str) -> Switch:
    return lambda config: bool(config.get(key))


@dataclass(frozen=True)
class Family:
    model_type: str
    defaults: Mapping[str, Any]  # What transformers assumes when config.json is silent.
    qkv_bias: Switch
    output_bias: Switch
    mlp_bias: Switch
    head_norm: bool = False
    idle_sliding_window: bool = False  # The config names a window even when use_sliding_window is off.


FAMILIES = {
    "LlamaForCausalLM": Family(
        model_type="llama",
        defaults={"max_position_embeddings": 2048},
        qkv_bias=_option("attention_bias"),
        output_bias=_option("attention_bias"),
        mlp_bias=_option("mlp_bias"),
    ),
    "Qwen2ForCausalLM": Family(
        model_type="qwen2",
        defaults={"max_position_embeddings": 32768},
        qkv_bias=_fixed(True),
        output_bias=_fixed(False),
        mlp_bias=_fixed(False),
        idle_sliding_window=True,
    ),
    "Qwen3ForCausalLM": Family(
        model_type="qwen3",
        defaults={"max_position_embeddings": 32768, "head_dim": 128},
        qkv_bias=_option("attention_bias"),
        output_bias=_option("attention_bias"),
        mlp_bias=_fixed(False),
        head_norm=True,
        idle_sliding_window=True,
    ),
}
