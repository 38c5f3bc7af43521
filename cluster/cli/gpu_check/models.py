"""The models whose shapes the sections use, and the sizes of their work."""

from dataclasses import replace
from typing import Any

from seriatim.cluster.cli.gpu_check.formats import DENSE_MODELS, FORMATS
from seriatim.workers.config.cache import AttentionCache, CacheSpec, RecurrentCache
from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.config.source import ModelSource
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.loader.quantization.registry import method_of
from seriatim.workers.models.read_spec import read_spec

_QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
_GPT_OSS_20B = {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "quantization_config": FORMATS["mxfp4"].config,
}
_QWEN25_7B_GPTQ = {
    "architectures": ["Qwen2ForCausalLM"],
    "model_type": "qwen2",
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_theta": 1e6,
    "quantization_config": FORMATS["gptq"].config,
}
_QWEN3_30B_A3B_FP8 = _QWEN3_8B | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 768,  # No layer is dense. `linear_shapes` takes this for an expert's.
    "moe_intermediate_size": 768,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "quantization_config": FORMATS["fp8-block"].config,
}
_QWEN35_9B = _QWEN3_8B | {
    "architectures": ["Qwen3_5ForCausalLM"],
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
}
# These two are cut to what one GPU holds with room to spare.
_DEEPSEEK_V3 = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 6,
    "num_attention_heads": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "max_position_embeddings": 40960,
    "quantization_config": FORMATS["fp8-block"].config,
}
_GEMMA4_31B = {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 12,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
}
# Small enough for Triton's interpreter, which is how the check's own code is tested.
_SMALL = {
    "vocab_size": 200,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 80,
}
_FEW_EXPERTS = {"num_hidden_layers": 2, "sliding_window": 4, "num_local_experts": 8, "num_experts_per_tok": 2}
# Each model's config.json.
CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3-8b": _QWEN3_8B,
    "gpt-oss-20b": _GPT_OSS_20B,
    "qwen2.5-7b-gptq": _QWEN25_7B_GPTQ,
    **{name: _QWEN3_8B | {"quantization_config": config} for name, config in DENSE_MODELS.items()},
    "qwen3-30b-a3b-fp8-block": _QWEN3_30B_A3B_FP8,
    "qwen3.5-9b": _QWEN35_9B,
    "deepseek-v3-6-layers": _DEEPSEEK_V3,
    "gemma-4-31b-12-layers": _GEMMA4_31B,
    "toy": _QWEN3_8B | _SMALL | {"num_hidden_layers": 1},
    "toy-experts": _GPT_OSS_20B | _SMALL | _FEW_EXPERTS,
}
MODELS = {name: read_spec(config) for name, config in CONFIGS.items()}


def is_toy(spec: ModelSpec) -> bool:
    return spec.vocab_size == _SMALL["vocab_size"]


def expert_model(spec: ModelSpec) -> ModelSpec:
    """Whose shapes the kernels that a dense model lacks are tried at."""
    return MODELS["toy-experts" if is_toy(spec) else "gpt-oss-20b"]


def experts_of(spec: ModelSpec) -> ExpertSpec:
    if spec.experts is None:
        raise ValueError("the model has no experts")
    return spec.experts


def scaled(spec: ModelSpec, size: int) -> int:
    """A size of batch or context as given, or far smaller for a toy."""
    return min(size, 2 + size.bit_length() // 2) if is_toy(spec) else size


def all_scaled(spec: ModelSpec, *sizes: int) -> list[int]:
    return list(dict.fromkeys(scaled(spec, size) for size in sizes))


def linear_shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """Outputs and inputs, at one rank."""
    queries = spec.num_heads * spec.head_dim
    return {
        "qkv": (queries + 2 * spec.num_kv_heads * spec.head_dim, spec.hidden_size),
        "output": (spec.hidden_size, queries),
        "gate_up": (2 * spec.intermediate_size, spec.hidden_size),
        "down": (spec.hidden_size, spec.intermediate_size),
        "logits": (spec.vocab_size, spec.hidden_size),
    }


def busy_experts(count: int, per_token: int, tokens: int) -> float:
    """How many of them are expected to get a token, if tokens pick at random."""
    return count * (1 - (1 - per_token / count) ** tokens)


def has_plain_layers(spec: ModelSpec) -> bool:
    """Whether `linear_shapes` has the shapes of every layer."""
    return {replace(cache, window=None) for cache in spec.caches} == {AttentionCache(spec.head_dim)}


def _attention_weights(spec: ModelSpec, cache: CacheSpec) -> int:
    """Or those of the layer that stands in its place."""
    hidden = spec.hidden_size
    if isinstance(cache, RecurrentCache):
        return hidden * (2 * cache.key_heads * cache.key_size + 3 * cache.value_heads * cache.value_size)
    if not isinstance(cache, AttentionCache):
        return 2 * hidden * spec.num_heads * spec.head_dim
    if latent := cache.latent_dim:
        rank, plain, value = (spec.options[key] for key in ("q_lora_rank", "qk_nope_head_dim", "v_head_dim"))
        per_head: int = rank * (plain + spec.head_dim) + latent * (plain + value) + hidden * value
        return hidden * (cache.head_dim + int(rank)) + spec.num_heads * per_head
    gates = spec.num_heads if spec.cache_layout.states else 0
    return (
        hidden * cache.head_dim * (2 * spec.num_heads + 2 * (cache.num_kv_heads or spec.num_kv_heads) + gates)
    )


def _mlp_width(spec: ModelSpec, layer: int, tokens: int) -> float:
    if (experts := spec.experts_of(layer)) is None:
        return spec.intermediate_size
    return experts.shared_size + experts.intermediate_size * busy_experts(
        experts.count, experts.per_token, tokens
    )


def step_bytes(spec: ModelSpec, tokens: int) -> float:
    """The weights that a step reads. It skips most of the embedding."""
    layers = range(spec.num_layers)
    attention = sum(_attention_weights(spec, spec.caches[layer]) for layer in layers)
    mlp = 3 * spec.hidden_size * sum(_mlp_width(spec, layer, tokens) for layer in layers)
    method = method_of(spec)
    weight_bytes = method.bits_per_weight / 8 if method else 2
    attention_bytes = 2 if method and method.method == "mxfp4" else weight_bytes
    return 2 * spec.vocab_size * spec.hidden_size + attention * attention_bytes + mlp * weight_bytes


def layers_of_every_kind(spec: ModelSpec, at_least: int) -> int:
    """How many of the first layers it takes to meet them all."""
    kinds = [(spec.caches[layer], spec.experts_of(layer)) for layer in range(spec.num_layers)]
    return max(min(at_least, spec.num_layers), 1 + max(map(kinds.index, kinds)))


def worker_config(spec: ModelSpec, dtype: str = "bfloat16", **settings: Any) -> WorkerConfig:
    defaults: dict[str, Any] = {"max_model_len": spec.max_positions, "device": "cuda", "cuda_graphs": True}
    return WorkerConfig(ModelSource("seeded"), spec, dtype, **(defaults | settings))
