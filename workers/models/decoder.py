"""The forward pass that every family shares."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata, Kernels, KVCache, Rope
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.base import Work
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.distributed.sharding import Sharding, Split, scaled
from seriatim.workers.layers.buffers import ColumnBuffer
from seriatim.workers.layers.mlp import MlpBlock, project
from seriatim.workers.layers.moe import ExpertBlock
from seriatim.workers.layers.residual import FeedForward, ResidualStream
from seriatim.workers.layers.rope import MultimodalRope, make_rope
from seriatim.workers.models.parameters import Experts, Mlp, Parameters


class ImageInputs(NamedTuple):
    """What a vision model's pass has beside its tokens."""

    rope_positions: Tensor | None = None  # [tokens, 3], with a multimodal rope.
    rows: Tensor | None = None  # Of the tokens that stand for parts of images,
    embeddings: Tensor | None = None  # and their [rows, hidden] embeddings.


NO_IMAGES = ImageInputs()
_KNOWN_PASSES = 16


class Decoder:
    """Every buffer is made once. What `logits` returns is overwritten by its next call."""

    def __init__(
        self, config: WorkerConfig, parameters: Parameters, sharding: Sharding, rank: int, kernels: Kernels
    ) -> None:
        spec = config.spec
        self._parameters, self._kernels = parameters, kernels
        self._rope = make_rope(spec, config.max_model_len, kernels.device)
        self._mrope: MultimodalRope | None = None
        if spec.rope_sections:
            self._mrope = MultimodalRope(
                self._rope, spec.rope_sections, config.max_num_batched_tokens, kernels.device
            )
        self._scale = spec.attention_scale or spec.head_dim**-0.5
        # The residual stream is kept divided by the embedding's gain. A norm sees that only in its epsilon.
        self._eps, self._gain = (
            spec.rms_norm_eps / spec.embedding_gain**2,
            spec.residual_gain / spec.embedding_gain,
        )
        self._last_norm = parameters.norm / spec.logit_divisor
        windows, tables = spec.windows, spec.table_windows
        # Each layer's window, block table and cache.
        self._places = [(each, tables.index(each), windows[:i].count(each)) for i, each in enumerate(windows)]
        self._first_id = sharding.vocab[rank].start
        self._vocab_ends = torch.tensor([part.stop for part in sharding.vocab]).to(
            kernels.device, torch.int32
        )
        tokens, dtype = config.max_num_batched_tokens, kernels.activation_dtype

        def buffer(width: int, rows: int = tokens, dtype: torch.dtype = dtype) -> Tensor:
            return torch.empty(rows, width, dtype=dtype, device=kernels.device)

        def columns(split: Split) -> ColumnBuffer:
            return ColumnBuffer(split, rank, tokens, dtype, kernels.device)

        self._residual, self._normed = buffer(spec.hidden_size, dtype=torch.float32), buffer(spec.hidden_size)
        num_ranks = len(sharding.vocab)
        self._embeddings = buffer(spec.hidden_size, num_ranks * tokens if num_ranks > 1 else 0, torch.float32)
        self._qkv = buffer(sum(part.out_features for part in parameters.layers[0].qkv))
        self._queries = buffer(len(sharding.heads[rank]) * spec.head_dim)
        self._attended = columns(tuple(scaled(part, spec.head_dim) for part in sharding.heads))
        self._delta = columns(sharding.hidden)
        self._blocks: dict[type, MlpBlock | ExpertBlock] = {}
        if any(isinstance(layer.mlp, Mlp) for layer in parameters.layers):
            self._blocks[Mlp] = MlpBlock(sharding, rank, tokens, kernels)
        if spec.experts:
            self._blocks[Experts] = ExpertBlock(spec.experts, sharding, rank, tokens, kernels)
        # Torch moves data between ranks, and between projections that could not be fused.
        self._only_calls_kernels = num_ranks == 1 and parameters.are_fused
        self._known_passes: dict[tuple[int, ...], list[Work]] = {}  # By shape, least recently used first.
        self.num_layers_run = 0  # Another thread reads it, to see that a long pass is advancing.
        self._picked = buffer(spec.hidden_size, config.max_logit_rows)
        self._logits = ColumnBuffer(
            sharding.vocab, rank, config.max_logit_rows, torch.float32, kernels.device
        )

    def forward(
        self,
        tokens: Tensor,
        batches: Sequence[AttentionMetadata],
        caches: Sequence[KVCache],
        ranks: Communicator,
        images: ImageInputs = NO_IMAGES,
    ) -> None:
        """[tokens] to [tokens, hidden], which is kept for `logits`. It fills the caches on the way.

        The batches differ only in their block tables, which are those of the spec's `table_windows`.
        """
        residual = self._residual[: len(tokens)]
        self._embed(tokens, residual, ranks)
        if images.rows is not None and images.embeddings is not None:
            residual.index_copy_(0, images.rows, images.embeddings)
        rope = self._rope
        if self._mrope and images.rope_positions is not None:
            rope = self._mrope.at(images.rope_positions)

        shape = len(tokens), len(batches[0].query_starts), batches[0].max_decodes, batches[0].max_prompts
        if (layers := self._known_passes.pop(shape, None)) is None:
            layers = self._layers(len(tokens), batches, caches, rope, ranks)
        if self._only_calls_kernels:
            self._known_passes[shape] = layers
            if len(self._known_passes) > _KNOWN_PASSES:
                del self._known_passes[next(iter(self._known_passes))]
        for layer in layers:
            layer()
            self.num_layers_run += 1

    def forget_buffers(self) -> None:
        """Call it before `forward` is given other caches, or batches in other tensors."""
        self._known_passes.clear()

    def _layers(
        self,
        count: int,
        batches: Sequence[AttentionMetadata],
        caches: Sequence[KVCache],
        rope: Rope,
        ranks: Communicator,
    ) -> list[Work]:
        kernels, x = self._kernels, self._normed[:count]
        stream = ResidualStream(kernels, self._residual[:count], x, self._eps, self._gain)
        qkv, queries = self._qkv[:count], self._queries[:count]
        attended, delta = self._attended.rows(count), self._delta.rows(count)
        feed_forward: dict[type, FeedForward[Any]] = {
            kind: block.for_pass(stream, delta, ranks) for kind, block in self._blocks.items()
        }
        layers = self._parameters.layers
        norms = [*(layer.attention_norm for layer in layers), self._last_norm]

        def run(index: int) -> None:
            layer, (window, table, shared) = layers[index], self._places[index]
            batch, cache = batches[table], caches[shared]
            if index == 0:
                stream.add(None, norms[0])
            project(kernels, x, layer.qkv, qkv)
            kernels.rope_and_cache(qkv, layer.head_norm, rope, batch, cache, queries)
            kernels.attention(queries, cache, batch, self._scale, attended.own, window, layer.sinks)
            kernels.linear(attended.gather(ranks), layer.output, delta.own)

            stream.add(delta.gather(ranks), layer.mlp_norm)
            feed_forward[type(layer.mlp)](layer.mlp, norms[index + 1])

        works: list[Work] = [partial(run, index) for index in range(len(layers))]
        return list(map(kernels.repeatable, works)) if self._only_calls_kernels else works

    def logits(self, rows: Tensor, ranks: Communicator) -> Tensor:
        """[rows, vocabulary] for at most max_logit_rows rows of the last pass."""
        picked, logits = self._picked[: len(rows)], self._logits.rows(len(rows))
        torch.index_select(self._normed, 0, rows, out=picked)
        self._kernels.linear(picked, self._parameters.lm_head, logits.own)
        return logits.gather(ranks)

    def _embed(self, tokens: Tensor, out: Tensor, ranks: Communicator) -> None:
        """Each rank holds a range of the vocabulary. Its rows are selected, not summed with the zeros."""
        self._kernels.embed(tokens, self._parameters.embedding, self._first_id, out)
        if ranks.size > 1:
            count = len(tokens)
            gathered = self._embeddings[: ranks.size * count]
            ranks.all_gather(out.view(-1), gathered.view(ranks.size, -1))
            owners = torch.bucketize(tokens, self._vocab_ends, right=True)
            rows = owners * count + torch.arange(count, device=self._kernels.device)
            torch.index_select(gathered, 0, rows, out=out)
