"""Running every size of step once, before any request does.

That meets each kernel and shows the most memory that a step takes. It also checks the promise on the
hardware at hand: one token is computed in every kind and size of batch, and must come out the same.
"""

from collections.abc import Collection, Iterator, Sequence

from seriatim.workers.errors import StartupError
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.protocol.scheduler_output import (
    NewSequenceData,
    ScheduledSequence,
    SchedulerOutput,
    TokenRecord,
)
from seriatim.workers.runner.model_runner import ModelRunner

_PROMPT_TOKENS = 600  # Past the first split of attention.


def _sizes(most: int) -> list[int]:
    """Kernels choose their tiles by the power of two at or above a batch's size."""
    return [*(1 << power for power in range((most - 1).bit_length())), most]


class Warmup:
    """Runs made-up steps of every size.

    All sequences are one prompt and share its blocks, so the cache need hold only `num_blocks`.
    """

    def __init__(self, runner: ModelRunner, max_tokens: int | None = None) -> None:
        self._runner = runner
        self._config = (config := runner.config)
        filling = -(-config.max_num_batched_tokens // config.max_num_seqs)
        length = min(config.max_model_len - 1, max_tokens or max(_PROMPT_TOKENS, filling))
        self._prompt = tuple((7919 * index + 13) % config.spec.vocab_size for index in range(length))
        each = -(-length // config.block_size)
        tables = len(config.spec.table_windows)
        self.num_blocks = tables * each
        self._blocks = tuple(tuple(range(1 + i * each, 1 + (i + 1) * each)) for i in range(tables))
        self._slots: dict[int, int] = {}  # Of recurrent states, by how many tokens each covers.
        top = min(config.max_logprobs, config.spec.vocab_size, 5)
        self._params = SamplingParams(1, 1, temperature=1.0, top_p=0.9, presence_penalty=0.5, logprobs=top)

    def compute_once(self) -> None:
        """Only the prompt, with an adapter's kernels if there may be any."""
        if self._prompt:
            self._runner.allocate_cache(self.num_blocks, graphs=False)
            with self._runner.adapters.always_on():
                self._compute_prompt()
            self._runner.release_cache()

    def launch_everything(self) -> None:
        """Make every launch that `run` would, with no graphs, and look at no result."""
        if self._prompt:
            self._runner.allocate_cache(self.num_blocks, graphs=False)
            self._compute_prompt()
            self._compare(None)

    def run(self) -> str | None:
        """Returns the first step in which the token's bits differed, if there was one."""
        if not self._prompt:
            return None
        self._runner.allocate_cache(self.num_blocks)
        expected = self._compute_prompt()
        if self._runner.model.decoder.head and [record.failure for record in expected] != [None]:
            raise StartupError(
                f"the model's logits are not finite in {self._config.dtype}; if that is float16, try "
                "--dtype bfloat16"
            )
        return self._compare(expected)

    def _compute_prompt(self, kept: Collection[int] = ()) -> tuple[TokenRecord, ...]:
        """Recurrent layers keep their states after each number of tokens in `kept`, and after each chunk."""
        length = len(self._prompt)
        most = self._config.max_num_batched_tokens
        chunks = [range(start, min(start + most, length)) for start in range(0, length, most)]
        if self._runner.recurrent:
            carried, *others = self._runner.recurrent.slots.snapshots
            self._slots = {chunk.stop: carried for chunk in chunks} | dict(zip(kept, others, strict=False))
        return [self._step([chunk], self._slots)[0] for chunk in chunks][-1]

    def _compare(self, expected: tuple[TokenRecord, ...] | None) -> str | None:
        """Every step is run whatever the earlier ones gave, since the other ranks may have seen nothing."""
        length = len(self._prompt)
        finding = None
        for batch in self._batches():
            if self._runner.recurrent:
                self._compute_prompt({length - count for count in batch})
            results = self._step([range(length - count, length) for count in batch], {})
            if repr(results) != repr([expected] * len(batch)):  # A float's text keeps its every bit.
                finding = finding or f"a step of {sum(batch)} tokens from {len(batch)} sequences"
        for size in _sizes(self._config.max_draft_rows) if self._config.speculation else ():
            self._runner.logits([0] * size)  # Drafts may have more rows than there are sequences.
        return finding

    def _batches(self) -> Iterator[list[int]]:
        """How many of the prompt's last tokens each sequence of a step computes again."""
        config = self._config
        length = len(self._prompt)
        rows = config.max_decode_rows
        most = config.max_num_batched_tokens
        for size in _sizes(rows):
            yield [1] * size
        for size in _sizes(min(most, rows * length))[1:]:
            yield [min(length, size - start) for start in range(0, size, length)]
        for decodes in sorted({min(1, rows - 1), rows - 1}):
            yield [1] * decodes + [min(length, most - decodes)]

    def _step(self, parts: Sequence[range], snapshots: dict[int, int]) -> list[tuple[TokenRecord, ...]]:
        prompt = self._prompt
        blocks = self._blocks
        new_seqs = tuple(
            NewSequenceData(
                seq_index,
                seq_index,
                0,
                prompt,
                len(prompt),
                part.start,
                len(prompt),
                0,
                self._params,
                first_state=self._slots.get(part.start) if part.start else None,
                snapshots=tuple(snapshots.items()),
            )
            for seq_index, part in enumerate(parts)
        )
        rows = tuple(
            ScheduledSequence(seq_index, seq_index, 0, len(part), 1, blocks)
            for seq_index, part in enumerate(parts)
        )
        result = self._runner.execute(SchedulerOutput(0, new_seqs, rows)) or self._runner.execute(None)
        return [row.records for row in (result.rows if result else ())]
