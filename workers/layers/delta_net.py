"""Gated DeltaNet, the recurrent layer of Qwen3-Next and Qwen3.5. Ranks share it by key head."""

import torch
from torch import Tensor

from seriatim.kernels.elementwise import COPY, SILU_GATE
from seriatim.kernels.recurrent import DeltaWeights
from seriatim.workers.config.cache import RecurrentCache
from seriatim.workers.distributed.sharding import scaled, split_evenly
from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.loader import LayerLoader


class GatedDeltaNet:
    """The layer under `name`.

    Qwen3.5 has a projection each for q | k | v, z, b and a. With `is_grouped`, as in Qwen3-Next, there are
    two, whose outputs go key head by key head.
    """

    def __init__(self, loader: LayerLoader, name: str, index: int, *, is_grouped: bool = False) -> None:
        spec = loader.spec
        if not isinstance(cache := spec.caches[index], RecurrentCache):
            raise TypeError(f"layer {index} has no recurrent state")
        split = split_evenly(cache.key_heads, loader.num_ranks)
        own = split[loader.rank]
        ratio = cache.value_heads // cache.key_heads
        heads = scaled(own, ratio)
        keys, values = scaled(own, cache.key_size), scaled(heads, cache.value_size)
        keyed, valued = cache.key_heads * cache.key_size, cache.value_heads * cache.value_size
        channels = [
            range(first + rows.start, first + rows.stop)
            for first, rows in ((0, keys), (keyed, keys), (2 * keyed, values))
        ]
        if is_grouped:
            group = 2 * cache.key_size + 2 * ratio * cache.value_size
            self.inputs = loader.dense((f"{name}.in_proj_qkvz", 2 * keyed + 2 * valued, scaled(own, group)))
            self.gates = loader.dense((f"{name}.in_proj_ba", 2 * cache.value_heads, scaled(heads, 2)))
        else:
            qkv = ((f"{name}.in_proj_qkv", 2 * keyed + valued, rows) for rows in channels)
            self.inputs = loader.dense(*qkv, (f"{name}.in_proj_z", valued, values))
            self.gates = loader.dense(
                *((f"{name}.in_proj_{part}", cache.value_heads, heads) for part in "ba")
            )
        conv = loader.weights.take(f"{name}.conv1d.weight", (2 * keyed + valued, 1, cache.taps))
        self.weights = DeltaWeights(
            loader.keeper.tensor(torch.cat([conv[rows.start : rows.stop] for rows in channels])[:, 0].T),
            *(
                loader.keeper.tensor(
                    loader.weights.take(f"{name}.{part}", (cache.value_heads,), torch.float32)[
                        heads.start : heads.stop
                    ]
                )
                for part in ("A_log", "dt_bias")
            ),
        )
        self.norm = loader.vector(f"{name}.norm.weight", cache.value_size)
        hidden = loader.sharding.hidden
        self.output = loader.dense((f"{name}.out_proj", spec.hidden_size, hidden[loader.rank]), depth=valued)
        self._eps = spec.rms_norm_eps
        self._state = loader.layout.places[index].tensor
        self._num_groups = len(own) if is_grouped else 0
        self._widths = (len(keys), len(keys), len(values), len(values))
        workspace = loader.workspace
        self._inputs, self._regrouped = (
            workspace.buffer(role, sum(self._widths)) for role in ("qkvz", "regrouped")
        )
        self._gates, self._regrouped_gates = (
            workspace.buffer(role, 2 * len(heads)) for role in ("ba", "b and a")
        )
        self._recalled, self._normed = (
            workspace.buffer(role, len(values)) for role in ("recalled", "normed heads")
        )
        self._gated = workspace.columns(
            "attended", tuple(scaled(each, ratio * cache.value_size) for each in split)
        )
        self._result = workspace.columns("attention's result", hidden)

    def __call__(self, step: ForwardContext, x: Tensor) -> Tensor:
        """[tokens, hidden] to the same. It moves each sequence's state on."""
        kernels = step.kernels
        self.inputs(step, x, inputs := step.rows(self._inputs))
        self.gates(step, x, gates := step.rows(self._gates))
        if self._num_groups:
            inputs = self._regroup(step, inputs, self._widths, step.rows(self._regrouped))
            gates = self._regroup(step, gates, (gates.shape[1] // 2,) * 2, step.rows(self._regrouped_gates))
        width = self._widths[-1]
        heads = (-1, len(self.norm))
        recalled, normed = step.rows(self._recalled), step.rows(self._normed)
        gated, result = step.columns(self._gated), step.columns(self._result)
        kernels.gated_delta(
            inputs[:, :-width], gates, self.weights, step.metadata[0], step.states[self._state], recalled
        )
        kernels.rms_norm(recalled.unflatten(1, heads), self.norm, self._eps, normed.unflatten(1, heads))
        kernels.elementwise(SILU_GATE, inputs[:, -width:], normed, gated.own)
        self.output(step, gated.gather(step.ranks), result.own)
        return result.gather(step.ranks)

    def _regroup(self, step: ForwardContext, x: Tensor, widths: tuple[int, ...], out: Tensor) -> Tensor:
        """From each key head's parts side by side, to each part's key heads side by side."""
        count = self._num_groups
        end = 0
        for width in widths:
            part = x.unflatten(1, (count, -1))[..., end // count : (end + width) // count]
            step.kernels.elementwise(
                COPY, part, None, out[:, end : (end := end + width)].unflatten(1, (count, -1))
            )
        return out
