"""One rank's share of a decoder's weights, read under their published names."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from seriatim.kernels.interface import HeadNorm, Kernels, Linear
from seriatim.kernels.matrices import FourBit, Matrix, in_chunks
from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.distributed.sharding import Sharding, scaled
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.experts import LAYOUTS
from seriatim.workers.loader.projections import Projection, fuse, read_projection
from seriatim.workers.loader.reader import Weights

# Projections of one input, with their outputs side by side. They are a single one wherever they can be fused.
Fused = tuple[Linear, ...]


@dataclass(frozen=True)
class Mlp:
    gate_up: Fused  # A single one is packed for `gated_linear`.
    down: Linear


@dataclass(frozen=True)
class Experts:
    router: Linear  # Whole on every rank.
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Fused
    head_norm: HeadNorm | None
    sinks: Tensor | None
    output: Linear
    mlp_norm: Tensor
    mlp: Mlp | Experts


@dataclass(frozen=True)
class Parameters:
    embedding: Linear
    layers: tuple[Layer, ...]
    norm: Tensor
    lm_head: Linear

    @property
    def are_fused(self) -> bool:
        dense = (layer.mlp.gate_up for layer in self.layers if isinstance(layer.mlp, Mlp))
        return all(len(parts) == 1 for parts in (*dense, *(layer.qkv for layer in self.layers)))

    def linears(self) -> tuple[list[Linear], list[Linear]]:
        """Every lone weight, and every stack of experts."""
        lone, stacks = [self.embedding, self.lm_head], list[Linear]()
        for layer in self.layers:
            lone += [*layer.qkv, layer.output]
            if isinstance(mlp := layer.mlp, Experts):
                lone.append(mlp.router)
                stacks += [mlp.gate_up, mlp.down]
            else:
                lone += [*mlp.gate_up, mlp.down]
        return lone, stacks


def load_parameters(
    weights: Weights, spec: ModelSpec, sharding: Sharding, rank: int, kernels: Kernels
) -> Parameters:
    root = "model"
    if vision := spec.vision:
        weights.ignore_under(vision.tower_prefixes)
        known = vision.decoder_prefixes
        root = next((prefix for prefix in known if weights.has(f"{prefix}.norm.weight")), known[0])
    loader = _Loader(weights, root, spec, sharding, rank, kernels)
    embedding, lm_head = loader.tables()
    layers = tuple(map(loader.layer, range(spec.num_layers)))
    norm = loader.vector(f"{root}.norm.weight", spec.hidden_size)
    weights.check_nothing_left()
    return Parameters(embedding, layers, norm, lm_head)


def _equal(a: Matrix, b: Matrix) -> bool:
    if isinstance(a, FourBit) or isinstance(b, FourBit):
        return False
    return all(torch.equal(rows, b[first : first + len(rows)]) for first, rows in in_chunks(a))


@dataclass(frozen=True)
class _Loader:
    weights: Weights
    root: str
    spec: ModelSpec
    sharding: Sharding
    rank: int
    kernels: Kernels

    def vector(self, name: str, size: int, own: range | None = None) -> Tensor:
        own = own or range(size)
        return self.weights.take(name, (size,))[own.start : own.stop].to(self.kernels.device, torch.float32)

    def read(self, name: str, shape: tuple[int, int], own: range, biased: bool = False) -> Projection:
        return read_projection(self.weights, self.spec.quantization, name, shape, own, biased)

    def linear(self, name: str, shape: tuple[int, int], own: range, biased: bool) -> Linear:
        return self.kernels.pack_linear(*self.read(name, shape, own, biased))

    def fused(self, biased: bool, *parts: tuple[str, int, range], is_gated: bool = False) -> Fused:
        """Each part is given by its name, its full width and the outputs that this rank owns."""
        read = fuse(
            [self.read(name, (width, self.spec.hidden_size), own, biased) for name, width, own in parts]
        )
        pack = self.kernels.pack_gate_up if is_gated and len(read) == 1 else self.kernels.pack_linear
        return tuple(pack(*projection) for projection in read)

    def tables(self) -> tuple[Linear, Linear]:
        shape, own = (self.spec.vocab_size, self.spec.hidden_size), self.sharding.vocab[self.rank]
        rows, _ = read_projection(self.weights, None, f"{self.root}.embed_tokens", shape, own, False)
        embedding, tied = self.kernels.pack_linear(rows), self.spec.tied_embeddings
        if tied and not (self.weights.has("lm_head.weight") or self.weights.has("lm_head.qweight")):
            return embedding, embedding
        # As in transformers, a stored head that differs is used even if the config says that it is tied.
        head, _ = self.read("lm_head", shape, own)
        return embedding, embedding if tied and _equal(head, rows) else self.kernels.pack_linear(head)

    def layer(self, index: int) -> Layer:
        spec, sharding, rank, prefix = self.spec, self.sharding, self.rank, f"{self.root}.layers.{index}"
        attention, hidden, heads = f"{prefix}.self_attn", spec.hidden_size, sharding.heads[rank]
        q_width, kv_width = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
        own_q, own_kv = scaled(heads, spec.head_dim), scaled(sharding.kv_heads[rank], spec.head_dim)
        self.weights.ignore(f"{attention}.rotary_emb.inv_freq")
        head_norm = None
        if spec.head_norm:
            query, key = (self.vector(f"{attention}.{name}_norm.weight", spec.head_dim) for name in "qk")
            head_norm = HeadNorm(query, key, spec.rms_norm_eps)
        key_value = [(f"{attention}.{name}_proj", kv_width, own_kv) for name in "kv"]
        experts = spec.experts_of(index)
        return Layer(
            attention_norm=self.vector(f"{prefix}.input_layernorm.weight", hidden),
            qkv=self.fused(spec.qkv_bias, (f"{attention}.q_proj", q_width, own_q), *key_value),
            head_norm=head_norm,
            sinks=self.vector(f"{attention}.sinks", spec.num_heads, heads) if spec.sinks else None,
            output=self.linear(
                f"{attention}.o_proj", (hidden, q_width), sharding.hidden[rank], spec.output_bias
            ),
            mlp_norm=self.vector(f"{prefix}.post_attention_layernorm.weight", hidden),
            mlp=self.experts(prefix, experts) if experts else self.mlp(f"{prefix}.mlp"),
        )

    def mlp(self, name: str) -> Mlp:
        hidden, inner, biased = self.spec.hidden_size, self.spec.intermediate_size, self.spec.mlp_bias
        own = self.sharding.intermediate[self.rank]
        parts = [(f"{name}.{part}_proj", inner, own) for part in ("gate", "up")]
        gate_up = self.fused(biased, *parts, is_gated=True)
        down = self.linear(f"{name}.down_proj", (hidden, inner), self.sharding.hidden[self.rank], biased)
        return Mlp(gate_up, down)

    def experts(self, layer: str, experts: ExpertSpec) -> Experts:
        stored, share = (
            LAYOUTS[experts.layout](self.weights, layer, self.spec, experts),
            self.sharding.experts[self.rank],
        )
        for expert in range(experts.count):
            if expert not in share.ids:
                stored.skip(expert)

        def stack(read: Callable[[int, range], Projection], own: range) -> Linear:
            try:
                return self.kernels.pack_experts((read(expert, own) for expert in share.ids), len(share.ids))
            except ValueError as error:
                raise StartupError(f"{layer}: {error}") from None

        shape = (experts.count, self.spec.hidden_size)
        router = self.linear(f"{layer}.{stored.router}", shape, range(experts.count), stored.router_bias)
        return Experts(router, stack(stored.gate_up, share.intermediate), stack(stored.down, share.hidden))
