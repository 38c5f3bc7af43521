"""Causal self-attention with rotary embeddings and grouped KV heads."""

from torch import Tensor

from seriatim.kernels.interface import HeadNorm
from seriatim.workers.distributed.sharding import scaled
from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.loader import LayerLoader, project


class Attention:
    """The q, k, v and o projections under `name`, and attention over layer `index`'s cache and window.

    `head_norm` reads a q_norm and a k_norm for each head, as in Qwen3, and `sinks` reads gpt-oss's.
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
        sinks: bool = False,
        input_size: int | None = None,
    ) -> None:
        spec = loader.spec
        sharding = loader.sharding
        heads = sharding.heads[loader.rank]
        q_width = spec.num_heads * spec.head_dim
        kv_width = spec.num_kv_heads * spec.head_dim
        own_q = scaled(heads, spec.head_dim)
        own_kv = scaled(sharding.kv_heads[loader.rank], spec.head_dim)

        loader.weights.ignore(f"{name}.rotary_emb.inv_freq")
        self.qkv = loader.fused(
            (f"{name}.q_proj", q_width, own_q),
            (f"{name}.k_proj", kv_width, own_kv),
            (f"{name}.v_proj", kv_width, own_kv),
            biased=qkv_bias,
            input_size=input_size,
        )
        self.output = loader.linear(
            f"{name}.o_proj", (spec.hidden_size, q_width), sharding.hidden[loader.rank], output_bias
        )
        self.head_norm = None
        if head_norm:
            query, key = (loader.vector(f"{name}.{part}_norm.weight", spec.head_dim) for part in "qk")
            self.head_norm = HeadNorm(query, key, spec.rms_norm_eps)
        self.sinks = loader.vector(f"{name}.sinks", spec.num_heads, heads) if sinks else None

        self._scale = spec.attention_scale or spec.head_dim**-0.5
        self._window = spec.caches[index].window
        self._place = spec.cache_layout.places[index]
        workspace = loader.workspace
        self._qkv = workspace.buffer("qkv", len(own_q) + 2 * len(own_kv))
        self._queries = workspace.buffer("queries", len(own_q))
        self._attended = workspace.columns(
            "attended", tuple(scaled(h, spec.head_dim) for h in sharding.heads)
        )
        self._result = workspace.columns("attention's result", sharding.hidden)

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        """[tokens, hidden] to the same. It stores the tokens' keys and values on the way."""
        kernels = step.kernels
        metadata = step.metadata[self._place.table]
        cache = step.caches[self._place.tensor]
        qkv = step.rows(self._qkv)
        queries = step.rows(self._queries)
        attended = step.columns(self._attended)
        result = step.columns(self._result)

        project(kernels, x, self.qkv, qkv)
        kernels.rope_and_cache(qkv, self.head_norm, step.rope, metadata, cache, queries)
        kernels.attention(queries, cache, metadata, self._scale, attended.own, self._window, self.sinks)
        kernels.linear(attended.gather(step.ranks), self.output, result.own)
        return result.gather(step.ranks)
