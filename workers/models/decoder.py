"""The forward pass that the dense families share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from seriatim.kernels.interface import Batch, Kernels, KVCache
from seriatim.workers.collectives import Communicator
from seriatim.workers.config import WorkerConfig
from seriatim.workers.models.activations import ColumnBuffer
from seriatim.workers.models.parameters import Parameters
from seriatim.workers.models.rope import make_rope
from seriatim.workers.sharding import Sharding, Split, scaled


class Decoder:
    """Every buffer is made once. What `logits` returns is overwritten by its next call."""

    def __init__(
        self, config: WorkerConfig, parameters: Parameters, sharding: Sharding, rank: int, kernels: Kernels
    ) -> None:
        self._spec = spec = config.spec
        self._parameters, self._kernels = parameters, kernels
        self._rope = make_rope(spec, config.max_model_len, kernels.device)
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
        self._qkv = buffer(parameters.layers[0].qkv.out_features)
        self._queries = buffer(len(sharding.heads[rank]) * spec.head_dim)
        self._gate_up = buffer(parameters.layers[0].gate_up.out_features)
        self._attended = columns(tuple(scaled(part, spec.head_dim) for part in sharding.heads))
        self._activated = columns(sharding.intermediate)
        self._delta = columns(sharding.hidden)
        self._picked = buffer(spec.hidden_size, config.max_num_seqs)
        self._logits = ColumnBuffer(sharding.vocab, rank, config.max_num_seqs, torch.float32, kernels.device)

    def forward(self, tokens: Tensor, batch: Batch, caches: Sequence[KVCache], ranks: Communicator) -> None:
        """[tokens] to [tokens, hidden], which is kept for `logits`. It fills the caches on the way."""
        kernels, eps, count = self._kernels, self._spec.rms_norm_eps, len(tokens)
        residual, x = self._residual[:count], self._normed[:count]
        qkv, queries, gate_up = self._qkv[:count], self._queries[:count], self._gate_up[:count]
        attended, activated = self._attended.rows(count), self._activated.rows(count)
        delta = self._delta.rows(count)

        self._embed(tokens, residual, ranks)
        pending = None  # The last block's output, which the next norm adds to the residual.
        for layer, cache in zip(self._parameters.layers, caches, strict=True):
            kernels.add_rms_norm(residual, pending, layer.attention_norm, eps, x)
            kernels.linear(x, layer.qkv, qkv)
            kernels.rope_and_cache(qkv, layer.head_norm, self._rope, batch, cache, queries)
            kernels.attention(queries, cache, batch, self._spec.head_dim**-0.5, attended.own)
            kernels.linear(attended.gather(ranks), layer.output, delta.own)

            kernels.add_rms_norm(residual, delta.gather(ranks), layer.mlp_norm, eps, x)
            kernels.linear(x, layer.gate_up, gate_up)
            kernels.silu_and_mul(gate_up, activated.own)
            kernels.linear(activated.gather(ranks), layer.down, delta.own)
            pending = delta.gather(ranks)
        kernels.add_rms_norm(residual, pending, self._parameters.norm, eps, x)

    def logits(self, rows: Tensor, ranks: Communicator) -> Tensor:
        """[rows, vocabulary] for at most max_num_seqs rows of the last pass."""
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
