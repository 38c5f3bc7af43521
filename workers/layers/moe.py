"""A mixture of experts. Every rank has every token and routes it, so no token is ever sent anywhere."""

import torch
from torch import Tensor

from seriatim.kernels.expert_tree import EXPERT_RANGES, subtrees
from seriatim.kernels.interface import Kernels, Routing, SwiGLU
from seriatim.workers.config.model import ExpertSpec
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.distributed.sharding import Sharding
from seriatim.workers.layers.buffers import ColumnBuffer, Columns
from seriatim.workers.layers.residual import FeedForward, ResidualStream
from seriatim.workers.models.parameters import Experts

# Up to this many rows, every rank gathers every sum, in one exchange. Past it the bytes matter more, and
# each rank finishes a share of the rows. The sums are the same.
_GATHERED_ROWS = 128


class _SpreadMix:
    """The mix, when each rank holds some of the experts. It sends one sum for each subtree that it owns."""

    def __init__(self, sharding: Sharding, rank: int, max_rows: int, width: int, kernels: Kernels) -> None:
        owned, size = [subtrees(share.ranges) for share in sharding.experts], len(sharding.experts)
        self._kernels, self._own, self._turns, self._width = kernels, owned[rank], max(map(len, owned)), width
        firsts = [own[turn].start if turn < len(own) else -1 for turn in range(self._turns) for own in owned]
        self._first_ranges = torch.tensor(firsts, dtype=torch.int32).to(kernels.device)

        def buffer(rows: int, dtype: torch.dtype) -> Tensor:
            return torch.empty(rows, width, dtype=dtype, device=kernels.device)

        rows = max_rows + -max_rows % size
        self._outgoing = buffer(rows, torch.float32)
        self._incoming = buffer(self._turns * max(rows, size * min(rows, _GATHERED_ROWS)), torch.float32)
        self._share, self._whole = (buffer(each, kernels.activation_dtype) for each in (rows // size, rows))

    def mix(self, outputs: Tensor, routing: Routing, ranks: Communicator) -> Tensor:
        count, size = len(routing.ids), ranks.size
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


class ExpertBlock:
    def __init__(
        self, experts: ExpertSpec, sharding: Sharding, rank: int, max_rows: int, kernels: Kernels
    ) -> None:
        self._experts, self._kernels, self._gate = experts, kernels, SwiGLU(*experts.swiglu)
        share, k = sharding.experts[rank], experts.per_token

        def buffer(dtype: torch.dtype, *shape: int) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=kernels.device)

        self._first_expert, self._logits = share.ids.start, buffer(torch.float32, max_rows, experts.count)
        self._ids, self._weights = buffer(torch.int32, max_rows, k), buffer(torch.float32, max_rows, k)
        self._pairs, self._starts = buffer(torch.int32, max_rows * k), buffer(torch.int32, len(share.ids) + 1)
        self._outputs = buffer(torch.float32, max_rows * k, len(share.hidden))
        self._spread = None
        split, place = tuple(each.intermediate for each in sharding.experts), rank
        if len(share.ranges) < EXPERT_RANGES:
            self._spread = _SpreadMix(sharding, rank, max_rows, len(share.hidden), kernels)
            split, place = (share.intermediate,), 0
        self._activated = ColumnBuffer(split, place, max_rows * k, kernels.activation_dtype, kernels.device)

    def for_pass(self, stream: ResidualStream, delta: Columns, ranks: Communicator) -> FeedForward[Experts]:
        x = stream.normed
        kernels, count, pairs = self._kernels, len(x), len(x) * self._experts.per_token
        logits, activated, outputs = self._logits[:count], self._activated.rows(pairs), self._outputs[:pairs]
        picks = self._ids[:count], self._weights[:count], self._pairs[:pairs]
        routing = Routing(self._experts.count, self._first_expert, *picks, self._starts)

        def run(experts: Experts, next_norm: Tensor) -> None:
            kernels.linear(x, experts.router, logits)
            kernels.route(logits, self._experts.normalize, routing)
            kernels.expert_linear(x, experts.gate_up, routing, self._gate, activated.own)
            kernels.expert_linear(activated.gather(ranks), experts.down, routing, None, outputs)
            if self._spread:
                stream.add(self._spread.mix(outputs, routing, ranks), next_norm)
            elif ranks.size > 1:
                kernels.mix_experts(outputs, routing, range(EXPERT_RANGES), delta.own)
                stream.add(delta.gather(ranks), next_norm)
            else:
                stream.add_mix(outputs, routing, next_norm)

        return run
