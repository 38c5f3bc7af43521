"""The kernels' arithmetic as functions that autograd can follow, for the reference and the trainer."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from seriatim.kernels.elementwise import Elementwise, Kind
from seriatim.kernels.interface import HeadNorm, KVCache, Scoring
from seriatim.kernels.recurrent import L2_NORM_EPS


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def elementwise(operation: Elementwise, a: Tensor, b: Tensor | None = None) -> Tensor:
    gain, limit, shift, cubic = operation.numbers
    if b is None:
        return a * gain if operation.kind == Kind.SCALE else torch.tanh(a / limit) * limit
    if operation.kind == Kind.GLU:
        if limit < math.inf:
            a, b = a.clamp(max=limit), b.clamp(-limit, limit)
        return a * torch.sigmoid(gain * (a + cubic * a**3 if cubic else a)) * (b + shift)
    if operation.kind == Kind.ADD:
        return a + b * gain
    return a * b if operation.kind == Kind.MULTIPLY else torch.sigmoid(a) * b


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """[tokens, heads, head_dim], by [tokens, pairs]."""
    a, b, rest = heads.tensor_split([cos.shape[1], 2 * cos.shape[1]], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1)


def stored_in(dtype: torch.dtype, x: Tensor) -> Tensor:
    """Rounded as a cache stores it."""
    limit = torch.finfo(dtype).max
    return (x.clamp(-limit, limit) if dtype.itemsize == 1 else x).to(dtype)


def keys_and_values(
    kv: Tensor, norm: HeadNorm | None, cos: Tensor, sin: Tensor, cache: KVCache
) -> tuple[Tensor, Tensor]:
    """From [tokens, k | v], each as [tokens, KV heads, its size]."""
    k, v = kv.unflatten(1, (-1, cache.head_dim)).tensor_split([cache.num_kv_heads], dim=1)
    k = rotated(rms_norm(k, norm.key, norm.eps) if norm else k, cos, sin)
    return k, k[..., -cache.latent_dim :] if cache.latent_dim else v


def attended(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """[tokens, heads * size] over [positions, KV heads, size], less what [tokens, positions] hides."""
    q = q.view(len(q), k.shape[1], -1, k.shape[2])
    scores = (torch.einsum("thgd,jhd->hgtj", q, k) * scale).masked_fill(hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(*q.shape[1:3], 1, 1).expand(-1, -1, len(q), 1)], -1)
    return torch.einsum("hgtj,jhd->thgd", scores.softmax(-1)[..., : len(k)], v).flatten(1)


def picked_experts(logits: Tensor, count: int, scoring: Scoring | None) -> Tensor:
    """[tokens, count] ids, ascending."""
    ranked = logits
    if scoring and scoring.bias is not None:
        groups = (logits.sigmoid() + scoring.bias).unflatten(1, (scoring.num_groups, -1))
        if scoring.top_groups < scoring.num_groups:
            order = groups.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)
            groups = groups.masked_fill((order.argsort(dim=1) >= scoring.top_groups)[..., None], -math.inf)
        ranked = groups.flatten(1)
    return ranked.argsort(dim=1, descending=True, stable=True)[:, :count].sort().values


def expert_weights(logits: Tensor, ids: Tensor, normalize: bool, scoring: Scoring | None) -> Tensor:
    if scoring and scoring.bias is not None:
        weights = logits.gather(1, ids).sigmoid()
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20) if normalize else weights
    else:
        weights = logits.gather(1, ids).softmax(1) if normalize else logits.softmax(1).gather(1, ids)
    return weights * scoring.gains[ids] if scoring else weights


def convolved(inputs: Tensor, conv: Tensor) -> Tensor:
    """From [taps - 1 + tokens, channels], of which the first are the inputs before."""
    return functional.silu((inputs.unfold(0, len(conv), 1) * conv.T).sum(2))


def delta_rule(
    mixed: Tensor, gates: Tensor, log_rates: Tensor, step_bias: Tensor, matrix: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """One sequence's outputs, and the [heads, key size, value size] state after each of its tokens."""
    heads, key_size, value_size = matrix.shape
    keyed = mixed[:, : -heads * value_size].unflatten(1, (2, -1, key_size))
    keyed = keyed * torch.rsqrt(keyed.square().sum(-1, keepdim=True) + L2_NORM_EPS)
    q, k = keyed.repeat_interleave(heads // keyed.shape[2], dim=2).unbind(1)
    v = mixed[:, -heads * value_size :].unflatten(1, (heads, value_size))
    b, a = gates.chunk(2, dim=1)
    decays = torch.exp(-log_rates.exp() * functional.softplus(a + step_bias))
    outputs, matrices = [], []
    for query, key, value, beta, decay in zip(q * key_size**-0.5, k, v, b.sigmoid(), decays, strict=True):
        matrix = matrix * decay[:, None, None]
        change = (value - (matrix * key[..., None]).sum(1)) * beta[:, None]
        matrices.append(matrix := matrix + key[..., None] * change[:, None])
        outputs.append((matrix * query[..., None]).sum(1).flatten())
    return torch.stack(outputs), matrices
