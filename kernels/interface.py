"""The interface that each kernel back end implements.

Every back end that serves keeps one rule: the order of each floating-point sum depends on the model's shape
and the token's position, and on nothing else.

The calls are shaped for graph capture. Results go to buffers that the caller owns, whatever varies by step is
read from tensors, and nothing comes back to the host. Rows are contiguous, and indices int32.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from seriatim.kernels.elementwise import Elementwise
from seriatim.kernels.expert_tree import EXPERT_RANGES
from seriatim.kernels.lora import Groups, Lora
from seriatim.kernels.matrices import Linear, Matrix
from seriatim.kernels.recurrent import DeltaWeights, RecurrentState

# Raise this with any change that can move a bit of any result or mask. It is part of the fingerprint.
NUMERICS_VERSION = 2

# Gumbel noise lies within (-2.9, 16.7), so a token this far below the best scaled logit cannot win.
SAMPLING_WINDOW = 20.0
# Top-p adds probabilities as integers with this many fraction bits, so their order cannot matter.
TOP_P_BITS = 32
# What `sample` writes for a row that has no finite, unmasked logit.
NO_TOKEN = -1


@dataclass(frozen=True)
class SwiGLU:
    """g * sigmoid(gain * g) * (u + shift), with g = min(gate, limit) and u = clamp(up, -limit, limit)."""

    gain: float = 1.0
    limit: float = math.inf
    shift: float = 0.0


@dataclass(frozen=True)
class Routing:
    """Where one layer sends each token. Pair t * k + i is token t with the i-th of its k experts."""

    num_experts: int
    first_expert: int  # Of those that this rank holds.
    ids: Tensor  # [tokens, k], ascending
    weights: Tensor  # [tokens, k], float32
    pairs: Tensor  # [tokens * k]: those of the held experts, by expert and then by token
    starts: Tensor  # [held experts + 1], each one's first place in `pairs`


@dataclass(frozen=True)
class Scoring:
    """How a router departs from a plain softmax.

    With a `bias`, scores are sigmoids, and experts are ranked by score plus bias. They are picked only from
    the `top_groups` equal groups whose two best add up to the most.
    """

    gains: Tensor  # [experts], float32, on the weights
    bias: Tensor | None = None
    num_groups: int = 1
    top_groups: int = 1


@dataclass(frozen=True)
class KVCache:
    """One layer's keys and values, in the layout of the back end that made it."""

    keys: Tensor
    values: Tensor
    num_kv_heads: int
    head_dim: int
    block_size: int
    latent_dim: int = 0  # If set, a value is the last so many elements of its key, and `values` is empty.

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim


@dataclass(frozen=True)
class Rope:
    """The cosine and sine tables of rotary embeddings."""

    cos: Tensor  # [max_model_len, pairs], float32. A head's elements past those pairs are not turned.
    sin: Tensor
    rows: Tensor | None = None  # [tokens]: each one's row of those tables, if that is not its position.

    def rows_for(self, batch: "AttentionMetadata") -> Tensor:
        return batch.positions if self.rows is None else self.rows


@dataclass(frozen=True)
class HeadNorm:
    """RMS norm of each query and key head, before the rotation."""

    query: Tensor  # [head_dim], float32
    key: Tensor
    eps: float


@dataclass(frozen=True)
class AttentionMetadata:
    """Where the tokens of one forward pass stand. A `seq_index` is a row of the per-sequence tensors."""

    seq_indices: Tensor  # [tokens]
    positions: Tensor  # [tokens], consecutive within a sequence
    # [sequences + 1], each sequence's first token. Empty sequences may follow, and later tokens are padding.
    query_starts: Tensor
    block_tables: Tensor  # [sequences, max blocks]
    # [2]: how many leading sequences are taken as decodes, of one token each, and how many there are in all.
    # Decodes are faster and have the same bits. The counts are on the device, so one graph serves any mix.
    counts: Tensor
    max_decodes: int
    max_prompts: int  # The most sequences after the decodes.
    max_length: int | None = None  # Of any sequence, if that is less than a block table holds.
    # [tokens, 3], if there are recurrent layers: the slot that a sequence's first token starts from, and two
    # that take the state after the token. NO_SLOT is a state of zeros, or nowhere.
    state_slots: Tensor | None = None


