"""The same steps in plain torch under CUDA graphs: cuBLAS, torch's fused attention, and bfloat16 weights.

It is what a model's code gives with no engine. It has no scheduler and no block tables, and picks greedily.
"""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from seriatim.cluster.cli.gpu_check.models import experts_of, has_plain_layers, linear_shapes
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.cluster.cli.gpu_check.workloads import Workload, workloads
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.timing import microseconds
from seriatim.workers.startup.tuning.trial import noise

# The layers take turns with this many sets of weights, which is far more than L2 holds.
_DISTINCT_LAYERS = 2


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    return heads * cos + torch.cat([-second, first], -1) * sin


class _Model:
    """Its attention has no sinks, and a prompt's has no window: torch's fused kernels take neither."""

    def __init__(self, gpu: Gpu, spec: ModelSpec) -> None:
        self._spec = spec
        self._device = gpu.kernels.device
        self._noise = partial(noise, gpu.kernels)
        shapes: dict[str, tuple[int, ...]] = {**linear_shapes(spec)}
        self._table = self._weight(*shapes.pop("logits"))
        if spec.experts:
            shapes["router"] = (spec.experts.count, spec.hidden_size)
            shapes |= {name: (spec.experts.count, *shapes[name]) for name in ("gate_up", "down")}
        self._layers = [
            {name: self._weight(*shape) for name, shape in shapes.items()} for _ in range(_DISTINCT_LAYERS)
        ]
        self._gains = self._noise(max(spec.hidden_size, spec.head_dim)).fill_(1)

    def _weight(self, *shape: int) -> Tensor:
        return self._noise(*shape).mul_(shape[-1] ** -0.5)

    def _norm(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self._gains[: x.shape[-1]])

    def inputs(self, workload: Workload) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens, their rope's cosines and sines, and the streams' keys and values."""
        spec = self._spec
        count = workload.streams + workload.prompt
        cached = (_DISTINCT_LAYERS, 2, workload.streams, spec.num_kv_heads, workload.context, spec.head_dim)
        tokens = torch.arange(count, device=self._device) % spec.vocab_size
        return tokens, self._noise(2, count, 1, spec.head_dim), self._noise(*cached)

    def step(self, tokens: Tensor, rope: Tensor, caches: Tensor) -> Tensor:
        x = functional.embedding(tokens, self._table)
        for index, window in enumerate(self._spec.windows):
            layer = self._layers[index % _DISTINCT_LAYERS]
            cache = caches[index % _DISTINCT_LAYERS, ..., -(window or 0) :, :]
            qkv = functional.linear(self._norm(x), layer["qkv"])
            x = x + functional.linear(self._attend(qkv, rope, cache), layer["output"])
            x = x + (self._experts if self._spec.experts else self._mlp)(self._norm(x), layer)
        streams = caches.shape[2]
        last = x if streams == len(x) else torch.cat([x[:streams], x[-1:]])
        return functional.linear(self._norm(last), self._table).argmax(1)

    def _attend(self, qkv: Tensor, rope: Tensor, cache: Tensor) -> Tensor:
        spec = self._spec
        streams = cache.shape[1]
        heads = qkv.view(len(qkv), -1, spec.head_dim)
        queries, keys, values = heads.split([spec.num_heads, spec.num_kv_heads, spec.num_kv_heads], 1)
        if spec.architecture.startswith("Qwen3"):
            queries = self._norm(queries)
            keys = self._norm(keys)
        queries = _rotate(queries, rope[0], rope[1])
        keys = _rotate(keys, rope[0], rope[1])
        attention = partial(functional.scaled_dot_product_attention, enable_gqa=True)
        parts = []
        if streams:
            cache[0, :, :, -1] = keys[:streams]
            cache[1, :, :, -1] = values[:streams]
            parts.append(attention(queries[:streams, :, None], cache[0], cache[1]).flatten(1))
        if len(qkv) > streams:
            q, k, v = (each[None, streams:].transpose(1, 2) for each in (queries, keys, values))
            parts.append(attention(q, k, v, is_causal=True)[0].transpose(0, 1).flatten(1))
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _mlp(self, x: Tensor, layer: dict[str, Tensor]) -> Tensor:
        gate, up = functional.linear(x, layer["gate_up"]).chunk(2, 1)
        return functional.linear(functional.silu(gate) * up, layer["down"])

    def _experts(self, x: Tensor, layer: dict[str, Tensor]) -> Tensor:
        k = experts_of(self._spec).per_token
        scores, picks = functional.linear(x, layer["router"]).topk(k)
        experts, pairs = picks.flatten().sort()
        ids = torch.arange(len(layer["router"]), device=self._device)
        ends = torch.searchsorted(experts, ids, right=True, out_int32=True)
        gate, up = functional.grouped_mm(x[pairs // k], layer["gate_up"].mT, offs=ends).chunk(2, 1)
        outputs = functional.grouped_mm(functional.silu(gate) * up, layer["down"].mT, offs=ends)
        by_token = outputs[pairs.argsort()].view(len(x), k, -1)
        return (by_token * scores.softmax(1)[..., None]).sum(1)


def run(spec: ModelSpec, report: Report) -> None:
    if not has_plain_layers(spec):
        report.note("Not run: it has only plain attention, with one size of head.")
        return
    gpu = Gpu(torch.bfloat16)
    model = _Model(gpu, spec)
    for workload in workloads(spec):
        try:
            took = microseconds(gpu, partial(model.step, *model.inputs(workload)))
        except RuntimeError as error:  # Torch's limits are no fault of this GPU or of Seriatim.
            report.note(f"Torch could not run {workload}: {' '.join(str(error).split())}")
        else:
            report.row(workload=str(workload), ms=took / 1000)
