"""A decoder-only language model on one rank: the embedding, a family's layers, the last norm and logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata, Kernels, KVCache, Rope
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.base import Work
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.distributed.sharding import shard
from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.embedding import VocabularyTables
from seriatim.workers.layers.loader import LayerLoader
from seriatim.workers.layers.norm import RmsNorm
from seriatim.workers.layers.residual import ResidualStream
from seriatim.workers.layers.rope import MultimodalRope, make_rope
from seriatim.workers.loader.reader import Weights
from seriatim.workers.models.registry import family_of


class ImageInputs(NamedTuple):
    """What a vision model's pass has beside its tokens."""

    rope_positions: Tensor | None = None  # [tokens, 3], with a multimodal rope.
    rows: Tensor | None = None  # Of the tokens that stand for parts of images,
    embeddings: Tensor | None = None  # and their [rows, hidden] embeddings.


NO_IMAGES = ImageInputs()
_RECORDED_PASSES = 16


def _decoder_prefix(weights: Weights, spec: ModelSpec) -> str:
    if spec.vision is None:
        return "model"
    weights.ignore_under(spec.vision.tower_prefixes)
    known = spec.vision.decoder_prefixes
    return next((prefix for prefix in known if weights.has(f"{prefix}.norm.weight")), known[0])


@dataclass(frozen=True)
class _Copy:
    source: Tensor
    gain: float
    target: Tensor

    def __call__(self) -> None:
        torch.mul(self.source, self.gain, out=self.target)


class CausalLM:
    """One rank's share of a model. Making it loads the weights, and makes every buffer once."""

    def __init__(self, config: WorkerConfig, weights: Weights, kernels: Kernels, ranks: Communicator) -> None:
        spec = config.spec
        tokens = config.max_num_batched_tokens
        sharding = shard(spec, ranks.size, config.expert_parallel)
        self.config = config
        self.kernels = kernels
        self.num_heads = len(sharding.heads[ranks.rank])
        self.num_kv_heads = len(sharding.kv_heads[ranks.rank])
        self.num_layers_run = 0  # Another thread reads it, to see that a long pass is advancing.
        self._ranks = ranks

        root = _decoder_prefix(weights, spec)
        loader = LayerLoader(weights, spec, sharding, ranks.rank, kernels, tokens)
        make_layer = family_of(spec.architecture).layer
        self.tables = VocabularyTables(loader, f"{root}.embed_tokens", config.max_logit_rows)
        self.layers = [
            make_layer(loader, f"{root}.layers.{index}", index) for index in range(spec.num_layers)
        ]
        self.norm = RmsNorm(loader, f"{root}.norm")
        self.norm.weight = self.norm.weight / spec.logit_divisor
        weights.check_nothing_left()
        self.linears = loader.linears
        self.expert_stacks = loader.expert_stacks

        self._rope = make_rope(spec, config.max_model_len, kernels.device)
        self._mrope: MultimodalRope | None = None
        if spec.rope_sections:
            self._mrope = MultimodalRope(self._rope, spec.rope_sections, tokens, kernels.device)
        # The residual stream is kept divided by the embedding's gain. A norm sees that only in its epsilon.
        self._eps = spec.rms_norm_eps / spec.embedding_gain**2
        self._gain = spec.residual_gain / spec.embedding_gain
        self._residual = loader.workspace.buffer("residual", spec.hidden_size, torch.float32)
        self._normed = loader.workspace.buffer("normed", spec.hidden_size)
        self._picked = self._normed.new_empty(config.max_logit_rows, spec.hidden_size)

        self._kept_inputs: list[tuple[int, Tensor]] = []
        # Whether a pass can be recorded and repeated. The first finds out, but ranks exchange data.
        self.is_repeatable: bool | None = None if ranks.size == 1 else False
        self._recorded: dict[tuple[int, ...], list[Work]] = {}  # By shape, least recently used first.

    def keep_inputs_of(self, layers: Sequence[int]) -> Tensor:
        """From now on each pass copies those layers' inputs, side by side, to this [tokens, width] buffer."""
        kept = self._residual.new_empty(len(self._residual), len(layers), self._residual.shape[1])
        self._kept_inputs = list(zip(layers, kept.unbind(1), strict=True))
        return kept.flatten(1)

    def new_caches(self, num_blocks: int) -> list[KVCache]:
        config = self.config
        shape = (num_blocks, config.block_size, self.num_kv_heads)
        dtype: torch.dtype = getattr(torch, config.dtype)
        return [each.allocate(self.kernels, *shape, dtype) for each in config.spec.cache_layout.tensors]

    def forward(
        self,
        tokens: Tensor,
        metadata: Sequence[AttentionMetadata],
        caches: Sequence[KVCache],
        images: ImageInputs = NO_IMAGES,
    ) -> None:
        """[tokens] to [tokens, hidden], which is kept for `logits`. It fills the caches on the way.

        The metadata differ only in their block tables, which are those of the spec's `table_windows`.
        """
        residual = self._residual[: len(tokens)]
        self.tables.embed(tokens, residual, self._ranks)
        if images.rows is not None and images.embeddings is not None:
            residual.index_copy_(0, images.rows, images.embeddings)
        rope = self._rope
        if self._mrope and images.rope_positions is not None:
            rope = self._mrope.at(images.rope_positions)

        first = metadata[0]
        shape = (len(tokens), len(first.query_starts), first.max_decodes, first.max_prompts)
        works = self._recorded.pop(shape, None) or self._works(len(tokens), metadata, caches, rope)
        if self.is_repeatable is None:
            # A copy of a layer's input is never recorded, so it is no obstacle.
            found = [work() if isinstance(work, _Copy) else self.kernels.can_repeat(work) for work in works]
            self.is_repeatable = False not in found
            self.num_layers_run += len(self.layers)
            return
        if self.is_repeatable:
            self._recorded[shape] = works
            if len(self._recorded) > _RECORDED_PASSES:
                del self._recorded[next(iter(self._recorded))]
        self._run(works)

    def logits(self, rows: Tensor) -> Tensor:
        """[rows, vocabulary] for at most max_logit_rows rows of the last pass.

        The next call overwrites it.
        """
        picked = self._picked[: len(rows)]
        torch.index_select(self._normed, 0, rows, out=picked)
        return self.tables.logits(picked, self._ranks)

    def forget_buffers(self) -> None:
        """Call it before `forward` is given other caches, or metadata in other tensors."""
        self._recorded.clear()

    def _works(
        self, count: int, metadata: Sequence[AttentionMetadata], caches: Sequence[KVCache], rope: Rope
    ) -> list[Work]:
        """One for each layer, and one for the last norm."""
        kernels = self.kernels
        stream = ResidualStream(kernels, self._residual[:count], self._normed[:count], self._eps, self._gain)
        step = ForwardContext(kernels, self._ranks, count, stream, rope, metadata, caches)
        record = kernels.repeatable if self.is_repeatable else lambda work: work
        works: list[Work] = []
        for index, layer in enumerate(self.layers):
            for target in (kept[:count] for each, kept in self._kept_inputs if each == index):
                works.append(record(partial(stream.normed, self.norm)))  # For the addition that it makes.
                works.append(_Copy(self._residual[:count], self.config.spec.embedding_gain, target))
            works.append(record(partial(layer.forward, step)))
        return [*works, record(partial(stream.normed, self.norm))]

    def _run(self, works: list[Work]) -> None:
        for layer in works[:-1]:
            layer()
            self.num_layers_run += 1
        works[-1]()
