"""Getting what a step's images change to the device."""

from collections.abc import Sequence

import numpy as np
import torch

from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.base import Device
from seriatim.workers.models.causal_lm import ImageInputs
from seriatim.workers.runner.sequence_states import SequenceStates


class ImageStaging:
    """The device buffers of a pass's image embeddings and rope positions.

    The buffers are fixed, so a graph can read the rope's positions, and a profile counts them all.
    """

    def __init__(self, config: WorkerConfig, states: SequenceStates, device: Device) -> None:
        self._states = states
        self._device = device
        self._has_mrope = bool(config.spec.rope_sections)
        tokens = config.max_num_batched_tokens
        width = config.spec.vision.width if config.spec.vision else 0
        place = device.kernels.device
        self._positions = torch.empty(tokens, 3, dtype=torch.int32, device=place)
        self._rows = torch.empty(tokens, dtype=torch.int64, device=place)
        self._embeddings = torch.empty(tokens, width, dtype=torch.float32, device=place)
        self.num_embeddings = 0

    def stage(self, spans: Sequence[tuple[int, int, int]], positions: Sequence[int]) -> None:
        """Spans are a sequence's index, a start and a stop, and `positions` lists all of their tokens'."""
        rope_positions = np.array(positions, np.int32)[:, None].repeat(3, axis=1)
        rows = []
        embeddings = []
        lags = list[int]()
        end = 0
        for seq_index, start, stop in spans:
            first = end
            end = end + stop - start
            images = self._states.images_in(seq_index)
            # Every decode step is past its images, and must not go through them.
            is_past = images is not None and start >= images.end
            lags += [images.rope_lag if images and is_past else 0] * (stop - start)
            if images and not is_past:
                images.shift_rope(start, rope_positions[first:end])
                for taken, values in images.embeddings(start, stop, self._states.embeddings):
                    rows.append(taken - start + first)
                    embeddings.append(values)
        if self._has_mrope:
            self._device.upload(rope_positions - np.array(lags, np.int32)[:, None], self._positions[:end])
        self.num_embeddings = count = sum(map(len, rows))
        if count:
            self._device.upload(np.concatenate(rows), self._rows[:count])
            self._device.upload(np.concatenate(embeddings), self._embeddings[:count])

    def inputs(self, num_tokens: int) -> ImageInputs:
        positions = self._positions[:num_tokens] if self._has_mrope else None
        count = self.num_embeddings
        return (
            ImageInputs(positions, self._rows[:count], self._embeddings[:count])
            if count
            else ImageInputs(positions)
        )
