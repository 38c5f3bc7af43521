"""The kernel interface on the CPU. Activations are float32; weights and the cache keep the model's dtype."""

import platform
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import llvmlite
import numba
import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.cpu import (
    attention,
    compressed,
    four_bit,
    linear,
    logprobs,
    panels,
    router,
    rowwise,
    sampling,
)
from seriatim.kernels.cpu.arena import Arena
from seriatim.kernels.cpu.jit import Array
from seriatim.kernels.cpu.simd import LANES
from seriatim.kernels.cpu.torch_watcher import TorchWatcher
from seriatim.kernels.interface import (
    AttentionMetadata,
    HeadNorm,
    Kernels,
    KVCache,
    Linear,
    Logprobs,
    Rope,
    Routing,
    SamplingState,
    SwiGLU,
    check_experts,
    check_linear,
    check_masks,
    row_stride,
)
from seriatim.kernels.matrices import AlternatedRows, FourBit, Matrix

_CARRIERS = {
    torch.bfloat16: torch.uint16,
    torch.float16: torch.int16,
}
_NO_VECTOR = np.empty(0, np.float32)
_NO_MATRIX = np.empty((0, 0), np.float32)
_NO_INDICES = np.empty(0, np.int32)
_NO_WINDOW = 1 << 40
_Call = tuple[Callable[..., None], tuple[Any, ...]]


def _array(tensor: Tensor) -> Array:
    # The kernels address memory directly, so a strided view would be misread in silence.
    if not tensor.is_contiguous():
        raise ValueError(f"CPU kernels need contiguous tensors, not strides {tensor.stride()}")
    return tensor.numpy()


def _arrays(*tensors: Tensor) -> Sequence[Array]:
    return [_array(tensor) for tensor in tensors]


def _strided(matrix: Tensor) -> tuple[Array, int]:
    """All the memory that a matrix spans, and the distance between its rows."""
    span = (len(matrix) - 1) * row_stride(matrix) + matrix.shape[1]
    return matrix.as_strided((span,), (1,)).numpy(), matrix.stride(0)


def _stored(tensor: Tensor) -> Array:
    return tensor.view(_CARRIERS.get(tensor.dtype, tensor.dtype)).numpy()


