"""An ingress's compiled grammars. The work is done in the sandbox, and no stream waits for it."""

import asyncio
import dataclasses
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing

from seriatim.cluster.grammar.constraint import Constraint, Refusal
from seriatim.cluster.grammar.sandbox import Exhausted, Process, Sandbox, SandboxLost
from seriatim.cluster.protocol.errors import RequestError, bad_field
from seriatim.workers.protocol.grammar import Alphabet, CompiledGrammar

MAX_CACHE_BYTES = 256 << 20
_ENTRY_BYTES = 16 << 10  # Counted for each, so that refusals and small grammars are bounded too.
_LANES = max(2, min(4, (os.cpu_count() or 1) // 4))
# A compile that takes longer than this leaves its lane, and goes on in the background.
_BRIEF_S = 0.3
_MOST_COMPILES = 8
_KNOWN = Alphabet(b"")  # The sandbox has the real one.

Outcome = CompiledGrammar | str  # Or why it is refused.


@dataclasses.dataclass
class _Job:
    future: Future[Outcome]
    num_waiting: int = 0


class GrammarCompiler:
    """Compiles constraints, caches the grammars, and checks finished answers."""

    def __init__(self, alphabet: Alphabet, seconds: float, max_bytes: int = MAX_CACHE_BYTES) -> None:
        self._alphabet = alphabet
        self._sandbox = Sandbox(alphabet, seconds)
        self._max_bytes = max_bytes
        # Apart, so that a slow schema keeps no finished answer waiting.
        self._compilers = ThreadPoolExecutor(_MOST_COMPILES, "compile")
        self._checkers = ThreadPoolExecutor(_LANES, "check")
        self._lanes = threading.Semaphore(_LANES)
        self._idle: list[Process] = []
        self._jobs: dict[str, _Job] = {}
        self._cache: OrderedDict[str, Outcome] = OrderedDict()  # Least recently used first.
        self._size = 0

    def start(self) -> None:
        """Start the sandbox now. Left to the first constraint, that would slow the streams of the moment."""
        self._idle.append(self._sandbox.open())

    async def compile(self, constraint: Constraint) -> CompiledGrammar:
        self._collect()
        if (outcome := self._cache.get(constraint.key)) is None:
            try:
                outcome = await self._wait_for(constraint)
            except SandboxLost as lost:
                raise RequestError(f"the grammar was not compiled: {lost}", constraint.param, 503) from None
        self._remember(constraint.key, outcome)
        if isinstance(outcome, str):
            raise bad_field(constraint.param, outcome, "invalid_constraint")
        return outcome

    async def check(
        self, constraint: Constraint, compiled: CompiledGrammar, text: str, tokens: Sequence[int]
    ) -> None:
        """Raise unless a finished answer matches. `tokens` has its end token too."""
        by_text = constraint.kind in ("json", "choice", "tool_input")
        needed = None if by_text else dataclasses.replace(compiled, alphabet=_KNOWN)
        try:
            fault = await asyncio.wrap_future(
                self._checkers.submit(self._check, constraint, needed, text, tokens)
            )
            problem = fault and f"does not match {constraint.param}: {fault}"
        except (Refusal, SandboxLost) as error:
            problem = f"could not be checked against {constraint.param}: {error}"
        if problem:
            raise RequestError(f"the answer {problem}", constraint.param, 500, "invalid_output")

    async def _wait_for(self, constraint: Constraint) -> Outcome:
        """Requests share one job, which is dropped if they all leave before it starts."""
        if constraint.key not in self._jobs:
            self._jobs[constraint.key] = _Job(self._compilers.submit(self._compile, constraint))
        job = self._jobs[constraint.key]
        job.num_waiting += 1
        try:
            return await asyncio.shield(asyncio.wrap_future(job.future))
        finally:
            job.num_waiting -= 1
            if not job.num_waiting:
                job.future.cancel()
                self._collect()

    def _collect(self) -> None:
        """A job whose requests left it running is kept too, so that a client's next try gets further."""
        for key, job in list(self._jobs.items()):
            if job.future.done() and not job.num_waiting:
                del self._jobs[key]
                if not job.future.cancelled() and job.future.exception() is None:
                    self._remember(key, job.future.result())

    def _remember(self, key: str, outcome: Outcome) -> None:
        if key not in self._cache:
            self._cache[key] = outcome
            self._size += _size_of(outcome)
        self._cache.move_to_end(key)
        while self._size > self._max_bytes:
            self._size -= _size_of(self._cache.popitem(last=False)[1])

    def _compile(self, constraint: Constraint) -> Outcome:
        with closing(self._sandbox.open()) as process:  # A new one, with nothing left from another schema.
            try:
                with self._lanes:
                    process.start("compile_constraint", constraint)
                    process.demote_after(_BRIEF_S)
                compiled: CompiledGrammar = process.result()
            except Refusal as refusal:
                return str(refusal)
        return dataclasses.replace(compiled, alphabet=self._alphabet)  # One copy for all.

    def _check(self, *arguments: object) -> str | None:
        while True:
            try:
                process = self._idle.pop()
                used = True
            except IndexError:
                process = self._sandbox.open()
                used = False
            try:
                process.start("find_fault", *arguments)
                fault: str | None = process.result()
            except (Refusal, SandboxLost) as error:
                process.close()
                if used and isinstance(error, SandboxLost | Exhausted):
                    continue  # It died while idle, or its memory was full of others' grammars.
                raise
            self._idle.append(process)
            return fault


def _size_of(outcome: Outcome) -> int:
    return _ENTRY_BYTES + (0 if isinstance(outcome, str) else len(outcome.packed) + len(outcome.sets))
