"""One rank's share of a decoder's weights, read under their published names."""

from dataclasses import dataclass

import torch
from torch import Tensor

from seriatim.kernels.interface import HeadNorm, Kernels, Linear
from seriatim.workers.models.spec import ModelSpec
from seriatim.workers.sharding import Sharding, scaled
from seriatim.workers.weights.reader import Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    head_norm: HeadNorm | None
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Parameters:
    embedding: Linear
    layers: tuple[Layer, ...]
    norm: Tensor
    lm_head: Linear


def load_parameters(
    reader: Weights, spec: ModelSpec, sharding: Sharding, rank: int, kernels: Kernels
) -> Parameters:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    q_width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    own_q, own_kv = (
        scaled(sharding.heads[rank], spec.head_dim),
        scaled(sharding.kv_heads[rank], spec.head_dim),
    )
    own_hidden, own_inner = sharding.hidden[rank], sharding.intermediate[rank]

    def vector(name: str, size: int) -> Tensor:
        return reader.read(f"{name}.weight", (size,)).to(kernels.device, torch.float32)

    def linear(inputs: int, bias: bool, *parts: tuple[str, int, range]) -> Linear:
        """Fuse projections, each given by its name, its full width and the outputs this rank owns."""
        weights = [reader.read(f"{name}.weight", (width, inputs), own) for name, width, own in parts]
        biases = [reader.read(f"{name}.bias", (width,), own) for name, width, own in parts if bias]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return kernels.pack_linear(weight, torch.cat(biases) if bias else None)

    def layer(prefix: str) -> Layer:
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        reader.ignore(f"{attention}.rotary_emb.inv_freq")
        head_norm = None
        if spec.head_norm:
            query, key = (vector(f"{attention}.{name}_norm", spec.head_dim) for name in "qk")
            head_norm = HeadNorm(query, key, spec.rms_norm_eps)
        key_value = [(f"{attention}.{name}_proj", kv_width, own_kv) for name in "kv"]
        gate_up = [(f"{mlp}.{name}_proj", inner, own_inner) for name in ("gate", "up")]
        return Layer(
            attention_norm=vector(f"{prefix}.input_layernorm", hidden),
            qkv=linear(hidden, spec.qkv_bias, (f"{attention}.q_proj", q_width, own_q), *key_value),
            head_norm=head_norm,
            output=linear(q_width, spec.output_bias, (f"{attention}.o_proj", hidden, own_hidden)),
            mlp_norm=vector(f"{prefix}.post_attention_layernorm", hidden),
            gate_up=linear(hidden, spec.mlp_bias, *gate_up),
            down=linear(inner, spec.mlp_bias, (f"{mlp}.down_proj", hidden, own_hidden)),
        )

    def table(name: str) -> Linear:
        return linear(hidden, False, (name, spec.vocab_size, sharding.vocab[rank]))

    embedding = table("model.embed_tokens")
    lm_head = embedding
    if not spec.tied_embeddings or reader.has("lm_head.weight"):
        # As in transformers, a stored head that differs is used even if the config says that it is tied.
        stored = table("lm_head")
        lm_head = (
            embedding if spec.tied_embeddings and torch.equal(stored.packed, embedding.packed) else stored
        )
    layers = tuple(layer(f"model.layers.{index}") for index in range(spec.num_layers))
    norm = vector("model.norm", hidden)
    reader.check_nothing_left()
    return Parameters(embedding, layers, norm, lm_head)
