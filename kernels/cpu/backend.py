"""The kernel interface on the CPU. Activations are float32; weights and the cache keep the model's dtype."""

import platform

import llvmlite
import numba
import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.cpu import (
    attention,
    logprobs,
    router,
    rowwise,
    sampling,
)
from seriatim.kernels.cpu.launcher import (
    NO_MATRIX,
    NO_VECTOR,
    array_of,
    arrays_of,
    stored_array,
    strided_array,
)
from seriatim.kernels.cpu.matmul_calls import MatmulCalls
from seriatim.kernels.cpu.simd import LANES
from seriatim.kernels.interface import (
    AttentionMetadata,
    HeadNorm,
    KVCache,
    Logprobs,
    Rope,
    Routing,
    SamplingState,
    check_masks,
)

_NO_WINDOW = 1 << 40


class CpuKernels(MatmulCalls):
    """The back end for CPUs. Use it on the thread that made it: Numba keeps its thread count per thread."""

    def identity(self) -> dict[str, str]:
        return {
            "device": f"cpu-{platform.machine()}",
            "numba": numba.__version__,
            "llvm": llvmlite.__version__,
        } | ({"instructions": self._matrix_instructions} if self._matrix_instructions else {})

    def new_cache(
        self, num_blocks: int, block_size: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> KVCache:
        if head_dim > attention.MAX_HEAD_DIM:
            raise ValueError(
                f"the CPU kernels take heads up to {attention.MAX_HEAD_DIM} wide, not {head_dim}"
            )
        slots = num_blocks * block_size
        keys = torch.empty(num_kv_heads, -(-slots // LANES), head_dim, LANES, dtype=dtype)
        values = torch.empty(num_kv_heads, slots, head_dim + -head_dim % LANES, dtype=dtype)
        return KVCache(keys, values, num_kv_heads, head_dim, block_size)

    def route(self, logits: Tensor, normalize: bool, out: Routing) -> None:
        self._run(
            router.route,
            array_of(logits),
            normalize,
            out.first_expert,
            *arrays_of(out.ids, out.weights, out.pairs, out.starts),
            *[self._scratch(router.scratch_floats(out.num_experts))[0]],
        )

    def mix_experts(self, outputs: Tensor, routing: Routing, ranges: range, out: Tensor) -> None:
        terms, ids, weights, sums = arrays_of(outputs, routing.ids, routing.weights, out)
        scratch = self._scratch(router.scratch_floats(routing.num_experts))[0]
        self._run(
            router.mix, terms, ids, weights, routing.num_experts, ranges.start, ranges.stop, sums, scratch
        )

    def add_subtrees(self, parts: Tensor, first_ranges: Tensor, out: Tensor) -> None:
        ones = np.ones(len(parts), np.float32)
        scratch = self._scratch(router.scratch_floats(0))[0]
        self._run(router.add_subtrees, array_of(parts), array_of(first_ranges), ones, array_of(out), scratch)

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor, gain: float = 1
    ) -> None:
        added = NO_MATRIX if delta is None else array_of(delta)
        self._run(
            rowwise.add_rms_norm, array_of(residual), added, float(gain), array_of(weight), eps, array_of(out)
        )

    def rope_and_cache(
        self,
        qkv: Tensor,
        norm: HeadNorm | None,
        rope: Rope,
        batch: AttentionMetadata,
        cache: KVCache,
        queries: Tensor,
    ) -> None:
        self._run(
            rowwise.rope_and_cache,
            array_of(qkv),
            array_of(norm.query) if norm else NO_VECTOR,
            array_of(norm.key) if norm else NO_VECTOR,
            norm.eps if norm else 0.0,
            array_of(rope.cos),
            array_of(rope.sin),
            array_of(rope.rows_for(batch)),
            array_of(batch.seq_indices),
            array_of(batch.positions),
            array_of(batch.block_tables),
            cache.block_size,
            stored_array(cache.keys),
            stored_array(cache.values),
            array_of(queries),
        )

    def attention(
        self,
        queries: Tensor,
        cache: KVCache,
        batch: AttentionMetadata,
        scale: float,
        out: Tensor,
        window: int | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        group = queries.shape[1] // cache.head_dim // cache.num_kv_heads
        self._run(
            attention.attention,
            array_of(queries),
            stored_array(cache.keys),
            stored_array(cache.values),
            array_of(batch.seq_indices),
            array_of(batch.positions),
            array_of(batch.query_starts),
            array_of(batch.block_tables),
            cache.block_size,
            scale,
            window or _NO_WINDOW,
            NO_VECTOR if sinks is None else array_of(sinks),
            array_of(out),
            self._scratch(attention.scratch_floats(group, cache.head_dim)),
            self._tickets,
        )

    def silu_and_mul(self, gate_up: Tensor, out: Tensor) -> None:
        self._run(rowwise.silu_and_mul, array_of(gate_up), array_of(out))

    def adjust_logits(
        self, logits: Tensor, seq_indices: Tensor, positions: Tensor, state: SamplingState, out: Tensor
    ) -> None:
        self._run(
            sampling.adjust_logits,
            *arrays_of(logits, seq_indices, positions, state.history, state.prompt_len),
            *arrays_of(state.repetition_penalty, state.frequency_penalty, state.presence_penalty),
            *arrays_of(state.num_biases, state.bias_ids, state.bias_values, out),
            *[self._scratch(logits.shape[1]).view(np.int32)],
        )

    def apply_mask(self, scores: Tensor, rows: Tensor, masks: Tensor, vocab_size: int) -> None:
        check_masks(scores, rows, masks, vocab_size)
        self._run(
            sampling.apply_mask,
            *strided_array(scores),
            scores.shape[1],
            array_of(rows),
            *strided_array(masks),
            vocab_size,
        )

    def sample(
        self,
        scores: Tensor,
        seq_indices: Tensor,
        positions: Tensor,
        state: SamplingState,
        out: Tensor,
        rewrite: bool = False,
    ) -> None:
        self._run(
            sampling.sample,
            rewrite,
            *arrays_of(scores, seq_indices, positions, state.vocab_limit, state.temperature),
            *arrays_of(state.min_p, state.top_k, state.top_p, state.seed, state.choice, out),
            *[self._scratch(sampling.scratch_floats(scores.shape[1]))],
        )

    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: Tensor, out: Logprobs) -> None:
        self._run(
            logprobs.logprobs,
            *arrays_of(logits, tokens, num_top, out.chosen, out.rank, out.top_ids, out.top_values),
        )
