"""Carrying out plans on one rank."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from seriatim.kernels.interface import NUMERICS_VERSION, Batch, Kernels, KVCache
from seriatim.workers.collectives import Communicator
from seriatim.workers.config import WorkerConfig
from seriatim.workers.models.decoder import Decoder
from seriatim.workers.models.parameters import load_parameters
from seriatim.workers.plan import Plan, PlanResult
from seriatim.workers.sampler import Sampler
from seriatim.workers.seats import Seated, Seats
from seriatim.workers.sharding import shard
from seriatim.workers.staging import IntBuffer
from seriatim.workers.weights.digest import weights_digest
from seriatim.workers.weights.reader import WeightReader


class Runner:
    """Loads this rank's shard. Call `allocate_cache` before the first plan."""

    def __init__(self, config: WorkerConfig, kernels: Kernels, communicator: Communicator) -> None:
        self.config, self.communicator, self._kernels = config, communicator, kernels
        self._dtype: torch.dtype = getattr(torch, config.dtype)
        rank, sharding = communicator.rank, shard(config.spec, communicator.size)
        self.num_kv_heads = len(sharding.kv_heads[rank])

        files = config.source.weight_files()
        parameters = load_parameters(WeightReader(files, self._dtype), config.spec, sharding, rank, kernels)
        identity = (weights_digest(files), config.spec, config.dtype, kernels.identity(), NUMERICS_VERSION)
        self.fingerprint = hashlib.sha256(repr(identity).encode()).hexdigest()

        self._model = Decoder(config, parameters, sharding, rank, kernels)
        self._seats = Seats(config, kernels.device)
        self._sampler = Sampler(config, self._seats.sampling, kernels)
        self.caches: list[KVCache] = []
        self._token_seats = IntBuffer(config.max_num_batched_tokens, kernels.device)
        self._positions = IntBuffer(config.max_num_batched_tokens, kernels.device)
        self._query_starts = IntBuffer(config.max_num_seqs + 1, kernels.device)
        self._logit_rows = IntBuffer(config.max_num_seqs, kernels.device)

    def allocate_cache(self, num_blocks: int) -> None:
        """Make room for blocks 1 to `num_blocks`, and the null block."""
        spec = self.config.spec
        shape = (num_blocks + 1, self.config.block_size, self.num_kv_heads, spec.head_dim)
        self.caches = [self._kernels.new_cache(*shape, self._dtype) for _ in range(spec.num_layers)]

    def execute(self, plan: Plan) -> PlanResult:
        for admission in plan.admissions:
            self._seats.admit(admission)
        rows = [(row, self._seats.claim(row)) for row in plan.rows]
        for index in range(max((row.num_passes for row in plan.rows), default=0)):
            work = [
                (seated, row.num_tokens if index == 0 else 1)
                for row, seated in rows
                if index < row.num_passes and not seated.finished
            ]
            if work:
                self._report(self._forward(work), work)
        return PlanResult(plan.number, tuple(seated.take_result() for _, seated in rows))

    def _forward(self, work: Sequence[tuple[Seated, int]]) -> Tensor:
        seats: list[int] = []
        positions: list[int] = []
        for seated, count in work:
            seats += [seated.admission.seat] * count
            positions += range(seated.num_computed, seated.num_computed + count)
            seated.num_computed += count
        starts = [0, *accumulate(count for _, count in work)]
        batch = Batch(
            self._token_seats.fill(seats),
            self._positions.fill(positions),
            self._query_starts.fill(starts),
            self._seats.block_tables,
        )
        tokens = self._seats.sampling.history[batch.seats, batch.positions]
        return self._model.forward(tokens, batch, self.caches, self.communicator)

    def _report(self, hidden: Tensor, work: Sequence[tuple[Seated, int]]) -> None:
        """Score the known tokens that this pass predicts, then sample where none is known."""
        scored: list[tuple[int, Seated, int]] = []
        sampled: list[tuple[int, Seated]] = []
        for end, (seated, _) in zip(accumulate(count for _, count in work), work, strict=True):
            last = seated.num_computed  # The pass's last row, end - 1, predicts this position.
            for position in range(seated.next_record, min(last + 1, len(seated.tokens))):
                scored.append((end - 1 - last + position, seated, seated.tokens[position]))
            if last == len(seated.tokens):
                sampled.append((end - 1, seated))

        for start in range(0, len(scored), self.config.max_num_seqs):
            rows, sequences, tokens = zip(*scored[start : start + self.config.max_num_seqs], strict=True)
            self._sampler.score(self._logits(hidden, rows), sequences, tokens)
        if sampled:
            rows, sequences = zip(*sampled, strict=True)
            self._sampler.sample(self._logits(hidden, rows), sequences)

    def _logits(self, hidden: Tensor, rows: Sequence[int]) -> Tensor:
        return self._model.logits(hidden, self._logit_rows.fill(rows), self.communicator)
