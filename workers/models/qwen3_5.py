"""Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest."""

from __future__ import annotations

from dataclasses import replace

from seriatim.workers import layers
from seriatim.workers.config.cache import RecurrentCache
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config, size
from seriatim.workers.errors import StartupError
from seriatim.workers.models.family import Block, Family
from seriatim.workers.models.llama import LlamaLayer
from seriatim.workers.models.qwen3 import with_experts
from seriatim.workers.models.qwen3_vl import seeing
from seriatim.workers.models.read_layers import full_layers

_DEFAULTS = {
    "max_position_embeddings": 32768,
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "full_attention_interval": 4,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_EXPERT_DEFAULTS = {"decoder_sparse_step": 1, "norm_topk_prob": True, "shared_expert_intermediate_size": 512}
_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")


class Qwen35Layer(LlamaLayer):
    """Its norms' weights are stored less one."""

    norm_offset = 1.0
    groups_projections = False

    def load_attention(self, loader: layers.LayerLoader, name: str, index: int) -> Block:
        if isinstance(loader.spec.caches[index], RecurrentCache):
            own = name.removesuffix("self_attn") + "linear_attn"
            return layers.GatedDeltaNet(loader, own, index, is_grouped=self.groups_projections)
        bias = loader.spec.attention_bias
        return layers.GatedAttention(
            loader, name, index, qkv_bias=bias, output_bias=bias, head_norm=True, norm_offset=1
        )

    def load_shared_expert(self, loader: layers.LayerLoader, name: str, size: int) -> Block:
        return layers.GatedSharedExpert(loader, f"{name}.mlp.shared_expert", size=size)


class Qwen3NextLayer(Qwen35Layer):
    """The same, with DeltaNet's projections stored key head by key head."""

    groups_projections = True


def _describe(spec: ModelSpec, config: Config) -> ModelSpec:
    sizes = [size(config, f"linear_{name}") for name in _SIZES]
    state = RecurrentCache(*sizes)
    are_full = full_layers(spec, config, size(config, "full_attention_interval"))
    if state.value_heads % state.key_heads or state.taps < 2:
        raise StartupError(
            "the model needs linear_num_value_heads to be a multiple of linear_num_key_heads, and a "
            "linear_conv_kernel_dim of at least 2"
        )
    if not any(are_full):
        raise StartupError("the model's layer_types has no full_attention, which is not supported")
    caches = tuple(cache if is_full else state for cache, is_full in zip(spec.caches, are_full, strict=True))
    return replace(spec, caches=caches, options={"delta_net": sizes, "are_full": are_full})


def _with_experts(spec: ModelSpec, config: Config) -> ModelSpec:
    spec = with_experts(_describe(spec, config), config)
    shared_size = size(config, "shared_expert_intermediate_size")
    return replace(spec, experts=spec.experts and replace(spec.experts, shared_size=shared_size))


QWEN3_5_TEXT = Family(
    "qwen3_5_text",
    Qwen35Layer,
    _DEFAULTS,
    _describe,
    own_options=("partial_rotary_factor", "mrope_section", "mrope_interleaved"),
    final_norm_offset=1,
    decoder_prefixes=("model", "model.language_model"),
    unused_prefixes=("mtp.", "model.mtp.", "model.visual."),
)
QWEN3_NEXT = replace(
    QWEN3_5_TEXT,
    model_type="qwen3_next",
    layer=Qwen3NextLayer,
    defaults=_DEFAULTS | _EXPERT_DEFAULTS,
    describe=_with_experts,
)
QWEN3_5_MOE_TEXT = replace(
    QWEN3_NEXT,
    model_type="qwen3_5_moe_text",
    layer=Qwen35Layer,
    respell=lambda config: {
        "intermediate_size": config.get("moe_intermediate_size"),
        **config,
        "norm_topk_prob": True,
    },
)
_SEEING = {"mrope_section": [11, 11, 10], "image_token_id": 248056}
QWEN3_5 = seeing(QWEN3_5_TEXT, "qwen3_5", "qwen3.5", _SEEING)
QWEN3_5_MOE = seeing(QWEN3_5_MOE_TEXT, "qwen3_5_moe", "qwen3.5", _SEEING)
