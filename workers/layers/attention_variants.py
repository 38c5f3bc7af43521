"""Attention whose queries, keys and values come about in other ways than by three projections."""

import torch
from torch import Tensor

from seriatim.kernels.elementwise import COPY, SIGMOID_GATE
from seriatim.workers.distributed.sharding import scaled, split_evenly
from seriatim.workers.layers.attention import Attention
from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.dense import Dense
from seriatim.workers.layers.loader import LayerLoader
from seriatim.workers.layers.norm import RmsNorm


class JoinedAttention(Attention):
    """Phi's, with the three stored as one qkv_proj."""

    def _load_qkv(self, loader: LayerLoader, name: str, biased: bool, depth: int | None) -> Dense:
        q, k, _ = self._parts
        firsts = (0, q.width, q.width + k.width)
        own = (
            range(first + part.own.start, first + part.own.stop)
            for first, part in zip(firsts, self._parts, strict=True)
        )
        return loader.dense(
            *((f"{name}.qkv_proj", q.width + 2 * k.width, rows) for rows in own), biased=biased
        )


class WholeNormAttention(Attention):
    """OLMo 2's, with one norm over all the query heads and one over all the key heads.

    So that no sum crosses ranks, each gathers all of both, and then keeps its own heads.
    """

    def _load_qkv(self, loader: LayerLoader, name: str, biased: bool, depth: int | None) -> Dense:
        self._normed = []
        for letter, part in zip("qk", self._parts, strict=False):
            split = split_evenly(part.width, loader.num_ranks)
            projection = loader.dense(part._replace(own=split[loader.rank]), biased=biased)
            norm = RmsNorm(loader, f"{name}.{letter}_norm", size=part.width)
            self._normed.append(
                (projection, loader.workspace.columns(f"whole {letter}", split), norm, part.own)
            )
        self._values = loader.workspace.buffer("values", len(self._parts.v.own))
        return loader.dense(self._parts.v, biased=biased)

    def _project_and_attend(self, step: ForwardContext, x: Tensor, qkv: Tensor, out: Tensor) -> None:
        end = 0
        for projection, buffer, norm, own in self._normed:
            projection(step, x, (columns := step.columns(buffer)).own)
            normed = norm(step, columns.gather(step.ranks))[:, own.start : own.stop]
            step.kernels.elementwise(COPY, normed, None, qkv[:, end : (end := end + len(own))])
        self.qkv(step, x, values := step.rows(self._values))
        step.kernels.elementwise(COPY, values, None, qkv[:, end:])
        self._attend(step, qkv, out)


class GatedAttention(Attention):
    """Qwen3.5's. Each head of q_proj is followed by a gate, whose sigmoid scales that head's output."""

    def _load_qkv(self, loader: LayerLoader, name: str, biased: bool, depth: int | None) -> Dense:
        q, k, v = self._parts
        self._projected = loader.workspace.buffer("projected", 2 * len(q.own) + 2 * len(k.own))
        self._ungated = loader.workspace.buffer("ungated", len(q.own))
        return loader.dense((q.name, 2 * q.width, scaled(q.own, 2)), k, v, biased=biased)

    def _project_and_attend(self, step: ForwardContext, x: Tensor, qkv: Tensor, out: Tensor) -> None:
        kernels = step.kernels
        width = out.shape[1]
        heads = (-1, self._head_dim)
        self.qkv(step, x, projected := step.rows(self._projected))
        pairs = projected[:, : 2 * width].unflatten(1, heads)
        kernels.elementwise(COPY, pairs[:, ::2], None, qkv[:, :width].unflatten(1, heads))
        kernels.elementwise(COPY, projected[:, 2 * width :], None, qkv[:, width:])
        self._attend(step, qkv, ungated := step.rows(self._ungated))
        kernels.elementwise(
            SIGMOID_GATE, pairs[:, 1::2], ungated.unflatten(1, heads), out.unflatten(1, heads)
        )


class ValueNormAttention(Attention):
    """Gemma 4's, with a norm on each value head. A layer may share an earlier one's keys and values.

    With the option `keys_are_values`, a full layer takes both from k_proj.
    """

    def _load_qkv(self, loader: LayerLoader, name: str, biased: bool, depth: int | None) -> Dense:
        q, k, v = self._parts
        if self._is_shared:
            loader.weights.ignore_under((f"{name}.k_", f"{name}.v_"))
            return loader.dense(q, biased=biased)
        self._ones = loader.keeper.tensor(torch.ones(self._head_dim))
        self._eps = loader.spec.rms_norm_eps
        has_values = self._window is not None or not loader.spec.options["keys_are_values"]
        parts = (q, k, v) if has_values else (q, k)
        self._projected = loader.workspace.buffer("projected", sum(len(part.own) for part in parts))
        return loader.dense(*parts, biased=biased)

    def _project_and_attend(self, step: ForwardContext, x: Tensor, qkv: Tensor, out: Tensor) -> None:
        if self._is_shared:
            super()._project_and_attend(step, x, qkv, out)
            return
        width = len(self._parts.v.own)
        heads = (-1, self._head_dim)
        self.qkv(step, x, projected := step.rows(self._projected))
        step.kernels.elementwise(COPY, projected[:, : qkv.shape[1] - width], None, qkv[:, :-width])
        values = projected[:, -width:].unflatten(1, heads)
        step.kernels.rms_norm(values, self._ones, self._eps, qkv[:, -width:].unflatten(1, heads))
        self._attend(step, qkv, out)
