"""The grammars that a worker holds. Its engine says which."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from seriatim.workers.grammar.matcher import Grammar, GrammarFilter
from seriatim.workers.grammar.side_thread import SideThread
from seriatim.workers.protocol.grammar import CompiledGrammar
from seriatim.workers.protocol.sampling_params import SamplingParams


def _load(compiled: CompiledGrammar) -> Grammar:
    from seriatim.workers.grammar.engines import tables_of  # A runner works with neither engine installed.

    return tables_of(compiled.alphabet).load(compiled)


class GrammarStore:
    """A worker's loaded grammars, by key.

    Loading takes up to seconds, in code that releases the interpreter, so it has a thread of its own.
    """

    def __init__(self) -> None:
        self._loader = ThreadPoolExecutor(1, "grammar")
        self._side_thread = SideThread()
        self._grammars: dict[str, Future[Grammar]] = {}

    def add(self, compiled: CompiledGrammar) -> None:
        if compiled.key not in self._grammars:
            self._grammars[compiled.key] = self._loader.submit(_load, compiled)

    def drop(self, keys: Iterable[str]) -> None:
        """Sequences that are running keep theirs."""
        for key in keys:
            del self._grammars[key]

    def is_ready(self, key: str) -> bool:
        """Raises whatever loading it raised."""
        return self._grammars[key].done() and self._grammars[key].result() is not None

    def new_filter(self, params: SamplingParams) -> GrammarFilter | None:
        if params.grammar is None:
            return None
        return GrammarFilter(self._grammars[params.grammar].result(), params, self._side_thread)
