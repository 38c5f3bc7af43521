"""The model runner, which carries out plans on one rank.

A pass is launched before the last one's tokens are read. On a GPU the host therefore settles one step, and
fills the next masks, while the following forward pass runs. A row that has just stopped is computed once more
for nothing, in a slot that its plan reserved.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from seriatim.kernels.interface import NUMERICS_VERSION, KVCache
from seriatim.workers.config.fingerprint import fingerprint_of
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.base import Device
from seriatim.workers.distributed.collectives import Communicator, SingleRank
from seriatim.workers.loader.reader import WeightReader, Weights
from seriatim.workers.models.causal_lm import CausalLM
from seriatim.workers.protocol.scheduler_output import ModelRunnerOutput, ScheduledSequence, SchedulerOutput
from seriatim.workers.runner.drafts import Drafts
from seriatim.workers.runner.graph_runner import GraphRunner, Span
from seriatim.workers.runner.routed_experts import RoutedExperts
from seriatim.workers.runner.sampler import Sampler
from seriatim.workers.runner.sequence_states import SequenceState, SequenceStates
from seriatim.workers.runner.staging import IntBuffer
from seriatim.workers.spec_decode.proposer import Target


class ModelRunner:
    """Runs the forward passes and the sampler that each plan calls for.

    Loads this rank's shard, by default from the model's files. Call `allocate_cache` before any plan.
    In a pipeline, `stages` joins it to the same rank of the other stages, and only the last one samples.
    """

    def __init__(
        self,
        config: WorkerConfig,
        device: Device,
        communicator: Communicator,
        weights: Weights | None = None,
        stages: Communicator | None = None,
    ) -> None:
        self.config = config
        self.device = device
        self.communicator = communicator
        weights = weights or WeightReader(config.source.weight_files(), getattr(torch, config.dtype))
        self.stages = stages or SingleRank()
        self.model = CausalLM(config, weights, device.kernels, communicator, self.stages.rank)
        self.weights_digest = weights.digest()
        self._states = SequenceStates(config, device)
        self.grammars = self._states.grammars
        self.embeddings = self._states.embeddings
        self._graph_runner = GraphRunner(config, self.model, self._states, device, communicator)
        self.adapters = self._graph_runner.adapters
        self.recurrent = self._graph_runner.recurrent
        self._routed = RoutedExperts(self.model, device) if config.returns_routed_experts else None
        self._sampler = Sampler(config, self._states.sampling, device, communicator)
        self._drafts = Drafts(
            config,
            Target(self.model, self._states.sampling, device, communicator),
            self._states,
            self._sampler,
        )
        self._logit_rows = IntBuffer(config.max_logit_rows, device)
        self.num_blocks = 0
        self.has_cache = False
        self.max_length: int | None = None
        self._open_plan: SchedulerOutput | None = None  # Its first pass has been launched.
        self._open_rows: list[tuple[ScheduledSequence, SequenceState]] = []
        self._unsettled: list[tuple[SequenceState, int]] = []

    @property
    def fingerprint(self) -> str:
        """It is final once the kernels' tiles have been checked."""
        return fingerprint_of(
            weights=self.weights_digest,
            model=self.config.spec,
            dtype=self.config.dtype,
            processed_logprobs=self.config.processed_logprobs,
            kernels=self.device.kernels.identity(),
            numerics=NUMERICS_VERSION,
            **({"cache": self.config.cache_dtype} if self.config.fp8_cache else {}),
        )

    @property
    def caches(self) -> list[KVCache]:
        return self._graph_runner.caches

    @property
    def num_graphs(self) -> int:
        return len(self._graph_runner.shapes)

    @property
    def num_layers_run(self) -> int:
        return self.model.num_layers_run

    def release_cache(self) -> None:
        self.has_cache = False
        self._graph_runner.release()
        if self._routed:
            self._routed.allocate(0)

    def allocate_cache(self, num_blocks: int, graphs: bool = True, max_length: int | None = None) -> None:
        """Make room for blocks 1 to `num_blocks`, and the null block. `max_length` may lower the config's."""
        self.release_cache()
        self.num_blocks = num_blocks
        self.has_cache = True
        self.max_length = max_length
        if self.recurrent:
            self.recurrent.allocate(num_blocks)
            self._drafts.max_tokens = len(self.recurrent.slots.drafts)
        if self._routed:
            self._routed.allocate(num_blocks + 1)
        self._graph_runner.bind(self.model.new_caches(num_blocks + 1), graphs, max_length)

    def execute(self, plan: SchedulerOutput | None) -> ModelRunnerOutput | None:
        """Results come in order, one a call at most.

        A device that runs ahead is left working on the plan, and the result is that of the plan before.
        With no plan, the one that is open is finished. A pipeline's next plan waits for this one's tokens.
        """
        result = self._advance(plan)
        return result if self.device.runs_ahead and self.stages.size == 1 else self._advance(None)

    def _advance(self, plan: SchedulerOutput | None) -> ModelRunnerOutput | None:
        """Finish the open plan, and launch this one's first pass."""
        previous = self._open_plan
        previous_rows = self._open_rows
        for index in range(1, max((row.num_passes for row, _ in previous_rows), default=0)):
            self._pass([(seq, 1) for row, seq in previous_rows if index < row.num_passes])
        if self._drafts.are_open:  # Its picks need its index and its spare slots, which the plan replaces.
            self._settle()
        self._open_plan = plan
        self._open_rows = []
        if plan:
            self._drafts.start(plan)
            for adapter in filter(None, (new_seq.adapter for new_seq in plan.new_seqs)):
                self.adapters.place(*adapter)
            self._open_rows = list(zip(plan.rows, self._states.take(plan), strict=True))
        self._pass([(seq, row.num_tokens) for row, seq in self._open_rows])
        if previous is None:
            return None
        counts = replace(self._drafts.counts) if self.config.speculation else None
        results = tuple(seq.take_result() for _, seq in previous_rows)
        if self._routed:
            results = tuple(map(self._routed.attach, (seq for _, seq in previous_rows), results))
        return ModelRunnerOutput(previous.number, results, counts)

    def _pass(self, shares: Sequence[tuple[SequenceState, int]]) -> None:
        """Launch a pass over these sequences' next tokens, and settle the one before it."""
        # On the host its tokens are there already, so a row that has stopped need not run.
        if not self.device.runs_ahead or self._drafts.are_open or self._drafts.are_likely(shares):
            self._settle()
        if self.stages.size == 1:  # Earlier stages cannot know that a row has stopped.
            shares = [each for each in shares if each[0].needs_pass]
        self._drafts.add(shares)
        work = []
        for seq, count in sorted(shares, key=lambda share: share[1] > 1 or bool(share[0].draft)):
            start = seq.num_launched
            seq.num_launched = seq.num_launched + count
            work.append((seq, Span(seq.new_seq.seq_index, start, seq.num_launched + len(seq.draft))))
        if work:  # Decodes lead the batch.
            spans = [span for _, span in work]
            self._launch(spans, any(seq.draft for seq, _ in work))
            self._drafts.observe(spans)
        self._settle()
        self._unsettled = [(seq, seq.num_launched) for seq, _ in work if not seq.finished]
        if self._routed and work:
            self._routed.note([(seq, start, stop) for seq, (_, start, stop) in work])
        if self.model.decoder.head:
            self._report(work)

    def _launch(self, spans: Sequence[Span], has_drafts: bool) -> None:
        stages = self.stages
        if stages.size == 1:
            self._graph_runner.launch(spans, has_drafts)
            return
        residual = self.model.residual[: sum(stop - start for _, start, stop in spans)]
        if stages.rank > 0:
            stages.receive(residual, stages.rank - 1)
        self._graph_runner.launch(spans)
        if stages.rank + 1 < stages.size:
            stages.send(residual, stages.rank + 1)
            self.device.download()()  # Nothing else here waits for a GPU, so a stuck send would go unseen.

    def _settle(self) -> None:
        for seq, stop in self._unsettled:
            seq.num_computed = stop
        self._unsettled = []
        self._sampler.settle()
        if self._routed:
            self._routed.settle()
        if self._drafts.are_open:
            self._drafts.settle()
            if self.recurrent:
                self.recurrent.keep_accepted_drafts()

    def _report(self, work: Sequence[tuple[SequenceState, Span]]) -> None:
        """Score the known tokens that this pass predicts, then sample where none is known."""
        scored: list[tuple[int, SequenceState, int]] = []
        sampled: list[tuple[int, SequenceState]] = []
        drafted: list[int] = []
        end = 0
        for seq, (_, start, stop) in work:
            end += stop - start  # The pass's row end - 1 predicts position `stop`.
            if seq.finished:
                continue
            known = len(seq.tokens)
            if stop == known == seq.next_record:  # A plain decode.
                sampled.append((end - 1, seq))
                continue
            for position in range(seq.next_record, min(stop + 1, known)):
                scored.append((end - 1 - stop + position, seq, seq.tokens[position]))
            if stop >= known:
                sampled.append((end - 1 - stop + known, seq))
                drafted += range(end - stop + known, end)

        for first in range(0, len(scored), self.config.max_num_seqs):
            rows, sequences, tokens = zip(*scored[first : first + self.config.max_num_seqs], strict=True)
            self._sampler.score(self.logits(rows), sequences, tokens)
        if sampled:
            rows, sequences = zip(*sampled, strict=True)
            logits = self.logits([*rows, *drafted])
            self._sampler.sample(logits[: len(rows)], sequences)
            if drafted:
                self._drafts.expect(logits, sequences)

    def logits(self, rows: Sequence[int]) -> Tensor:
        """For those rows of the last pass."""
        return self.model.logits(self._logit_rows.fill(rows))
