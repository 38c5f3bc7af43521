"""The kernel interface on the CPU. Activations are float32; weights and the cache keep the model's dtype."""

import platform

import llvmlite
import numba
import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.cpu import (
    attention,
    elementwise,
    logprobs,
    lora,
    recurrent,
    router,
    rowwise,
    sampling,
)
from seriatim.kernels.cpu.arena import Arena
from seriatim.kernels.cpu.jit import Array
from seriatim.kernels.cpu.launcher import (
    NO_MATRIX,
    NO_VECTOR,
    array_of,
    arrays_of,
    spanned_array,
    stored_array,
    strided_array,
)
from seriatim.kernels.cpu.matmul_calls import MatmulCalls
from seriatim.kernels.cpu.simd import LANES
from seriatim.kernels.elementwise import Elementwise, in_groups
from seriatim.kernels.interface import (
    AttentionMetadata,
    HeadNorm,
    KVCache,
    Logprobs,
    Rope,
    Routing,
    SamplingState,
    Scoring,
    check_masks,
)
from seriatim.kernels.lora import Groups, Lora, check_lora
from seriatim.kernels.recurrent import DeltaWeights, RecurrentState

_NO_WINDOW = 1 << 40


def _layout(views: list[Tensor]) -> Array:
    return np.array([views[0].shape, *(view.stride() for view in views)], np.int64)


class CpuKernels(MatmulCalls):
    """The back end for CPUs. Use it on the thread that made it: Numba keeps its thread count per thread."""

    _convolved = NO_VECTOR

    def identity(self) -> dict[str, str]:
        return {
            "device": f"cpu-{platform.machine()}",
            "numba": numba.__version__,
            "llvm": llvmlite.__version__,
        } | ({"instructions": self._matrix_instructions} if self._matrix_instructions else {})

    def forget_weights(self) -> None:
        self._arena = Arena()

    def new_cache(
        self,
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        latent_dim: int = 0,
    ) -> KVCache:
        if head_dim > attention.MAX_HEAD_DIM:
            raise ValueError(
                f"the CPU kernels take heads up to {attention.MAX_HEAD_DIM} wide, not {head_dim}"
            )
        slots = num_blocks * block_size
        keys = torch.empty(num_kv_heads, -(-slots // LANES), head_dim, LANES, dtype=dtype)
        shape = (0, latent_dim) if latent_dim else (slots, head_dim + -head_dim % LANES)
        values = torch.empty(num_kv_heads, *shape, dtype=dtype)
        return KVCache(keys, values, num_kv_heads, head_dim, block_size, latent_dim)

    def elementwise(self, operation: Elementwise, a: Tensor, b: Tensor | None, out: Tensor) -> None:
        views = in_groups(out, a, a if b is None else b)
        target, *operands = map(spanned_array, views)
        numbers = np.array(operation.numbers, np.float32)
        self._run(elementwise.elementwise, int(operation.kind), numbers, _layout(views), *operands, target)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        views = in_groups(out, x)
        target, source = map(spanned_array, views)
        self._run(elementwise.rms_norm, _layout(views), source, array_of(weight), eps, target)

    def gated_delta(
        self,
        x: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        batch: AttentionMetadata,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        if batch.state_slots is None:
            raise ValueError("a recurrent layer needs the batch's state slots")
        if self._convolved.size < x.numel():  # A repeatable pass keeps the one that it used.
            self._convolved = np.empty(2 * x.numel(), np.float32)
        mixed = self._convolved[: x.numel()].reshape(x.shape)
        places = arrays_of(batch.query_starts, batch.state_slots)
        scratch = self._scratch(recurrent.scratch_floats(*weights.conv.shape, *state.matrices.shape[2:]))
        conv, inputs = arrays_of(weights.conv, state.inputs)
        self._run(recurrent.convolve, *strided_array(x), conv, *places, inputs, mixed, scratch)
        self._run(
            recurrent.delta_rule,
            *(mixed, *strided_array(gates), *arrays_of(weights.log_rates, weights.step_bias)),
            *(*places, *arrays_of(state.matrices, out), scratch),
        )

    def add_lora(self, x: Tensor, adapters: Lora, groups: Groups, out: Tensor, /) -> None:
        check_lora(x, adapters, groups, out)
        self._run(
            lora.add_lora,
            *(*arrays_of(x, *groups), stored_array(adapters.a), stored_array(adapters.b)),
            *arrays_of(adapters.scales, adapters.ranks, adapters.tiles, out),
            self._scratch(lora.scratch_floats(adapters.scales.shape[1])),
        )

    def group_by_adapter(self, slots: Tensor, routing: Routing, out: Groups) -> None:
        held = (routing.first_expert, len(routing.starts) - 1)
        self._run(lora.group_by_adapter, *arrays_of(slots, routing.ids), *held, *arrays_of(*out))

    def route(self, logits: Tensor, normalize: bool, out: Routing, scoring: Scoring | None = None) -> None:
        self._run(
            router.route,
            array_of(logits),
            normalize,
            array_of(scoring.gains) if scoring else NO_VECTOR,
            array_of(scoring.bias) if scoring and scoring.bias is not None else NO_VECTOR,
            *((scoring.num_groups, scoring.top_groups) if scoring else (1, 1)),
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