class CpuKernels(Kernels):
    """The back end for CPUs. Use it on the thread that made it: Numba keeps its thread count per thread."""

    device = torch.device("cpu")
    activation_dtype = torch.float32

    def __init__(self, threads: int = 1, matrix_instructions: str | None = None) -> None:
        """With `matrix_instructions`, a bfloat16 weight's inputs are rounded to bfloat16 too."""
        self._matrix_instructions = matrix_instructions
        self._is_paired = matrix_instructions is not None
        self._expert_escapes: list[Tensor] = []
        self.threads = min(threads, numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self.threads)
        self._scratch_memory = np.empty((self.threads, 0), np.float32)
        self._tickets = np.zeros(1, np.int64)
        self._arena = Arena()
        self._recording: list[_Call] | None = None

    def _run(self, kernel: Callable[..., None], *arguments: Any) -> None:
        if self._recording is not None:
            self._recording.append((kernel, arguments))
        kernel(*arguments)

    def can_repeat(self, work: Callable[[], object]) -> bool:
        """Only our own kernels are recorded, so work in which torch computes or copies cannot be."""
        with TorchWatcher() as watcher:  # type: ignore[no-untyped-call]
            work()
        return not watcher.has_written

    def repeatable(self, work: Callable[[], object]) -> Callable[[], object]:
        """Checking tensors and making arrays of them takes as long as a small model's arithmetic."""
        calls: list[_Call] = []

        def repeat() -> None:
            for kernel, arguments in calls:
                kernel(*arguments)
            if not calls:
                self._recording = []
                try:
                    work()
                    calls.extend(self._recording)
                finally:
                    self._recording = None

        return repeat

    def _scratch(self, floats: int) -> Array:
        """At least that many floats for each thread, on cache lines of its own."""
        if self._scratch_memory.shape[1] < floats:
            self._scratch_memory = torch.empty(self.threads, floats + -floats % LANES).numpy()
            self._scratch_memory.fill(0)
        return self._scratch_memory

    def identity(self) -> dict[str, str]:
        return {
            "device": f"cpu-{platform.machine()}",
            "numba": numba.__version__,
            "llvm": llvmlite.__version__,
        } | ({"instructions": self._matrix_instructions} if self._matrix_instructions else {})

    def pack_linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        return self._pack(weight, bias, self._arena.empty)

    def pack_gate_up(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """With gates and ups alternating, so that one tile has both and the activation needs no kernel."""
        order = torch.arange(weight.shape[0]).view(2, -1).T.flatten()
        alternated = weight[order] if isinstance(weight, FourBit) else AlternatedRows(weight)
        return self.pack_linear(alternated, None if bias is None else bias[order])

    def pack_experts(self, experts: Iterable[tuple[Matrix, Tensor | None]], count: int) -> Linear:
        self._expert_escapes = []
        stack = super().pack_experts(experts, count)
        return replace(stack, escapes=torch.cat(self._expert_escapes)) if self._expert_escapes else stack

    def _pack_expert(self, weight: Matrix, bias: Tensor | None) -> Linear:
        packed = self._pack(weight, bias, torch.empty, sum(map(len, self._expert_escapes)))
        if packed.escapes is not None:
            self._expert_escapes.append(packed.escapes)
        return replace(packed, escapes=None)

    def _pack(
        self, weight: Matrix, bias: Tensor | None, empty: Callable[..., Tensor], first_escape: int = 0
    ) -> Linear:
        padded_bias = None if bias is None else panels.pad_to_tiles(bias.float())
        columns, depth = weight.shape
        if isinstance(weight, FourBit):
            codes, scales = four_bit.pack(weight)
            return Linear(
                codes, padded_bias, columns, depth, scales, weight.group_size, weight.order, weight.is_mxfp4
            )
        if weight.dtype != torch.bfloat16:
            return Linear(panels.pack(weight, empty), padded_bias, columns, depth)
        codes, headers, escapes = compressed.pack(weight, self._is_paired, empty, first_escape)
        return Linear(codes, padded_bias, columns, depth, headers=headers, escapes=escapes)

    def _empty_weights(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return self._arena.empty(*shape, dtype=dtype)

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

    def embed(self, tokens: Tensor, table: Linear, first_id: int, out: Tensor) -> None:
        ids = (first_id, table.out_features)
        if table.headers is None or table.escapes is None:
            self._run(panels.embed, _array(tokens), _stored(table.packed), *ids, _array(out))
        else:
            units = _arrays(table.packed, table.headers, table.escapes)
            order = compressed.places(self._is_paired)
            self._run(compressed.embed, _array(tokens), *units, order, *ids, _array(out))

    def linear(self, x: Tensor, weight: Linear, out: Tensor) -> None:
        self._as_one_expert(x, weight, None, out)

    def gated_linear(self, x: Tensor, weight: Linear, out: Tensor) -> None:
        self._as_one_expert(x, weight, SwiGLU(), out)

    def _as_one_expert(self, x: Tensor, weight: Linear, gate: SwiGLU | None, out: Tensor) -> None:
        inputs = _array(x)
        outputs = _array(out)
        check_linear(x, weight, out, gated=gate is not None)
        starts = np.array([0, len(inputs)], np.int32)
        self._grouped(inputs, weight, starts, np.arange(len(inputs), dtype=np.int32), 1, gate, outputs)

    def _grouped(
        self,
        x: Array,
        weight: Linear,
        starts: Array,
        pairs: Array,
        reuse: int,
        gate: SwiGLU | None,
        out: Array,
    ) -> None:
        self._run(
            linear.linear,
            *(x, starts, pairs, reuse, _stored(weight.packed).reshape(-1, weight.packed.shape[-1])),
            None if weight.scales is None else _array(weight.scales).ravel(),
            weight.group_size,
            None if weight.headers is None else _array(weight.headers).ravel(),
            None if weight.escapes is None else _array(weight.escapes).ravel(),
            True if self._is_paired and weight.headers is not None else None,
            _NO_INDICES if weight.order is None else _array(weight.order).ravel(),
            _NO_VECTOR if weight.bias is None else _array(weight.bias).ravel(),
            np.array([gate.gain, gate.limit, gate.shift], np.float32) if gate else _NO_VECTOR,
            out,
            self._scratch(linear.scratch_floats(weight.in_features)),
        )

    def route(self, logits: Tensor, normalize: bool, out: Routing) -> None:
        self._run(
            router.route,
            _array(logits),
            normalize,
            out.first_expert,
            *_arrays(out.ids, out.weights, out.pairs, out.starts),
            *[self._scratch(router.scratch_floats(out.num_experts))[0]],
        )

    def expert_linear(
        self, x: Tensor, weight: Linear, routing: Routing, gate: SwiGLU | None, out: Tensor
    ) -> None:
        check_experts(x, weight, routing, gate, out)
        starts, pairs = _arrays(routing.starts, routing.pairs)
        self._grouped(
            _array(x), weight, starts, pairs, routing.ids.shape[1] if gate else 1, gate, _array(out)
        )

    def mix_experts(self, outputs: Tensor, routing: Routing, ranges: range, out: Tensor) -> None:
        terms, ids, weights, sums = _arrays(outputs, routing.ids, routing.weights, out)
        scratch = self._scratch(router.scratch_floats(routing.num_experts))[0]
        self._run(
            router.mix, terms, ids, weights, routing.num_experts, ranges.start, ranges.stop, sums, scratch
        )

    def add_subtrees(self, parts: Tensor, first_ranges: Tensor, out: Tensor) -> None:
        ones = np.ones(len(parts), np.float32)
        scratch = self._scratch(router.scratch_floats(0))[0]
        self._run(router.add_subtrees, _array(parts), _array(first_ranges), ones, _array(out), scratch)

    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor, gain: float = 1
    ) -> None:
        added = _NO_MATRIX if delta is None else _array(delta)
        self._run(
            rowwise.add_rms_norm, _array(residual), added, float(gain), _array(weight), eps, _array(out)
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
            _array(qkv),
            _array(norm.query) if norm else _NO_VECTOR,
            _array(norm.key) if norm else _NO_VECTOR,
            norm.eps if norm else 0.0,
            _array(rope.cos),
            _array(rope.sin),
            _array(rope.rows_for(batch)),
            _array(batch.seq_indices),
            _array(batch.positions),
            _array(batch.block_tables),
            cache.block_size,
            _stored(cache.keys),
            _stored(cache.values),
            _array(queries),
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
            _array(queries),
            _stored(cache.keys),
            _stored(cache.values),
            _array(batch.seq_indices),
            _array(batch.positions),
            _array(batch.query_starts),
            _array(batch.block_tables),
            cache.block_size,
            scale,
            window or _NO_WINDOW,
            _NO_VECTOR if sinks is None else _array(sinks),
            _array(out),
            self._scratch(attention.scratch_floats(group, cache.head_dim)),
            self._tickets,
        )

    def silu_and_mul(self, gate_up: Tensor, out: Tensor) -> None:
        self._run(rowwise.silu_and_mul, _array(gate_up), _array(out))

    def adjust_logits(
        self, logits: Tensor, seq_indices: Tensor, positions: Tensor, state: SamplingState, out: Tensor
    ) -> None:
        self._run(
            sampling.adjust_logits,
            *_arrays(logits, seq_indices, positions, state.history, state.prompt_len),
            *_arrays(state.repetition_penalty, state.frequency_penalty, state.presence_penalty),
            *_arrays(state.num_biases, state.bias_ids, state.bias_values, out),
            *[self._scratch(logits.shape[1]).view(np.int32)],
        )

    def apply_mask(self, scores: Tensor, rows: Tensor, masks: Tensor, vocab_size: int) -> None:
        check_masks(scores, rows, masks, vocab_size)
        self._run(
            sampling.apply_mask,
            *_strided(scores),
            scores.shape[1],
            _array(rows),
            *_strided(masks),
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
            *_arrays(scores, seq_indices, positions, state.vocab_limit, state.temperature),
            *_arrays(state.min_p, state.top_k, state.top_p, state.seed, state.choice, out),
            *[self._scratch(sampling.scratch_floats(scores.shape[1]))],
        )

    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: Tensor, out: Logprobs) -> None:
        self._run(
            logprobs.logprobs,
            *_arrays(logits, tokens, num_top, out.chosen, out.rank, out.top_ids, out.top_values),
        )
