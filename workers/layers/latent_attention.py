"""DeepSeek's multi-head latent attention, over the compressed cache.

A token stores only its rotated key and its latent. Each query is taken into the latent's space, and each
head's mix of latents is expanded afterwards. Prompts go the same way, so they have the bits of decodes.
"""

from functools import partial

import torch
from torch import Tensor

from seriatim.kernels.elementwise import COPY
from seriatim.kernels.interface import Routing
from seriatim.kernels.matrices import Linear, Quantized
from seriatim.kernels.reference.weights import pack, widen
from seriatim.workers.distributed.sharding import scaled, split_evenly
from seriatim.workers.layers.attention import ignore_idle_tensors
from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.loader import LayerLoader
from seriatim.workers.layers.norm import RmsNorm
from seriatim.workers.loader.projections import Projection

_LATENT_EPS = 1e-6  # Whatever the config's is.


class _HeadRouting:
    """Sends row h * tokens + t to head h, so that the experts' kernel gives each head its own matrix."""

    def __init__(self, heads: int, max_tokens: int, device: torch.device) -> None:
        padded = heads + 1 + -(heads + 1) % 4  # So that every row is aligned, and needs no other kernel.
        self._heads = heads
        self._starts = (torch.arange(max_tokens + 1)[:, None] * torch.arange(padded)).to(device, torch.int32)
        self._pairs = torch.arange(max_tokens * heads, dtype=torch.int32).to(device)

    def of(self, count: int) -> Routing:
        pairs = self._pairs[: count * self._heads]
        unread = pairs.view(count, -1)
        return Routing(self._heads, 0, unread, unread, pairs, self._starts[count, : self._heads + 1])


