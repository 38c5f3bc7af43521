"""A model's kernels, built for a GPU that is not here.

The real model code runs on tensors with no storage, and each launch compiles and does nothing more. So what
is built is exactly what a worker builds.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from seriatim.cluster.cli.gpu_check.models import worker_config
from seriatim.cluster.cli.gpu_check.seeded_weights import SeededWeights
from seriatim.kernels.interface import AttentionMetadata, Logprobs
from seriatim.kernels.lora import Groups
from seriatim.kernels.triton.backend import TritonKernels
from seriatim.kernels.triton.launcher import Launch
from seriatim.kernels.triton.peer_gather import PeerGather
from seriatim.kernels.triton.tiles import Chip
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.host import Host
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.distributed.peer_memory import suits_peer_memory
from seriatim.workers.grammar.masks import mask_words
from seriatim.workers.layers.context import AdapterRows
from seriatim.workers.models.causal_lm import CausalLM
from seriatim.workers.runner.graph_shapes import PassShape
from seriatim.workers.runner.sequence_states import SequenceStates

CHIPS = {
    chip.capability: chip
    for chip in (
        Chip(80, 108, 163 << 10),  # A100
        Chip(86, 72, 99 << 10),  # A10
        Chip(89, 142, 99 << 10),  # L40S
        Chip(90, 132, 227 << 10),  # H100
        Chip(100, 148, 227 << 10),  # B200
        Chip(120, 170, 99 << 10),  # RTX 5090
    )
}
MOST_TOKENS = 8192
MOST_ROWS = 256
META = torch.device("meta")


class _AbsentDriver:
    """What Triton asks of a driver in order to compile."""

    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_device(self) -> int:
        return self._capability  # Triton keeps its compiled kernels by device.

    def get_current_stream(self, device: int) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)


class AbsentPeers(Communicator):
    """Rank 0's view of other ranks. It launches the gathers through peer memory, and notes NCCL's."""

    rank = 0

    def __init__(self, kernels: TritonKernels, size: int) -> None:
        self.size = size
        self.uses_peer_memory = True
        self.nccl_messages: list[int] = []  # The bytes that each brings in.
        self._gather = PeerGather(kernels, 0, [0] * size, ints(1))

    def gather_columns(self, own: Tensor, whole: Tensor) -> bool:
        if suits := self.uses_peer_memory and suits_peer_memory(own):
            self._gather(own, whole)
        return suits

    def all_gather(self, own: Tensor, out: Tensor) -> None:
        if not self.gather_columns(own.view(1, -1), out.view(1, -1)):
            self.all_to_all(own, out)

    def all_to_all(self, parts: Tensor, out: Tensor) -> None:
        self.nccl_messages.append(out.nbytes * (self.size - 1) // self.size)


def ints(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int32, device=META)


def absent_kernels(chip: Chip, dtype: str, kind: type[TritonKernels] = TritonKernels) -> TritonKernels:
    """From now on, this process compiles for that chip."""
    triton.runtime.driver.set_active(_AbsentDriver(chip.capability))
    return kind(META, getattr(torch, dtype), chip)


def build(kernels: TritonKernels, work: Callable[[], object]) -> list[tuple[Launch, Any]]:
    """Each launch that `work` makes, with its compiled kernel."""
    with kernels.compiling(), kernels.recording() as launches:
        work()
    return [(launch, kernels.run(launch)) for launch in launches]


class OfflineModel:
    """Rank 0's share of a model. `settings` are fields of `WorkerConfig`."""

    def __init__(self, spec: ModelSpec, kernels: TritonKernels, ranks: int = 1, **settings: Any) -> None:
        dtype = str(kernels.activation_dtype).removeprefix("torch.")
        config = worker_config(
            spec, dtype, max_num_batched_tokens=MOST_TOKENS, max_num_seqs=MOST_ROWS, **settings
        )
        self.kernels = kernels
        self.ranks = AbsentPeers(kernels, ranks)
        self._model = CausalLM(config, SeededWeights(config, META), kernels, self.ranks)
        self._states = SequenceStates(config, Host(kernels))
        self._caches = self._model.new_caches(1 << 16)
        self._recurrent = self._model.new_states(MOST_ROWS)

    def forward(self, shape: PassShape) -> Tensor:
        """Returns each sequence's logits."""
        tokens = ints(shape.tokens)
        sequences = shape.decodes + shape.prompts
        counts = (ints(2), shape.decodes, shape.prompts)
        batches = [
            AttentionMetadata(
                tokens, tokens, ints(sequences + 1), table, *counts, None, ints(shape.tokens, 3)
            )
            for table in self._states.block_tables
        ]
        lora = self._model.config.lora
        adapters = AdapterRows(tokens, Groups(ints(lora.num_slots + 1), tokens)) if lora else None
        self._model.forward(tokens, batches, self._caches, states=self._recurrent, adapters=adapters)
        return self._model.logits(ints(sequences))

    def sample(self, logits: Tensor) -> None:
        """With every feature of the sampler."""
        kernels = self.kernels
        state = self._states.sampling
        count, vocab = logits.shape
        rows = ints(count)
        top = ints(count, 20)
        kernels.adjust_logits(logits, rows, rows, state, logits)
        kernels.apply_mask(logits, rows, ints(count, mask_words(vocab)), vocab)
        kernels.sample(logits, rows, rows, state, rows, rewrite=True)
        kernels.logprobs(logits, rows, rows, Logprobs(rows.float(), rows, top, top.float()))
