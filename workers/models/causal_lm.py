"""A decoder-only language model on one rank: its buffers, its caches and its forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata, Kernels, KVCache, Rope
from seriatim.kernels.matrices import Linear
from seriatim.kernels.recurrent import RecurrentState
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.base import Work
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.distributed.sharding import shard
from seriatim.workers.distributed.stage import StageShare
from seriatim.workers.layers.buffers import Workspace
from seriatim.workers.layers.context import AdapterRows, ForwardContext
from seriatim.workers.layers.loader import Keeper, LayerLoader
from seriatim.workers.layers.residual import ResidualStream
from seriatim.workers.layers.rope import MultimodalRope, make_rope
from seriatim.workers.loader.reader import Weights
from seriatim.workers.models.decoder import Decoder


class ImageInputs(NamedTuple):
    """What a vision model's pass has beside its tokens."""

    rope_positions: Tensor | None = None  # [tokens, 3], with a multimodal rope.
    rows: Tensor | None = None  # Of the tokens that stand for parts of images,
    embeddings: Tensor | None = None  # and their [rows, the tower's width] embeddings.


NO_IMAGES = ImageInputs()
_RECORDED_PASSES = 16


@dataclass(frozen=True)
class _Unrecorded:
    """Work that torch does between layers.

    It is run anew in every pass, so it is no obstacle to recording.
    """

    work: Work

    def __call__(self) -> None:
        self.work()