class LatentAttention:
    """The projections under `name`. Every rank makes both latents whole, and has some of the heads."""

    def __init__(self, loader: LayerLoader, name: str, index: int) -> None:
        spec = loader.spec
        options = spec.options
        self._rope, self._plain = spec.head_dim, options["qk_nope_head_dim"]
        self._latent, value = options["kv_lora_rank"], options["v_head_dim"]
        self._is_interleaved = options["rope_interleave"]
        heads = split_evenly(spec.num_heads, loader.num_ranks)
        own = heads[loader.rank]
        self._heads = count = len(own)
        key, query = self._rope + self._latent, self._rope + self._plain
        ignore_idle_tensors(loader, name)
        parts = [(f"{name}.kv_a_proj_with_mqa", key, range(key))]
        self.q_norm = None
        if rank := options["q_lora_rank"]:
            parts.append((f"{name}.q_a_proj", rank, range(rank)))
            self.q_norm = RmsNorm(loader, f"{name}.q_a_layernorm", size=rank, eps=_LATENT_EPS)
        self.compress = loader.dense(*parts, biased=spec.attention_bias)
        q_name = f"{name}.q_b_proj" if rank else f"{name}.q_proj"
        self.q = loader.dense((q_name, spec.num_heads * query, scaled(own, query)), depth=rank)
        self.kv_norm = RmsNorm(loader, f"{name}.kv_a_layernorm", size=self._latent, eps=_LATENT_EPS)
        self.absorb, self.expand = self._split_kv_b(loader, f"{name}.kv_b_proj", own, value)
        hidden = loader.sharding.hidden
        output = (f"{name}.o_proj", spec.hidden_size, hidden[loader.rank])
        self.output = loader.dense(output, biased=spec.attention_bias, depth=spec.num_heads * value)
        self._scale = spec.attention_scale or query**-0.5
        self._place = loader.layout.places[index]
        workspace = loader.workspace
        make = partial(_HeadRouting, count, workspace.max_tokens, loader.kernels.device)
        self._routing = workspace.shared(("heads", count), make)
        self._compressed = workspace.buffer("compressed", key + rank)
        self._q = workspace.buffer("projected", count * query)
        self._qk = workspace.buffer("qkv", (count + 1) * key)
        self._queries = workspace.buffer("queries", count * key)
        self._mixed = workspace.buffer("mixed latents", count * self._latent)
        self._by_head = {
            size: workspace.buffer("by head", size, None, count) for size in (self._plain, self._latent)
        }
        self._from_head = {
            size: workspace.buffer("from head", size, None, count) for size in (self._latent, value)
        }
        self._attended = workspace.columns("attended", tuple(scaled(each, value) for each in heads))
        self._result = workspace.columns("attention's result", hidden)

    def _split_kv_b(self, loader: LayerLoader, name: str, own: range, value: int) -> tuple[Linear, Linear]:
        """The first is read transposed, across its groups of scales, so both are held dequantised."""
        each = self._plain + value
        weight, _ = loader.read(name, (loader.spec.num_heads * each, self._latent), scaled(own, each))
        dtype = getattr(torch, loader.config.dtype)
        whole = widen(pack(weight)).to(dtype) if isinstance(weight, Quantized) else weight[:]
        heads = whole.view(len(own), each, self._latent).unbind()
        absorb = loader.keeper.stack((Projection(head[: self._plain].T) for head in heads), len(own))
        return absorb, loader.keeper.stack((Projection(head[self._plain :]) for head in heads), len(own))

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        """[tokens, hidden] to the same. It stores the tokens' latents on the way."""
        kernels = step.kernels
        count, rope, latent = self._heads, self._rope, self._latent
        self.compress(step, x, compressed := step.rows(self._compressed))
        source = self.q_norm(step, compressed[:, latent + rope :]) if self.q_norm else x
        self.q(step, source, projected := step.rows(self._q))
        q = projected.unflatten(1, (count, -1))
        qk = step.rows(self._qk)
        heads = qk.unflatten(1, (count + 1, -1))  # Each is what is rotated, and then a latent.
        self._per_head(step, q[..., : self._plain], self.absorb, heads[:, :count, rope:])
        self._place_pairs(step, q[..., self._plain :], heads[:, :count])
        self._place_pairs(step, compressed[:, None, latent : latent + rope], heads[:, count:])
        kernels.rms_norm(compressed[:, :latent], self.kv_norm.weight, _LATENT_EPS, heads[:, count, rope:])
        metadata = step.metadata[self._place.table]
        cache = step.caches[self._place.tensor]
        kernels.rope_and_cache(qk, None, step.rope, metadata, cache, queries := step.rows(self._queries))
        kernels.attention(queries, cache, metadata, self._scale, mixed := step.rows(self._mixed))
        attended = step.columns(self._attended)
        result = step.columns(self._result)
        self._per_head(
            step, mixed.unflatten(1, (count, -1)), self.expand, attended.own.unflatten(1, (count, -1))
        )
        self.output(step, attended.gather(step.ranks), result.own)
        return result.gather(step.ranks)

    def _place_pairs(self, step: ForwardContext, pairs: Tensor, heads: Tensor) -> None:
        """With every pair's first element before every second one, as the rope's kernel takes them."""
        half = self._rope // 2
        halves = (
            (pairs[..., ::2], pairs[..., 1::2])
            if self._is_interleaved
            else (pairs[..., :half], pairs[..., half:])
        )
        for first, values in zip((0, half), halves, strict=True):
            step.kernels.elementwise(COPY, values, None, heads[..., first : first + half])

    def _per_head(self, step: ForwardContext, x: Tensor, weights: Linear, out: Tensor) -> None:
        """[tokens, heads, in] to [tokens, heads, out]."""
        inputs = step.rows(self._by_head[x.shape[2]], self._heads)
        outputs = step.rows(self._from_head[out.shape[2]], self._heads)
        step.kernels.elementwise(COPY, x, None, inputs.unflatten(0, (self._heads, -1)).transpose(0, 1))
        step.kernels.expert_linear(inputs, weights, self._routing.of(len(x)), None, outputs)
        step.kernels.elementwise(COPY, outputs.unflatten(0, (self._heads, -1)).transpose(0, 1), None, out)
