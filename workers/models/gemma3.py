"""Gemma 3, as text only: a norm on each side of each block, GELU, and windows with a rope of their own."""

from __future__ import annotations

from dataclasses import replace

from seriatim.workers import layers
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.rope_scaling import read_rope
from seriatim.workers.config.values import Config, number, section, size
from seriatim.workers.errors import StartupError
from seriatim.workers.models.family import Family
from seriatim.workers.models.read_layers import full_layers, with_windows

_DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_TOWERS = ("vision_tower", "multi_modal_projector", "embed_vision", "audio_tower", "embed_audio")


class Gemma3Layer:
    """Attention and a gated MLP, each between two norms."""

    norm_offset = 1.0

    def __init__(self, loader: layers.LayerLoader, name: str, index: int) -> None:
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            layers.RmsNorm(loader, f"{name}.{place}_layernorm", offset=self.norm_offset)
            for place in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        )
        spec = loader.spec
        local = {
            "rope_theta": spec.options["local_theta"],
            "rope_scaling": None,
            "head_dim": spec.options["local_head_dim"],
        }
        self.self_attn = self.attention_class()(
            loader,
            f"{name}.self_attn",
            index,
            qkv_bias=spec.attention_bias,
            output_bias=spec.attention_bias,
            head_norm=True,
            norm_offset=self.norm_offset,
            rope=loader.rope(**local) if spec.caches[index].window else None,
        )
        self.mlp = layers.GatedMlp(loader, f"{name}.mlp", size=self.mlp_size(spec, index), gelu=True)

    def attention_class(self) -> type[layers.Attention]:
        return layers.Attention

    def mlp_size(self, spec: ModelSpec, index: int) -> int:
        return spec.intermediate_size

    def forward(self, step: layers.ForwardContext) -> None:
        self.attend(step)
        step.residual.add(self.after_mlp(step, self.mlp(step, step.residual.normed(self.before_mlp))))

    def attend(self, step: layers.ForwardContext) -> None:
        x = step.residual.normed(self.before_attention)
        step.residual.add(self.after_attention(step, self.self_attn(step, x)))


def with_one_rope(config: Config) -> Config:
    """With the full layers' rope as the model's. transformers 5 gives each kind of layer its own."""
    ropes = section(config, "rope_parameters")
    if not ropes.keys() & {"full_attention", "sliding_attention"}:
        return config
    local = {
        "rope_theta": config["rope_local_base_freq"],
        "rope_parameters": section(ropes, "sliding_attention"),
    }
    theta, scaling = read_rope({"max_position_embeddings": config["max_position_embeddings"], **local})
    if scaling:
        raise StartupError(
            "the model's config option rope_parameters.sliding_attention.rope_type is not supported"
        )
    return {**config, "rope_parameters": section(ropes, "full_attention"), "rope_local_base_freq": theta}


def as_gemma(spec: ModelSpec, config: Config, are_full: list[bool]) -> ModelSpec:
    return replace(
        with_windows(spec, config, are_full),
        embedding_gain=spec.hidden_size**0.5,
        logit_cap=number(config, "final_logit_softcapping") if "final_logit_softcapping" in config else None,
        options={"local_theta": number(config, "rope_local_base_freq"), "local_head_dim": spec.head_dim},
    )


def _describe(spec: ModelSpec, config: Config) -> ModelSpec:
    spec = as_gemma(spec, config, full_layers(spec, config, size(config, "sliding_window_pattern")))
    return replace(spec, attention_scale=number(config, "query_pre_attn_scalar") ** -0.5)


GEMMA3 = Family(
    "gemma3_text",
    Gemma3Layer,
    _DEFAULTS,
    _describe,
    with_one_rope,
    own_options=("sliding_window", "final_logit_softcapping", "hidden_act"),
    final_norm_offset=1,
    decoder_prefixes=("model", "language_model.model", "model.language_model"),
    unused_prefixes=tuple(f"{root}{tower}." for root in ("", "model.") for tower in _TOWERS),
)
GEMMA3_WITH_TOWER = replace(GEMMA3, model_type="gemma3")
