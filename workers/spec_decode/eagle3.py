"""Drafts from an EAGLE-3 head: one decoder layer that reads three of the target's hidden states.

Its input at a position is that position's token, and the target's states from the position before. Further
into a draft, its own last output stands in for those.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata
from seriatim.workers import layers
from seriatim.workers.config.worker import Speculation
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.distributed.sharding import shard
from seriatim.workers.errors import StartupError
from seriatim.workers.layers.buffers import Workspace
from seriatim.workers.layers.loader import Keeper
from seriatim.workers.layers.residual import ResidualStream
from seriatim.workers.layers.rope import make_rope
from seriatim.workers.spec_decode.model_proposer import Feed, ModelProposer, Slot
from seriatim.workers.spec_decode.proposer import Target


class Eagle3Proposer(ModelProposer):
    """It has no states for a prefix that came from the cache, so there it starts after that prefix."""

    def __init__(self, speculation: Speculation, target: Target) -> None:
        super().__init__(speculation, target)
        config = self._config
        spec = config.spec
        kernels = self._kernels
        hidden = spec.hidden_size
        workspace = Workspace(kernels, 0, config.max_num_batched_tokens)
        loader = layers.LayerLoader(self._weights, config, shard(spec, 1), 0, workspace, Keeper(kernels))
        self._states = target.model.keep_inputs_of(spec.options["aux_layers"])
        self._load(loader)
        self._rope = make_rope(spec, self._context, kernels.device)
        dtype = getattr(torch, config.dtype)
        self._cache = kernels.new_cache(
            self._num_blocks, config.block_size, spec.num_kv_heads, spec.head_dim, dtype
        )
        self._features = torch.empty(
            config.max_num_seqs, self._context, hidden, dtype=kernels.activation_dtype, device=kernels.device
        )
        self._outputs = torch.empty(config.max_num_seqs, hidden, device=kernels.device)  # Each slot's last.
        self._residual = loader.workspace.buffer("residual", hidden, torch.float32)
        self._normed = loader.workspace.buffer("normed", hidden)

    def _load(self, loader: layers.LayerLoader) -> None:
        weights = self._weights
        spec = loader.spec
        hidden = spec.hidden_size
        name = "midlayer" if weights.has("midlayer.hidden_norm.weight") else "layers.0"
        self._fc = loader.linear("fc", (hidden, self._states.shape[1]), range(hidden))
        self._token_norm = layers.RmsNorm(loader, f"{name}.input_layernorm")
        self._hidden_norm = layers.RmsNorm(loader, f"{name}.hidden_norm")
        bias = spec.attention_bias
        self._attention = layers.Attention(
            loader, f"{name}.self_attn", 0, qkv_bias=bias, output_bias=bias, input_size=2 * hidden
        )
        self._mlp_norm = layers.RmsNorm(loader, f"{name}.post_attention_layernorm")
        self._mlp = layers.GatedMlp(loader, f"{name}.mlp")
        self._norm = layers.RmsNorm(loader, "norm")
        count = spec.options["draft_vocab_size"]
        self._lm_head = loader.linear("lm_head", (count, hidden), range(count))
        ids = torch.arange(count) + (
            weights.take("d2t", (count,), torch.int64)[:] if weights.has("d2t") else 0
        )
        if not 0 <= ids.min() <= ids.max() < self._scores.shape[1]:
            raise StartupError("the EAGLE-3 head's d2t names tokens that the model does not have")
        self._ids = ids.to(self._kernels.device)
        self._embedding = None
        if weights.has("embed_tokens.weight"):
            self._embedding = loader.linear("embed_tokens", (spec.vocab_size, hidden), range(spec.vocab_size))
        elif hidden != self._target.model.config.spec.hidden_size:
            raise StartupError("the EAGLE-3 head has no embed_tokens, and another width than the model")
        weights.ignore("t2d")
        weights.check_nothing_left()

    def observe(self, spans: Sequence[tuple[int, int, int]]) -> None:
        if len(spans) > self._config.max_num_seqs:
            return
        in_use = {seq_index for seq_index, _, _ in spans}
        end = 0
        for seq_index, start, stop in spans:
            end += stop - start
            if (slot := self._slot_of(seq_index, in_use)) is None:
                continue
            start = max(start, stop - self._context // 2)
            self._make_room(slot, start, stop)
            slot.num_features = stop + 1 - slot.first
            states = self._states[end - (stop - start) : end].to(self._kernels.activation_dtype)
            self._kernels.linear(
                states, self._fc, self._features[slot.index, start + 1 - slot.first : slot.num_features]
            )

    def _make_room(self, slot: Slot, start: int, stop: int) -> None:
        """For the states of those positions. After a gap, or when the slot is full, it starts again."""
        place = start + 1 - slot.first
        is_continued = 0 <= place <= slot.num_features and slot.num_features > 0
        if is_continued and stop + 1 - slot.first <= self._context:
            del slot.inputs[place:]
            return
        num_kept = min(place, self._context // 4) if is_continued else 0
        own = self._features[slot.index]
        own[:num_kept] = own[place - num_kept : place].clone() if num_kept else 0
        slot.first = start + 1 - num_kept
        slot.inputs = []

    def _valid_inputs(self, slot: Slot, tokens: list[int]) -> int | None:
        count = len(tokens) - slot.first
        return min(len(slot.inputs), count - 1) if 0 < count <= slot.num_features else None

    def _forward(
        self, feeds: list[Feed], tokens: Tensor, metadata: list[AttentionMetadata], step: int
    ) -> None:
        kernels = self._kernels
        spec = self._config.spec
        residual = self._residual[: len(tokens)]
        embedded = torch.empty_like(residual)
        if self._embedding is None:
            self._embed_as_the_target(tokens, embedded)
        else:
            kernels.embed(tokens, self._embedding, 0, embedded)
        if step:
            residual.copy_(self._outputs.index_select(0, metadata[0].seq_indices))
        else:
            residual.copy_(
                torch.cat(
                    [self._features[slot.index, start : start + len(own)] for slot, start, own in feeds]
                )
            )

        stream = ResidualStream(kernels, residual, self._normed[: len(tokens)], spec.rms_norm_eps, 1.0)
        context = layers.ForwardContext(
            kernels, SingleRank(), len(tokens), stream, self._rope, metadata, [self._cache]
        )
        normed = stream.normed(self._hidden_norm)
        both = torch.cat([self._token_norm(context, embedded.to(normed.dtype)), normed], 1)
        if spec.options["norm_before_residual"]:
            residual.copy_(normed)
        stream.add(self._attention(context, both))
        stream.add(self._mlp(context, stream.normed(self._mlp_norm)))
        stream.normed(self._norm)

    def _embed_as_the_target(self, tokens: Tensor, out: Tensor) -> None:
        """Its buffers hold no more than its own token budget."""
        model = self._target.model
        most = model.config.max_num_batched_tokens
        for some, rows in zip(tokens.split(most), out.split(most), strict=True):
            if embedding := model.decoder.embedding:
                embedding(some, rows, self._target.ranks)

    def _score(self, rows: Tensor, out: Tensor) -> None:
        slots = self._integers[0].index_select(0, rows).long()
        self._outputs.index_copy_(0, slots, self._residual.index_select(0, rows))
        logits = out.new_empty(len(rows), len(self._ids))
        self._kernels.linear(self._normed.index_select(0, rows), self._lm_head, logits)
        out.fill_(float("-inf")).index_copy_(1, self._ids, logits)
