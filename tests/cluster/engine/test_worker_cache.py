import asyncio
from types import SimpleNamespace

import pytest

from seriatim.cluster.engine.worker_cache import GrammarCache
from seriatim.cluster.runtime.background import Background


class Workers:
    def __init__(self):
        self.held = set()
        self.loads = []

    async def load_grammar(self, compiled):
        self.held.add(compiled.key)
        self.loads.append(compiled.key)
        if compiled.key == "broken":
            raise ValueError("cannot load")

    def drop_grammars(self, keys):
        assert self.held >= set(keys)
        self.held -= set(keys)


def test_the_least_used_go_first_and_none_while_a_request_needs_it():
    workers = Workers()
    cache = GrammarCache(workers, Background(), max_bytes=3)

    def use(key):
        cache.add(SimpleNamespace(key=key, loaded_bytes=1))
        return cache.held(key)

    async def run():
        async with use("open"):
            for key in "abac":
                async with use(key):
                    assert key in workers.held
            assert workers.held == {"open", "a", "c"}
        for _ in range(2):
            with pytest.raises(ValueError, match="cannot load"):
                await use("broken").__aenter__()

    asyncio.run(run())
    assert workers.loads == ["open", "a", "b", "c", "broken", "broken"]
    assert [key for key in workers.loads if key in cache] == [
        key for key in workers.loads if key in workers.held
    ]