@dataclass(frozen=True)
class SamplingState:
    """What the sampler knows of each sequence. Tensors are [sequences] unless noted."""

    history: Tensor  # [sequences, max_model_len], prompt then output
    prompt_len: Tensor
    vocab_limit: Tensor  # ids from here up are padding, and never sampled
    seed: Tensor  # int64
    choice: Tensor
    temperature: Tensor  # 0 is greedy
    top_k: Tensor  # 0 is off
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor
    num_biases: Tensor
    bias_ids: Tensor  # [sequences, max biases], distinct
    bias_values: Tensor  # [sequences, max biases]


@dataclass(frozen=True)
class Logprobs:
    """The outputs of the logprobs kernel."""

    chosen: Tensor  # [rows], float32
    rank: Tensor  # [rows], from 1; ties go to the lower id
    top_ids: Tensor  # [rows, max top], best first
    top_values: Tensor  # [rows, max top], float32


def row_stride(matrix: Tensor) -> int:
    if matrix.stride(1) != 1 and matrix.shape[1] > 1:
        raise ValueError(f"kernels need each row contiguous, not strides {matrix.stride()}")
    return matrix.stride(0)


def check_linear(x: Tensor, weight: Linear, out: Tensor, gated: bool = False) -> None:
    columns = weight.out_features
    depth = weight.in_features
    if x.shape[1] != depth or out.shape != (len(x), columns // 2 if gated else columns):
        shapes = f"{tuple(x.shape)} to {tuple(out.shape)}"
        raise ValueError(f"a weight of shape {(columns, depth)} cannot take {shapes}")


def check_experts(x: Tensor, weight: Linear, routing: Routing, gate: SwiGLU | None, out: Tensor) -> None:
    held = len(weight.packed)
    columns = weight.out_features
    depth = weight.in_features
    rows = len(routing.ids) if len(x) == len(routing.ids) else len(routing.pairs)
    wanted = (rows, depth), (len(routing.pairs), columns // 2 if gate else columns), held + 1
    if (x.shape, out.shape, len(routing.starts)) != wanted:
        shapes = f"{tuple(x.shape)} to {tuple(out.shape)} for {len(routing.pairs)} pairs"
        raise ValueError(f"experts of shape {(held, columns, depth)} cannot take {shapes}")


def check_masks(scores: Tensor, rows: Tensor, masks: Tensor, vocab_size: int) -> None:
    if len(masks) != len(rows) or vocab_size > min(scores.shape[1], 32 * masks.shape[1]):
        shapes = f"masks {tuple(masks.shape)} and scores {tuple(scores.shape)}"
        raise ValueError(f"{shapes} do not cover {len(rows)} rows of {vocab_size} tokens")


class Kernels(ABC):
    """Every computation of a forward pass and of the sampler.

    Logits and the residual stream are always float32. Other activations are of `activation_dtype`.
    """

    device: torch.device
    activation_dtype: torch.dtype
    _gate_up = torch.empty(0)

    @abstractmethod
    def identity(self) -> dict[str, str]:
        """The device type and the compiler versions that can change a result."""

    def can_repeat(self, work: Callable[[], object]) -> bool:
        """Do the work, and say whether `repeatable` would do such work rightly, and faster."""
        work()
        return False

    def repeatable(self, work: Callable[[], object]) -> Callable[[], object]:
        """A way to do `work` many times. It may only call these kernels, each time on the same buffers."""
        return work

    @abstractmethod
    def pack_linear(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """Take over a [out, in] weight, keeping its dtype or its four bits."""

    def pack_gate_up(self, weight: Matrix, bias: Tensor | None = None) -> Linear:
        """The same for `gated_linear`, from outputs that are gate | up."""
        return self.pack_linear(weight, bias)

    def pack_experts(self, experts: Iterable[tuple[Matrix, Tensor | None]], count: int) -> Linear:
        """The same for `count` weights and biases of one shape and format, taken one at a time."""
        stacks: dict[str, Tensor] = {}
        for index, expert in zip(range(count), experts, strict=True):
            packed = self._pack_expert(*expert)
            stacks = stacks or {
                name: self._empty_weights(count, *tensor.shape, dtype=tensor.dtype)
                for name, tensor in packed.tensors.items()
            }
            if stacks.keys() != packed.tensors.keys():
                raise ValueError("the experts of one layer are not all stored in the same way")
            for name, tensor in packed.tensors.items():
                stacks[name][index].copy_(tensor)
        return replace(packed, **stacks)  # type: ignore[arg-type]

    def forget_weights(self) -> None:  # noqa: B027
        """Let go of whatever would keep weights in memory that their model has dropped."""

    def _pack_expert(self, weight: Matrix, bias: Tensor | None) -> Linear:
        """It lives only until it is copied to its stack."""
        return self.pack_linear(weight, bias)

    def _empty_weights(self, *shape: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    @abstractmethod
    def new_cache(
        self,
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_dim: int,
        dtype: torch.dtype,
        latent_dim: int = 0,
    ) -> KVCache:
        """An uninitialised cache. No kernel lets a slot that was never written reach a result.

        An FP8 one takes values as they are, and saturates.
        """

    @abstractmethod
    def embed(self, tokens: Tensor, table: Linear, first_id: int, out: Tensor) -> None:
        """out[i] = row tokens[i] - first_id of the table, or zeros if it has no such row."""

    @abstractmethod
    def linear(self, x: Tensor, weight: Linear, out: Tensor) -> None:
        """out = x @ weight.T + bias."""

    def gated_linear(self, x: Tensor, weight: Linear, out: Tensor) -> None:
        """`linear` and then `silu_and_mul`. A back end may make them one kernel, with the same bits."""
        size = len(x) * weight.out_features
        if len(self._gate_up) < size:  # A repeatable pass keeps the one that it used, so there must be few.
            self._gate_up = torch.empty(2 * size, dtype=self.activation_dtype, device=self.device)
        gate_up = self._gate_up[:size].view(len(x), -1)
        self.linear(x, weight, gate_up)
        self.silu_and_mul(gate_up, out)

    @abstractmethod
    def add_rms_norm(
        self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor, gain: float = 1
    ) -> None:
        """residual += delta * gain, then out = rms_norm(residual) * weight. `out` may be `delta`."""

    @abstractmethod
    def rope_and_cache(
        self,
        qkv: Tensor,
        norm: HeadNorm | None,
        rope: Rope,
        batch: AttentionMetadata,
        cache: KVCache,
        queries: Tensor,
    ) -> None:
        """Rotate the heads of [tokens, q | k | v], store keys and values, and write the queries out.

        For a latent cache there is no v. Input that is only q stores nothing.
        """

    @abstractmethod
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
        """Causal attention of [tokens, heads * head_dim] over the cache, which already holds their keys.

        A token sees the last `window` positions, its own included, and earlier blocks may hold anything.
        `sinks` has one more float32 score for each head, which takes weight and has no value.
        """

    @abstractmethod
    def silu_and_mul(self, gate_up: Tensor, out: Tensor) -> None:
        """out = silu(gate) * up, from [tokens, gate | up]."""

    @abstractmethod
    def elementwise(self, operation: Elementwise, a: Tensor, b: Tensor | None, out: Tensor) -> None:
        """In float32, on views of 2 or 3 dimensions. Operands are broadcast, and either may be `out`."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, out: Tensor) -> None:
        """Over the last dimension of such views."""

    @abstractmethod
    def gated_delta(
        self,
        x: Tensor,
        gates: Tensor,
        weights: DeltaWeights,
        batch: AttentionMetadata,
        state: RecurrentState,
        out: Tensor,
    ) -> None:
        """A causal convolution and SiLU of [tokens, q | k | v], and then the gated delta rule.

        `gates` is [tokens, b | a], with one of each for a value head. Rows may be strided.
        """

    @abstractmethod
    def add_lora(self, x: Tensor, lora: Lora, groups: Groups, out: Tensor, /) -> None:
        """Add to each row of `out` what its unit makes of x, which has a row for each token or each pair."""

    @abstractmethod
    def group_by_adapter(self, slots: Tensor, routing: Routing, out: Groups) -> None:
        """Group the held experts' pairs by slot * held + expert. A token with no adapter has the slot -1."""

    @abstractmethod
    def route(self, logits: Tensor, normalize: bool, out: Routing, scoring: Scoring | None = None) -> None:
        """Pick each token's experts from [tokens, experts] float32 logits, and group the pairs by expert.

        Ties go to the lower id. Weights are a softmax over all experts, or over the picked if `normalize`.
        """

    @abstractmethod
    def expert_linear(
        self, x: Tensor, weight: Linear, routing: Routing, gate: SwiGLU | None, out: Tensor
    ) -> None:
        """Row p of `out` is pair p's linear layer. Rows of experts that are not held are left alone.

        x has a row for each token or for each pair. With a gate, the weight's outputs alternate between gate
        and up, and `out` is half as wide.
        """

    @abstractmethod
    def mix_experts(self, outputs: Tensor, routing: Routing, ranges: range, out: Tensor) -> None:
        """Sum weight * output over each token's pairs in these ranges of experts, from float32 outputs.

        Each range adds in ascending id from +0.0. They then meet in `expert_tree`, with +0.0 for the rest.
        """

    def mix_and_norm(
        self,
        outputs: Tensor,
        routing: Routing,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        out: Tensor,
        gain: float = 1,
    ) -> None:
        """`mix_experts` over every range, rounded as `out` is, and then `add_rms_norm` of that. Likewise."""
        self.mix_experts(outputs, routing, range(EXPERT_RANGES), out)
        self.add_rms_norm(residual, out, weight, eps, out, gain)

    @abstractmethod
    def add_subtrees(self, parts: Tensor, first_ranges: Tensor, out: Tensor) -> None:
        """Finish that tree from contiguous [parts, tokens, width] sums of whole subtrees.

        `first_ranges` says where each part's subtree begins, or is -1 for a part that is to be left out.
        """

    @abstractmethod
    def adjust_logits(
        self, logits: Tensor, seq_indices: Tensor, positions: Tensor, state: SamplingState, out: Tensor
    ) -> None:
        """Add biases, then apply penalties. `positions` are those of the tokens about to be picked."""

    @abstractmethod
    def apply_mask(self, scores: Tensor, rows: Tensor, masks: Tensor, vocab_size: int) -> None:
        """In scores[rows[i]], set id t to -inf unless bit t % 32 of masks[i, t // 32] is set.

        Ids from `vocab_size` up are padding: they have no bit, and become -inf. Both may have strided rows.
        """

    @abstractmethod
    def sample(
        self,
        scores: Tensor,
        seq_indices: Tensor,
        positions: Tensor,
        state: SamplingState,
        out: Tensor,
        rewrite: bool = False,
    ) -> None:
        """Apply temperature, min-p, top-k and top-p in that order, and pick the Gumbel maximum.

        Tokens tied at a cut-off all stay, and a tie for the pick goes to the lower id. Token t's noise is
        word t % 4 of Philox-4x32-10, keyed by the seed, at counter (t // 4, position, choice, 0).

        With `rewrite`, the scores become those that were drawn from: less their best, over the temperature,
        and -inf for padding and for what a cut-off left out. A greedy row has no temperature or cut-off.
        """

    @abstractmethod
    def logprobs(self, logits: Tensor, tokens: Tensor, num_top: Tensor, out: Logprobs) -> None:
        """Score each row's token and list its `num_top` best. A row is skipped if either is negative."""
