"""Causal self-attention with rotary embeddings and grouped KV heads."""

from typing import NamedTuple

from torch import Tensor

from seriatim.kernels.interface import HeadNorm, Rope
from seriatim.workers.config.cache import AttentionCache, SharedCache
from seriatim.workers.distributed.sharding import scaled, shard_heads
from seriatim.workers.errors import StartupError
from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.dense import Dense, Part
from seriatim.workers.layers.loader import LayerLoader


class QkvParts(NamedTuple):
    """This rank's outputs of the three projections."""

    q: Part
    k: Part
    v: Part


class Attention:
    """The q, k, v and o projections under `name`, and attention over layer `index`'s cache and window.

    `head_norm` reads a q_norm and a k_norm for each head, as in Qwen3, and `sinks` reads gpt-oss's.
    `attention_variants.py` has subclasses that get their q, k and v in other ways.
    """

    def __init__(
        self,
        loader: LayerLoader,
        name: str,
        index: int,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norm: bool = False,
        norm_offset: float = 0,
        sinks: bool = False,
        rope: Rope | None = None,
        input_size: int | None = None,
    ) -> None:
        spec = loader.spec
        cache = spec.caches[index]
        self._window = cache.window
        self._is_shared = isinstance(cache, SharedCache)
        stored = spec.caches[cache.layer] if isinstance(cache, SharedCache) else cache
        if not isinstance(stored, AttentionCache):
            raise TypeError(f"layer {index} has no cache for attention")
        self._head_dim = head_dim = stored.head_dim
        num_kv_heads = stored.num_kv_heads or spec.num_kv_heads
        heads, kv_heads = shard_heads(spec.num_heads, num_kv_heads, loader.num_ranks)
        q_width = spec.num_heads * head_dim
        q = Part(f"{name}.q_proj", q_width, scaled(heads[loader.rank], head_dim))
        k = Part(f"{name}.k_proj", num_kv_heads * head_dim, scaled(kv_heads[loader.rank], head_dim))
        self._parts = QkvParts(q, k, k._replace(name=f"{name}.v_proj"))
        ignore_idle_tensors(loader, name)
        workspace = loader.workspace
        self._qkv = workspace.buffer("qkv", len(q.own) + (0 if self._is_shared else 2 * len(k.own)))
        self.qkv = self._load_qkv(loader, name, qkv_bias, input_size)
        hidden = loader.sharding.hidden
        output = (f"{name}.o_proj", spec.hidden_size, hidden[loader.rank])
        self.output = loader.dense(output, biased=output_bias, depth=q_width)
        self.head_norm = None
        if head_norm:
            query, key = (
                loader.vector(f"{name}.{part}_norm.weight", head_dim, offset=norm_offset)
                for part in ("qq" if self._is_shared else "qk")
            )
            self.head_norm = HeadNorm(query, key, spec.rms_norm_eps)
        self.sinks = loader.vector(f"{name}.sinks", spec.num_heads, heads[loader.rank]) if sinks else None
        self._rope = rope
        self._scale = spec.attention_scale or head_dim**-0.5
        self._place = loader.layout.places[index]
        self._queries = workspace.buffer("queries", len(q.own))
        self._attended = workspace.columns("attended", tuple(scaled(h, head_dim) for h in heads))
        self._result = workspace.columns("attention's result", hidden)

    def _load_qkv(self, loader: LayerLoader, name: str, biased: bool, depth: int | None) -> Dense:
        return loader.dense(*self._parts, biased=biased, depth=depth)

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        """[tokens, hidden] to the same. It stores the tokens' keys and values on the way."""
        attended = step.columns(self._attended)
        result = step.columns(self._result)
        self._project_and_attend(step, x, step.rows(self._qkv), attended.own)
        self.output(step, attended.gather(step.ranks), result.own)
        return result.gather(step.ranks)

    def _project_and_attend(self, step: ForwardContext, x: Tensor, qkv: Tensor, out: Tensor) -> None:
        self.qkv(step, x, qkv)
        self._attend(step, qkv, out)

    def _attend(self, step: ForwardContext, qkv: Tensor, out: Tensor) -> None:
        metadata = step.metadata[self._place.table]
        cache = step.caches[self._place.tensor]
        queries = step.rows(self._queries)
        step.kernels.rope_and_cache(qkv, self.head_norm, self._rope or step.rope, metadata, cache, queries)
        step.kernels.attention(queries, cache, metadata, self._scale, out, self._window, self.sinks)


def ignore_idle_tensors(loader: LayerLoader, name: str) -> None:
    """An FP8 cache needs no scale, so long as its values stay within the format's range."""
    weights = loader.weights
    weights.ignore(f"{name}.rotary_emb.inv_freq")
    for part in ("q_scale", "prob_scale", "k_zero_point", "v_zero_point", "k_proj.k_bias", "v_proj.v_bias"):
        weights.ignore(f"{name}.{part}")
    for part in ("k_scale", "v_scale", "kv_scale", "k_proj.k_scale", "v_proj.v_scale"):
        weights.ignore(scale := f"{name}.{part}")
        is_read = loader.config.fp8_cache and weights.has(scale)
        if is_read and (largest := float(weights.take(scale, weights.stored_as(scale)[0])[()].max())) > 1:
            raise StartupError(
                f"{scale} is {largest:g}, so an FP8 cache would clip; leave --kv-cache-dtype at auto"
            )
