"""How each supported architecture differs from the plain decoder."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.config.values import Config, flag, listed, number, size
from seriatim.workers.errors import StartupError
from seriatim.workers.models.read_vision import with_idefics_vision, with_qwen_vision


@dataclass(frozen=True)
class Family:
    model_type: str
    describe: Callable[[ModelSpec, Config], ModelSpec]  # From the plain decoder of the same sizes.
    defaults: Config  # What transformers assumes when config.json is silent.
    idle_sliding_window: bool = False  # The config names a window even when use_sliding_window is off.


def _attention_bias(spec: ModelSpec, config: Config) -> ModelSpec:
    return replace(spec, qkv_bias=flag(config, "attention_bias"), output_bias=flag(config, "attention_bias"))


def _llama(spec: ModelSpec, config: Config) -> ModelSpec:
    return replace(_attention_bias(spec, config), mlp_bias=flag(config, "mlp_bias"))


def _qwen2(spec: ModelSpec, config: Config) -> ModelSpec:
    return replace(spec, qkv_bias=True)


def _qwen3(spec: ModelSpec, config: Config) -> ModelSpec:
    return replace(_attention_bias(spec, config), head_norm=True)


def _qwen3_moe(spec: ModelSpec, config: Config) -> ModelSpec:
    step, dense = size(config, "decoder_sparse_step"), listed(config, "mlp_only_layers")
    experts = ExpertSpec(
        layout="qwen",
        count=size(config, "num_local_experts" if "num_local_experts" in config else "num_experts"),
        per_token=size(config, "num_experts_per_tok"),
        intermediate_size=size(config, "moe_intermediate_size"),
        normalize=flag(config, "norm_topk_prob"),
        dense_layers=tuple(layer for layer in range(spec.num_layers) if layer in dense or (layer + 1) % step),
    )
    return replace(_qwen3(spec, config), experts=experts)


def _granite_moe(spec: ModelSpec, config: Config) -> ModelSpec:
    counts = size(config, "num_local_experts"), size(config, "num_experts_per_tok")
    return replace(
        _attention_bias(spec, config),
        experts=ExpertSpec("granite", *counts, spec.intermediate_size),
        attention_scale=number(config, "attention_multiplier"),
        embedding_gain=number(config, "embedding_multiplier"),
        residual_gain=number(config, "residual_multiplier"),
        logit_divisor=number(config, "logits_scaling"),
    )


def _gpt_oss(spec: ModelSpec, config: Config) -> ModelSpec:
    kinds = listed(config, "layer_types") or ["sliding_attention", "full_attention"] * spec.num_layers
    if len(kinds) < spec.num_layers:
        raise StartupError(f"the model's layer_types lists {len(kinds)} of its {spec.num_layers} layers")
    counts = size(config, "num_local_experts"), size(config, "num_experts_per_tok")
    swiglu = number(config, "swiglu_alpha"), number(config, "swiglu_limit"), 1.0
    return replace(
        _attention_bias(spec, config),
        sinks=True,
        window=size(config, "sliding_window"),
        windowed_layers=tuple(
            layer for layer in range(spec.num_layers) if kinds[layer] == "sliding_attention"
        ),
        experts=ExpertSpec("gpt-oss", *counts, spec.intermediate_size, swiglu=swiglu),
    )


def _qwen2_5_vl(spec: ModelSpec, config: Config) -> ModelSpec:
    return with_qwen_vision(_qwen2(spec, config), config)


def _idefics3(spec: ModelSpec, config: Config) -> ModelSpec:
    return with_idefics_vision(_llama(spec, config), config)


_QWEN = {"max_position_embeddings": 32768}
_QWEN_VL = {
    **_QWEN,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "mrope_section": [16, 24, 24],
    "image_token_id": 151655,
}
# A text_config leaves out even the sizes that are Llama's defaults.
_IDEFICS = {
    "max_position_embeddings": 2048,
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "image_token_id": 128257,
    "scale_factor": 2,
}
_GRANITE_GAINS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
_GPT_OSS = {
    "max_position_embeddings": 131072,
    "head_dim": 64,
    "num_key_value_heads": 8,
    "attention_bias": True,
    "sliding_window": 128,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}

FAMILIES = {
    "LlamaForCausalLM": Family("llama", _llama, {"max_position_embeddings": 2048}),
    "Qwen2ForCausalLM": Family("qwen2", _qwen2, _QWEN, idle_sliding_window=True),
    "Qwen3ForCausalLM": Family("qwen3", _qwen3, {**_QWEN, "head_dim": 128}, idle_sliding_window=True),
    "Qwen3MoeForCausalLM": Family(
        "qwen3_moe",
        _qwen3_moe,
        {**_QWEN, "decoder_sparse_step": 1, "norm_topk_prob": False},
        idle_sliding_window=True,
    ),
    "GraniteMoeForCausalLM": Family(
        "granitemoe", _granite_moe, {"max_position_embeddings": 2048, **dict.fromkeys(_GRANITE_GAINS, 1)}
    ),
    "GptOssForCausalLM": Family("gpt_oss", _gpt_oss, _GPT_OSS),
    "Qwen2_5_VLForConditionalGeneration": Family(
        "qwen2_5_vl", _qwen2_5_vl, _QWEN_VL, idle_sliding_window=True
    ),
    "Idefics3ForConditionalGeneration": Family("idefics3", _idefics3, _IDEFICS),
    "SmolVLMForConditionalGeneration": Family("smolvlm", _idefics3, _IDEFICS),
}