class CausalLM:
    """One rank's share of a model, or of one stage.

    Making it loads the weights, and makes every buffer once.
    """

    def __init__(
        self, config: WorkerConfig, weights: Weights, kernels: Kernels, ranks: Communicator, stage: int = 0
    ) -> None:
        spec = config.spec
        tokens = config.max_num_batched_tokens
        self.config = config
        self.kernels = kernels
        self._share = StageShare(config, stage, ranks.rank, ranks.size)
        self.own_layers = self._share.layers
        self.layout = self._share.layout
        self.footprint = self._share.footprint
        self.workspace = Workspace(kernels, ranks.rank, tokens)
        self.num_layers_run = 0  # Or loaded. Another thread reads it, to see that long work is advancing.
        self._ranks = ranks
        self._sharding = shard(spec, ranks.size, config.expert_parallel)
        self.num_heads = len(self._sharding.heads[ranks.rank])
        self.num_kv_heads = len(self._sharding.kv_heads[ranks.rank])
        self._recorded: dict[tuple[int, ...], list[Work]] = {}  # By shape, least recently used first.
        self._decoder: Decoder | None = self.read(weights, Keeper(kernels))
        self._rope = make_rope(spec, config.max_model_len, kernels.device)
        self._mrope: MultimodalRope | None = None
        if spec.vision and (sections := spec.rope_sections):
            self._mrope = MultimodalRope(
                self._rope, sections, tokens, kernels.device, spec.vision.interleaves_rope
            )
        self.residual = self.workspace.buffer("residual", spec.hidden_size, torch.float32)
        self._normed = self.workspace.buffer("normed", spec.hidden_size)
        self._picked = self._normed.new_empty(config.max_logit_rows, spec.hidden_size)
        self._tokens = self.workspace.buffer("tokens", 1, torch.int32).view(-1)
        self._images = NO_IMAGES
        self._kept_inputs: list[tuple[int, Tensor]] = []
        # Whether a pass can be recorded and repeated. The first finds out, but ranks exchange data.
        self.is_repeatable: bool | None = None if ranks.size == 1 else False

    def read(self, weights: Weights, keeper: Keeper, is_between_passes: bool = False) -> Decoder:
        """Modules over this model's buffers, for `use`. Another thread may read them while passes run."""

        def count_layer() -> None:
            self.num_layers_run += 1

        rank = self._ranks.rank
        loader = LayerLoader(weights, self.config, self._sharding, rank, self.workspace, keeper, self.layout)
        return Decoder(loader, self.own_layers, count_layer if is_between_passes else lambda: None)

    def use(self, decoder: Decoder | None) -> None:
        """With None it has no weights."""
        self._decoder = decoder
        self.forget_buffers()

    @property
    def has_weights(self) -> bool:
        return self._decoder is not None

    @property
    def decoder(self) -> Decoder:
        if self._decoder is None:
            raise RuntimeError("the model's weights have been freed")
        return self._decoder

    @property
    def linears(self) -> list[Linear]:
        return self.decoder.keeper.linears

    @property
    def expert_stacks(self) -> list[Linear]:
        return self.decoder.keeper.stacks

    def keep_inputs_of(self, layers: Sequence[int]) -> Tensor:
        """From now on each pass copies those layers' inputs, side by side, to this [tokens, width] buffer."""
        kept = self.residual.new_empty(len(self.residual), len(layers), self.residual.shape[1])
        self._kept_inputs = list(zip(layers, kept.unbind(1), strict=True))
        return kept.flatten(1)

    def new_caches(self, num_blocks: int) -> list[KVCache]:
        shape = (num_blocks, self.config.block_size)
        dtype: torch.dtype = getattr(torch, self.config.cache_dtype)
        return [
            self.kernels.new_cache(*shape, self._share.kv_heads(each), each.head_dim, dtype, each.latent_dim)
            for each in self.layout.tensors
        ]

    def new_states(self, num_slots: int) -> list[RecurrentState]:
        empty = partial(torch.empty, num_slots, dtype=torch.float32, device=self.kernels.device)
        shapes = (each.shapes(self._share.key_heads(each)) for each in self.layout.states)
        return [RecurrentState(empty(*inputs), empty(*matrices)) for inputs, matrices in shapes]

    def forward(
        self,
        tokens: Tensor,
        metadata: Sequence[AttentionMetadata],
        caches: Sequence[KVCache],
        images: ImageInputs = NO_IMAGES,
        states: Sequence[RecurrentState] = (),
        adapters: AdapterRows | None = None,
    ) -> None:
        """[tokens] to [tokens, hidden], which is kept for `logits`. It fills the caches on the way.

        The metadata differ only in their block tables, which are those of the spec's `table_windows`.
        A pipeline's later stages start from `residual`, and all but the last leave their output there.
        """
        count = len(tokens)
        self._images = images
        if embedding := self.decoder.embedding:
            embedding(tokens, self.residual[:count], self._ranks)
            if images.rows is not None and images.embeddings is not None:
                self.residual.index_copy_(0, images.rows, images.embeddings[:, : self.residual.shape[1]])
        if self.config.spec.options.get("reads_tokens"):
            self._tokens[:count].copy_(tokens)
        rope = self._rope
        if self._mrope and images.rope_positions is not None:
            rope = self._mrope.at(images.rope_positions)
        first = metadata[0]
        shape = (count, len(first.query_starts), first.max_decodes, first.max_prompts, adapters is None)
        works = self._recorded.pop(shape, None) or self._works(
            count, rope, metadata, caches, states, adapters
        )
        if self.is_repeatable is None:
            found = [
                work() if isinstance(work, _Unrecorded) else self.kernels.can_repeat(work) for work in works
            ]
            self.is_repeatable = False not in found
            self.num_layers_run += len(self.own_layers)
            return
        if self.is_repeatable:
            self._recorded[shape] = works
            if len(self._recorded) > _RECORDED_PASSES:
                del self._recorded[next(iter(self._recorded))]
        for layer in works[:-1]:
            layer()
            self.num_layers_run += 1
        works[-1]()

    def logits(self, rows: Tensor) -> Tensor:
        """[rows, vocabulary] for at most max_logit_rows rows of the last pass.

        The next call overwrites it.
        """
        if (head := self.decoder.head) is None:
            raise RuntimeError("only a pipeline's last stage has logits")
        picked = self._picked[: len(rows)]
        torch.index_select(self._normed, 0, rows, out=picked)
        return head(picked, self._ranks)

    def forget_buffers(self) -> None:
        """Call it before `forward` is given other caches, or metadata in other tensors."""
        self._recorded.clear()

    def _works(
        self,
        count: int,
        rope: Rope,
        metadata: Sequence[AttentionMetadata],
        caches: Sequence[KVCache],
        states: Sequence[RecurrentState],
        adapters: AdapterRows | None,
    ) -> list[Work]:
        """One for each layer, and one for the last norm."""
        kernels = self.kernels
        spec = self.config.spec
        decoder = self.decoder
        residual = self.residual[:count]
        gains = (spec.residual_gain, spec.embedding_gain)
        stream = ResidualStream(kernels, residual, self._normed[:count], spec.rms_norm_eps, *gains)
        kept = {"tokens": self._tokens[:count]}
        step = ForwardContext(
            kernels, self._ranks, count, stream, rope, metadata, caches, states, adapters, kept
        )
        record = kernels.repeatable if self.is_repeatable else lambda work: work
        num_image_parts = spec.vision.width // spec.hidden_size if spec.vision else 0
        works: list[Work] = []
        for index, layer in zip(self.own_layers, decoder.layers, strict=True):
            if 0 < index < num_image_parts:
                works += [record(stream.flush), _Unrecorded(partial(self._add_images, index))]
            for target in (inputs[:count] for each, inputs in self._kept_inputs if each == index):
                copy = partial(torch.mul, residual, spec.embedding_gain, out=target)
                works += [record(stream.flush), _Unrecorded(copy)]
            works.append(record(partial(layer.forward, step)))
        return [*works, record(partial(stream.normed, decoder.norm) if decoder.head else stream.flush)]

    def _add_images(self, part: int) -> None:
        """Qwen3-VL's tower has more to add after each of the first layers."""
        _, rows, embeddings = self._images
        if rows is not None and embeddings is not None:
            self.residual.index_add_(0, rows, embeddings.unflatten(1, (-1, self.residual.shape[1]))[:, part])
