"""Gemma 4's own blocks: an embedding for each layer, and experts beside the dense MLP."""

from types import SimpleNamespace

import torch
from torch import Tensor

from seriatim.kernels.elementwise import ADD, COPY, GELU_GATE, Elementwise, Kind
from seriatim.workers.config.model import ExpertSpec
from seriatim.workers.distributed.sharding import split_evenly
from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.embedding import Embedding
from seriatim.workers.layers.loader import LayerLoader
from seriatim.workers.layers.moe import MixtureOfExperts
from seriatim.workers.layers.norm import RmsNorm

_KEPT = "per-layer inputs"


class PerLayerInputs:
    """Makes every layer's extra input, from the tokens and their embeddings.

    Call it before the first layer.
    """

    def __init__(self, loader: LayerLoader, root: str, size: int) -> None:
        width = loader.spec.num_layers * size
        split = split_evenly(width, loader.num_ranks)
        self.table = Embedding(loader, f"{root}.embed_tokens_per_layer", width)
        self.projection = loader.dense((f"{root}.per_layer_model_projection", width, split[loader.rank]))
        self.norm = RmsNorm(loader, f"{root}.per_layer_projection_norm", size=size)
        self._size = size
        self._gain = loader.spec.hidden_size**-0.5
        self._looked_up = loader.workspace.buffer("per-layer embeddings", width, torch.float32)
        self._projected = loader.workspace.columns("per-layer projection", split)
        self._normed, self._inputs = (
            loader.workspace.buffer(role, width) for role in ("per-layer norm", _KEPT)
        )

    def __call__(self, step: ForwardContext) -> None:
        by_layer = (-1, self._size)
        self.table(step.kept["tokens"], looked_up := step.rows(self._looked_up), step.ranks)
        self.projection(
            step, step.residual.plain(self._gain), (projected := step.columns(self._projected)).own
        )
        whole = projected.gather(step.ranks).unflatten(1, by_layer)
        normed = step.rows(self._normed)
        step.kernels.rms_norm(whole, self.norm.weight, self.norm.eps, normed.unflatten(1, by_layer))
        step.kept[_KEPT] = inputs = step.rows(self._inputs)
        step.kernels.elementwise(Elementwise(Kind.ADD, self._size**0.5), normed, looked_up, inputs)


class PerLayerBlock:
    """Gates layer `index`'s extra input by the residual stream. Every rank has all of that small gate."""

    def __init__(self, loader: LayerLoader, name: str, index: int, size: int) -> None:
        spec = loader.spec
        hidden = loader.sharding.hidden
        self.gate = loader.dense((f"{name}.per_layer_input_gate", size, range(size)))
        projection = (f"{name}.per_layer_projection", spec.hidden_size, hidden[loader.rank])
        self.projection = loader.dense(projection, depth=size)
        # The inputs are not divided by the root of 2, which this norm would see only in its epsilon.
        self.norm = RmsNorm(loader, f"{name}.post_per_layer_input_norm", eps=2 * spec.rms_norm_eps)
        self._own = slice(index * size, (index + 1) * size)
        self._gate, self._gated = (
            loader.workspace.buffer(role, size) for role in ("per-layer gate", "gated input")
        )
        self._result = loader.workspace.columns("MLP's result", hidden)

    def __call__(self, step: ForwardContext) -> Tensor:
        self.gate(step, step.residual.plain(), gate := step.rows(self._gate))
        step.kernels.elementwise(
            GELU_GATE, gate, step.kept[_KEPT][:, self._own], gated := step.rows(self._gated)
        )
        self.projection(step, gated, (result := step.columns(self._result)).own)
        return self.norm(step, result.gather(step.ranks))


class ExpertsBesideMlp:
    """Experts that read the residual stream through norms of their own, and add to the dense MLP's output."""

    def __init__(self, loader: LayerLoader, name: str, index: int, experts: ExpertSpec) -> None:
        hidden = loader.spec.hidden_size
        scale = loader.weights.take(f"{name}.router.scale", (hidden,))[:].float()
        self.router_norm = SimpleNamespace(weight=loader.keeper.tensor(scale * hidden**-0.5))
        self.experts = MixtureOfExperts(
            loader, name, index, experts, gains=f"{name}.router.per_expert_scale", gelu=True
        )
        self.input_norm = RmsNorm(loader, f"{name}.pre_feedforward_layernorm_2")
        self.mlp_norm, self.output_norm = (
            RmsNorm(loader, f"{name}.post_feedforward_layernorm_{i}") for i in (1, 2)
        )
        self._routed_by, self._sum = (
            loader.workspace.buffer(role, hidden) for role in ("routed by", "both MLPs")
        )

    def __call__(self, step: ForwardContext, mlp_output: Tensor) -> Tensor:
        kernels = step.kernels
        dense = self.mlp_norm(step, mlp_output)
        kernels.elementwise(
            COPY, step.residual.normed(self.router_norm), None, routed_by := step.rows(self._routed_by)
        )
        routed = self.output_norm(step, self.experts(step, step.residual.normed(self.input_norm), routed_by))
        kernels.elementwise(ADD, dense, routed, out := step.rows(self._sum))
        return out
