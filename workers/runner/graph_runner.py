"""Launching a forward pass: as it comes, or padded to a shape whose graph was captured at the start."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata, KVCache
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.base import Device, Work
from seriatim.workers.distributed.collectives import Communicator
from seriatim.workers.models.causal_lm import NO_IMAGES, CausalLM
from seriatim.workers.runner.adapter_store import AdapterStore
from seriatim.workers.runner.graph_shapes import MOST_PROMPTS, PassShape, graph_shapes, smallest_holding
from seriatim.workers.runner.image_staging import ImageStaging
from seriatim.workers.runner.recurrent_states import RecurrentStates
from seriatim.workers.runner.sequence_states import SequenceStates
from seriatim.workers.runner.staging import IntBuffer


class Span(NamedTuple):
    """Positions `start` to `stop` of one sequence."""

    seq_index: int
    start: int
    stop: int


class GraphRunner:
    """Stages a pass's inputs, and runs it eagerly or from a CUDA graph."""

    def __init__(
        self,
        config: WorkerConfig,
        model: CausalLM,
        states: SequenceStates,
        device: Device,
        ranks: Communicator,
    ) -> None:
        self._model = model
        self._states = states
        self._device = device
        self._token_seq_indices = IntBuffer(config.max_num_batched_tokens, device)
        self._positions = IntBuffer(config.max_num_batched_tokens, device)
        # The two counts of a `AttentionMetadata`, then its query starts.
        self._sequences = IntBuffer(config.max_logit_rows + MOST_PROMPTS + 3, device)
        self._images = ImageStaging(config, states, device) if config.spec.vision else None
        self.adapters = AdapterStore(model, device)
        self.recurrent = RecurrentStates(model, device) if config.spec.cache_layout.states else None
        self._has_adapters = config.lora is not None
        self._padding = Span(states.padding_index, 0, 1)
        self.shapes = graph_shapes(config) if config.cuda_graphs and ranks.can_be_captured else []
        self.caches: list[KVCache] = []
        self._max_length: int | None = None
        self._replays: dict[PassShape, Work] = {}

    def release(self) -> None:
        self.caches = []
        self._replays = {}
        if self.recurrent:
            self.recurrent.release()
        self._model.forget_buffers()

    def bind(self, caches: list[KVCache], graphs: bool, max_length: int | None) -> None:
        """A graph holds the caches' addresses, so new caches mean new graphs."""
        self.caches = caches
        self._max_length = max_length
        if graphs and self.shapes:
            largest_first = self.shapes[::-1]
            self._stage([], 0, PassShape(*map(max, zip(*self.shapes, strict=True))))
            replays = self._device.capture([partial(self._compute, shape) for shape in largest_first])
            self._replays = dict(zip(largest_first, replays, strict=True))

    def launch(self, spans: Sequence[Span], has_drafts: bool = False) -> None:
        """Tokens are read from the sequences' history on the device, so the host need not know them yet."""
        # As so many decodes, a small graph can run them.
        if has_drafts and self._replays and not self.recurrent:
            spans = [
                Span(seq_index, at, at + 1) for seq_index, start, stop in spans for at in range(start, stop)
            ]
        lengths = [span.stop - span.start for span in spans]
        num_decodes = next((index for index, length in enumerate(lengths) if length > 1), len(spans))
        shape = PassShape(sum(lengths), num_decodes, len(spans) - num_decodes)
        graphed = smallest_holding(self.shapes, shape) if self._replays else None
        if graphed and not graphed.prompts:  # As equal decodes, the padding all goes to the same few experts.
            spans = [*spans, *[self._padding] * (graphed.decodes - num_decodes)]
            num_decodes = graphed.decodes
        shape = graphed or shape
        self._stage(spans, num_decodes, shape)
        if graphed and not (self._images and self._images.num_embeddings):
            self._replays[graphed]()
        else:
            self._compute(shape)

    def _stage(self, spans: Sequence[Span], num_decodes: int, shape: PassShape) -> None:
        """Padding tokens belong to no sequence, and the sequences that the shape has to spare are empty."""
        starts = [0, *accumulate(stop - start for _, start, stop in spans)]
        spare = [starts[-1]] * (shape.decodes + shape.prompts - len(spans))
        self._sequences.fill([num_decodes, len(spans), *starts, *spare])
        padded = [*spans, *[self._padding] * (shape.tokens - starts[-1])]
        seq_indices = [span.seq_index for span in padded[:num_decodes]]
        positions = [span.start for span in padded[:num_decodes]]
        for seq_index, start, stop in padded[num_decodes:]:
            seq_indices += [seq_index] * (stop - start)
            positions += range(start, stop)
        self._token_seq_indices.fill(seq_indices)
        self._positions.fill(positions)
        if self._images:
            self._images.stage(padded, positions)
        if self._has_adapters or self.recurrent:
            sequences = [self._states.at(span.seq_index) for span in padded]
            slots = [seq.new_seq.adapter[0] if seq and seq.new_seq.adapter else -1 for seq in sequences]
            self.adapters.stage(slots, [stop - start for _, start, stop in padded])
            if self.recurrent:
                self.recurrent.stage([(seq, *span[1:]) for seq, span in zip(sequences, padded, strict=True)])

    def _compute(self, shape: PassShape) -> None:
        seq_indices = self._token_seq_indices.tensor[: shape.tokens]
        positions = self._positions.tensor[: shape.tokens]
        counts, starts = self._sequences.tensor[: shape.decodes + shape.prompts + 3].tensor_split([2])
        slots = self.recurrent.rows(shape.tokens) if self.recurrent else None
        metadata = [
            AttentionMetadata(
                seq_indices,
                positions,
                starts,
                table,
                counts,
                shape.decodes,
                shape.prompts,
                self._max_length,
                slots,
            )
            for table in self._states.block_tables
        ]
        tokens: Tensor = self._states.sampling.history[seq_indices, positions]
        images = self._images.inputs(shape.tokens) if self._images else NO_IMAGES
        states = self.recurrent.states if self.recurrent else ()
        self._model.forward(tokens, metadata, self.caches, images, states, self.adapters.rows(shape.tokens))
