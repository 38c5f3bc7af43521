"""A mixture of experts. Every rank has every token and routes it, so no token is ever sent anywhere."""

from functools import partial

import torch
from torch import Tensor

from seriatim.kernels.elementwise import GELU_GATE, Elementwise, Kind
from seriatim.kernels.expert_tree import EXPERT_RANGES, subtrees
from seriatim.kernels.interface import Kernels, Routing, Scoring, SwiGLU
from seriatim.kernels.lora import Groups, Lora
from seriatim.workers.config.model import ExpertSpec, ModelSpec
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.distributed.sharding import Sharding, scaled
from seriatim.workers.layers.buffers import ColumnBuffer, Workspace
from seriatim.workers.layers.context import ForwardContext
from seriatim.workers.layers.dense import LoraSite, Part
from seriatim.workers.layers.loader import LayerLoader
from seriatim.workers.layers.residual import ExpertOutputs
from seriatim.workers.loader.expert_layouts import LAYOUTS

# Up to this many rows, every rank gathers every sum, in one exchange. Past it the bytes matter more, and
# each rank finishes a share of the rows. The sums are the same.
_GATHERED_ROWS = 128


class _SpreadMix:
    """The mix, when each rank holds some of the experts. It sends one sum for each subtree that it owns."""

    def __init__(self, sharding: Sharding, rank: int, max_rows: int, width: int, kernels: Kernels) -> None:
        owned = [subtrees(share.ranges) for share in sharding.experts]
        size = len(sharding.experts)
        self._kernels = kernels
        self._own = owned[rank]
        self._turns = max(map(len, owned))
        self._width = width
        firsts = [own[turn].start if turn < len(own) else -1 for turn in range(self._turns) for own in owned]
        self._first_ranges = torch.tensor(firsts, dtype=torch.int32).to(kernels.device)

        def buffer(rows: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(rows, width, dtype=dtype, device=kernels.device)

        rows = max_rows + -max_rows % size
        self._outgoing = buffer(rows, torch.float32)
        self._incoming = buffer(self._turns * max(rows, size * min(rows, _GATHERED_ROWS)), torch.float32)
        self._share, self._whole = (buffer(each, kernels.activation_dtype) for each in (rows // size, rows))

    def mix(self, outputs: Tensor, routing: Routing, ranks: Communicator) -> Tensor:
        count = len(routing.ids)
        size = ranks.size
        gathered = count <= _GATHERED_ROWS
        rows = count if gathered else -(-count // size)  # Of each part that this rank adds up.
        parts = self._incoming[: self._turns * size * rows].view(-1, rows, self._width)
        for turn, incoming in enumerate(parts.view(self._turns, size, -1)):
            if turn < len(self._own):
                self._kernels.mix_experts(outputs, routing, self._own[turn], self._outgoing[:count])
            if gathered:
                ranks.all_gather(self._outgoing[:count].view(-1), incoming)
            else:
                ranks.all_to_all(self._outgoing[: size * rows].view(size, -1), incoming)
        self._kernels.add_subtrees(
            parts, self._first_ranges, (self._whole if gathered else self._share)[:rows]
        )
        if not gathered:
            ranks.all_gather(self._share[:rows].view(-1), self._whole[: size * rows].view(size, -1))
        return self._whole[:count]


class _Buffers:
    """The routing and activations that all of a model's expert layers share."""

    def __init__(self, loader: LayerLoader, experts: ExpertSpec) -> None:
        kernels = loader.kernels
        sharding = loader.sharding
        share = sharding.experts[loader.rank]
        lora = loader.config.lora
        tokens = loader.workspace.max_tokens
        pairs = tokens * experts.per_token

        def buffer(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=kernels.device)

        self.logits = buffer(torch.float32, tokens, experts.count)
        self.ids = buffer(torch.int32, tokens, experts.per_token)
        self.weights = buffer(torch.float32, tokens, experts.per_token)
        self.pairs = buffer(torch.int32, pairs)
        self.starts = buffer(torch.int32, len(share.ids) + 1)
        self.adapted_pairs = buffer(torch.int32, pairs)
        self.adapted_starts = buffer(torch.int32, 1 + len(share.ids) * (lora.num_slots if lora else 0))
        self.outputs = buffer(torch.float32, pairs, len(share.hidden))
        self.spread = None
        if len(share.ranges) < EXPERT_RANGES:
            self.spread = _SpreadMix(sharding, loader.rank, tokens, len(share.hidden), kernels)
        split = (
            (share.intermediate,) if self.spread else tuple(each.intermediate for each in sharding.experts)
        )
        place = 0 if self.spread else loader.rank
        self.activated = ColumnBuffer(split, place, pairs, kernels.activation_dtype, kernels.device)


def routes_buffer(workspace: Workspace, spec: ModelSpec) -> Tensor:
    """[layers, max_tokens, k]: where the layers leave their picks, if those are reported."""
    k = spec.experts.per_token if spec.experts else 0
    shape = (spec.num_layers, workspace.max_tokens + -workspace.max_tokens % 4, k)  # Each layer's is aligned.
    return workspace.shared("routes", partial(torch.zeros, shape, dtype=torch.int32, device=workspace.device))


class MixtureOfExperts:
    """A router and gated experts, under the layer called `name`, which is number `index`.

    `gains` names a tensor with a factor for each expert's weight, and `gelu` is Gemma's activation.
    """

    def __init__(
        self,
        loader: LayerLoader,
        name: str,
        index: int,
        experts: ExpertSpec,
        *,
        gains: str | None = None,
        gelu: bool = False,
    ) -> None:
        spec = loader.spec
        share = loader.sharding.experts[loader.rank]
        stored = LAYOUTS[experts.layout](loader.weights, name, spec, experts)
        for expert in range(experts.count):
            if expert not in share.ids:
                stored.skip(expert)
        router = f"{name}.{stored.router}"
        self.router = loader.linear(
            router, (experts.count, spec.hidden_size), range(experts.count), stored.router_bias
        )
        self.scoring = _load_scoring(loader, router, experts, gains)
        self.gate_up = loader.experts(name, lambda expert: stored.gate_up(expert, share.intermediate))
        self.down = loader.experts(name, lambda expert: stored.down(expert, share.hidden))
        self._loras = _load_lora_sites(loader, name, experts)
        self._experts = experts
        self._first_expert = share.ids.start
        self._activation = SwiGLU(*experts.swiglu)
        self._unfused = GELU_GATE if gelu else Elementwise(Kind.GLU, *experts.swiglu)
        self._gelu = gelu
        workspace = loader.workspace
        self._buffers = workspace.shared(experts, lambda: _Buffers(loader, experts))
        is_reported = loader.config.returns_routed_experts
        self._ids = routes_buffer(workspace, spec)[index] if is_reported else self._buffers.ids
        per_token = experts.per_token if gelu or self._loras else 0
        self._gate_up = workspace.buffer(
            "experts' gate and up", 2 * len(share.intermediate), torch.float32, per_token
        )
        self._result = workspace.columns("experts' result", loader.sharding.hidden)

    def __call__(
        self, step: ForwardContext, x: Tensor, routed_by: Tensor | None = None
    ) -> Tensor | ExpertOutputs:
        """From [tokens, hidden] to what the residual stream is to add."""
        kernels = step.kernels
        buffers = self._buffers
        k = self._experts.per_token
        logits = step.rows(buffers.logits)
        activated = step.columns(buffers.activated, k)
        outputs = step.rows(buffers.outputs, k)
        result = step.columns(self._result)
        picks = step.rows(self._ids), step.rows(buffers.weights), step.rows(buffers.pairs, k)
        routing = Routing(self._experts.count, self._first_expert, *picks, buffers.starts)
        kernels.linear(x if routed_by is None else routed_by, self.router, logits)
        kernels.route(logits, self._experts.normalize, routing, self.scoring)
        groups = None
        if step.adapters:
            groups = Groups(buffers.adapted_starts, step.rows(buffers.adapted_pairs, k))
            kernels.group_by_adapter(step.adapters.slots, routing, groups)
        if groups or self._gelu:
            kernels.expert_linear(x, self.gate_up, routing, None, gate_up := step.rows(self._gate_up, k))
            if groups:
                kernels.add_lora(x, self._loras[0], groups, gate_up)
            kernels.elementwise(self._unfused, gate_up[:, ::2], gate_up[:, 1::2], activated.own)
        else:
            kernels.expert_linear(x, self.gate_up, routing, self._activation, activated.own)
        kernels.expert_linear(whole := activated.gather(step.ranks), self.down, routing, None, outputs)
        if groups:
            kernels.add_lora(whole, self._loras[1], groups, outputs)
        if buffers.spread:
            return buffers.spread.mix(outputs, routing, step.ranks)
        if step.ranks.size == 1:
            return ExpertOutputs(outputs, routing, result.whole)
        kernels.mix_experts(outputs, routing, range(EXPERT_RANGES), result.own)
        return result.gather(step.ranks)


def _load_scoring(loader: LayerLoader, router: str, experts: ExpertSpec, gains: str | None) -> Scoring | None:
    if gains:
        return Scoring(loader.vector(gains, experts.count))
    if experts.groups is None:
        return None
    bias = loader.weights.take(f"{router}.e_score_correction_bias", (experts.count,), torch.float32)[:]
    factors = torch.full((experts.count,), experts.gain)
    return Scoring(loader.keeper.tensor(factors), loader.keeper.tensor(bias), *experts.groups)


def _load_lora_sites(loader: LayerLoader, name: str, experts: ExpertSpec) -> list[Lora]:
    """An expert's gate and up alternate, so they are one part with the ranks of both."""
    share = loader.sharding.experts[loader.rank]
    hidden, inner = loader.spec.hidden_size, experts.intermediate_size
    loras = []
    for part, depth, is_gated in (
        (Part(name, 2 * inner, scaled(share.intermediate, 2)), hidden, True),
        (Part(name, hidden, share.hidden), inner, False),
    ):
        if lora := loader.lora((part,), depth, len(share.ids), 1 + is_gated):
            loras.append(lora)
            alternates = experts.layout == "gpt-oss"
            loader.lora_sites.append(LoraSite(lora, (part,), share.ids, experts.count, is_gated, alternates))
    return loras
