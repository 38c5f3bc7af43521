"""The base of proposers that run a small model: its private KV cache, and the loop that drafts with it.

Every rank holds the whole of that model. It sees only a sequence's latest tokens, and only a few sequences
have a slot in its cache, so its memory is small and fixed. Neither limit can change a result.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from seriatim.kernels.interface import AttentionMetadata
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.worker import Speculation
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.reader import WeightReader
from seriatim.workers.spec_decode.proposer import DraftRequest, Proposer, Target

CONTEXT = 2048
_MOST_SLOTS = 8
_BLOCK_SIZE = 16
_TOKENS_A_PASS = 256  # It catches up with a long prompt over several of the target's passes.
# A draft's pass also costs its launches, whatever the model's size. This is the same in bytes read.
_LAUNCH_BYTES = {"cpu": 20 << 20, "cuda": 60 << 20}


@dataclass
class Slot:
    """One sequence's place in the cache. Its position 0 is the sequence's position `first`."""

    index: int
    first: int = 0
    inputs: list[int] = field(default_factory=list)  # The tokens whose keys and values it holds.
    num_features: int = 0  # For a head: how many of the target's hidden states it has, from `first` - 1.


class Feed(NamedTuple):
    """Tokens for one slot, from its position `start`."""

    slot: Slot
    start: int
    tokens: list[int]


def _layer_weights(spec: ModelSpec) -> int:
    """Those that one token reads."""
    inner = (
        spec.experts.per_token * spec.experts.intermediate_size if spec.experts else spec.intermediate_size
    )
    width = 2 * (spec.num_heads + spec.num_kv_heads) * spec.head_dim + 3 * inner
    return spec.num_layers * spec.hidden_size * width


def _bytes_read(spec: ModelSpec, num_logits: int) -> float:
    return _layer_weights(spec) * (0.55 if spec.quantization else 2) + 2 * num_logits * spec.hidden_size


class ModelProposer(Proposer):
    """A subclass loads `self._weights` for `self._config`, and computes logits."""

    def __init__(self, speculation: Speculation, target: Target) -> None:
        super().__init__(speculation, target)
        if (checkpoint := speculation.checkpoint) is None:
            raise StartupError(f"the method {speculation.method} of --speculative-config needs a model")
        own = target.model.config
        spec = checkpoint.spec
        num_slots = min(_MOST_SLOTS, max(1, own.max_draft_rows // 2))
        self._context = min(CONTEXT, spec.max_positions, 2 * own.max_model_len)
        self._config = replace(
            own,
            source=checkpoint.source,
            spec=spec,
            max_model_len=self._context,
            max_num_seqs=num_slots,
            max_num_batched_tokens=_TOKENS_A_PASS,
            block_size=_BLOCK_SIZE,
            expert_parallel=False,
            speculation=None,
            fp8_cache=False,
            lora=None,
            returns_routed_experts=False,
        )
        self._weights = WeightReader(checkpoint.source.weight_files(), getattr(torch, own.dtype))
        self._kernels = target.device.kernels
        draft_bytes = _bytes_read(spec, spec.options.get("draft_vocab_size", spec.vocab_size))
        draft_bytes += _LAUNCH_BYTES[own.device] * (spec.num_layers * 8 if own.device == "cuda" else 1)
        self.cost = draft_bytes * target.ranks.size / _bytes_read(own.spec, own.spec.vocab_size)

        device = self._kernels.device
        shape = (len(spec.table_windows), num_slots, self._config.max_blocks_per_sequence)
        self._num_blocks = int(np.prod(shape))
        self._tables = torch.arange(self._num_blocks, dtype=torch.int32).view(shape).to(device).unbind()
        # A pass's slots, positions, query starts and tokens.
        self._integers = torch.zeros(4, _TOKENS_A_PASS, dtype=torch.int32, device=device)
        self._scores = torch.empty(num_slots, own.spec.vocab_size, device=device)
        self._slots: dict[int, Slot] = {}  # By sequence index, least recently used first.

    @abstractmethod
    def _valid_inputs(self, slot: Slot, tokens: list[int]) -> int | None:
        """How many of the slot's inputs stand, or None if it cannot draft for this sequence now."""

    @abstractmethod
    def _forward(
        self, feeds: list[Feed], tokens: Tensor, metadata: list[AttentionMetadata], step: int
    ) -> None:
        """`step` counts the tokens that have been drafted already."""

    @abstractmethod
    def _score(self, rows: Tensor, out: Tensor) -> None:
        """Write the logits of those rows of the last pass, over the target's vocabulary."""

    def start(self, seq_index: int) -> None:
        self._slots.pop(seq_index, None)

    def _slot_of(self, seq_index: int, in_use: set[int]) -> Slot | None:
        if (slot := self._slots.pop(seq_index, None)) is None:
            if len(self._slots) == self._config.max_num_seqs:
                if (idle := next((each for each in self._slots if each not in in_use), None)) is None:
                    return None
                del self._slots[idle]
            taken = {each.index for each in self._slots.values()}
            slot = Slot(min(set(range(self._config.max_num_seqs)) - taken))
        self._slots[seq_index] = slot
        return slot

    def propose(self, requests: Sequence[DraftRequest]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in requests]
        feeds: dict[int, Feed] = {}
        budget = _TOKENS_A_PASS
        in_use = {request.seq_index for request in requests}
        for number, (seq_index, tokens, _) in enumerate(requests):
            slot = self._slot_of(seq_index, in_use) if budget else None
            if slot and (start := self._valid_inputs(slot, tokens)) is not None:
                feeds[number] = Feed(slot, start, tokens[slot.first + start :][:budget])
                budget -= len(feeds[number].tokens)
        step = 0
        while feeds:
            ends = self._run(list(feeds.values()), step)
            rows = {
                number: end - 1
                for (number, feed), end in zip(feeds.items(), ends, strict=True)
                if feed.slot.first + len(feed.slot.inputs) >= len(requests[number].tokens)
            }
            picks = self._pick([(requests[n], feeds[n], row) for n, row in rows.items()]) if rows else []
            earlier = feeds
            feeds = {}
            for number, pick in zip(rows, picks, strict=True):
                slot = earlier[number].slot
                if pick >= 0:
                    drafts[number].append(pick)
                    if len(drafts[number]) < requests[number].most and len(slot.inputs) < self._context:
                        feeds[number] = Feed(slot, len(slot.inputs), [pick])
            step += 1
        return drafts

    def _upload(self, row: int, values: list[int]) -> Tensor:
        return self._target.device.upload(np.array(values, np.int32), self._integers[row, : len(values)])

    def _run(self, feeds: list[Feed], step: int) -> list[int]:
        """One pass. Returns where each feed's rows end."""
        for slot, start, tokens in feeds:
            slot.inputs[start:] = tokens
        ends = list(accumulate(len(feed.tokens) for feed in feeds))
        num_decodes = len(feeds) if ends[-1] == len(feeds) else 0
        slots = self._upload(0, [feed.slot.index for feed in feeds for _ in feed.tokens])
        positions = self._upload(1, [feed.start + i for feed in feeds for i in range(len(feed.tokens))])
        counts, starts = self._upload(2, [num_decodes, len(feeds), 0, *ends]).tensor_split([2])
        metadata = [
            AttentionMetadata(slots, positions, starts, table, counts, num_decodes, len(feeds) - num_decodes)
            for table in self._tables
        ]
        self._forward(
            feeds, self._upload(3, [token for feed in feeds for token in feed.tokens]), metadata, step
        )
        return ends

    def _pick(self, wanted: list[tuple[DraftRequest, Feed, int]]) -> list[int]:
        """With the very noise that the target will sample with, so the two agree far more often than by
        chance.
        """
        _, sampling, device, ranks = self._target
        columns = [
            (row, own.seq_index, feed.slot.first + len(feed.slot.inputs), 0) for own, feed, row in wanted
        ]
        rows, seq_indices, positions, picks = device.upload(np.array(columns, np.int32).T.copy())
        scores = self._scores[: len(wanted)]
        self._score(rows, scores)
        self._kernels.sample(scores, seq_indices, positions, sampling, picks)
        if ranks.size > 1:  # No start-up check has compared this model's tiles between the ranks.
            gathered = picks.new_empty(ranks.size, len(picks))
            ranks.all_gather(picks, gathered)
            picks = gathered[0]
        return list(device.download(picks)()[0].tolist())
