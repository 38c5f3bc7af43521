import asyncio

import pytest

from seriatim.cluster.engine.image_cache import ImageCache
from seriatim.cluster.runtime.background import Background
from seriatim.workers.protocol.images import BadImage, Grid, ImageFile


class Bench:
    """Requests of one-letter images, each of one byte, against an encoder that finishes when it is told."""

    def __init__(self, max_bytes):
        self.held = set()
        self.started = ""
        self.running = set()
        self.requests = {}
        self.may_finish = asyncio.Semaphore(0)
        self.cache = ImageCache(self, Background(), max_bytes, 1)

    async def load_image(self, image):
        self.started += image.key
        await self.may_finish.acquire()
        if image.key == "!":
            raise BadImage("is damaged", image.key)
        self.held.add(image.key)

    def drop_images(self, keys):
        self.held -= set(keys)

    async def _request(self, keys):
        async with self.cache.held([ImageFile(key, b"", {}, Grid(1, 1), "") for key in keys]):
            self.running.add(keys)
            try:
                await asyncio.Future()
            finally:
                assert self.held >= set(keys)
                self.running.remove(keys)

    async def then(self, send=(), cancel=(), finish=0):
        self.requests |= {keys: asyncio.create_task(self._request(keys)) for keys in send}
        ended = [self.requests.pop(keys) for keys in cancel]
        for task in ended:
            task.cancel()
        for _ in range(finish):
            self.may_finish.release()
        for _ in range(50):
            await asyncio.sleep(0)
        assert all(task.cancelled() for task in ended)
        return self.started, self.running


def run(test):
    return lambda: asyncio.run(test())


@run
async def test_an_image_is_encoded_once_and_a_cached_one_waits_for_no_other():
    bench = Bench(9)
    assert await bench.then(send=["a", "aa", "ab"], finish=1) == ("ab", {"a", "aa"})
    assert await bench.then(send=["aaa"], cancel=["a", "aa"]) == ("ab", {"aaa"})
    assert await bench.then(finish=1) == ("ab", {"aaa", "ab"})


@run
async def test_an_image_that_is_given_up_is_finished_unless_another_needs_the_encoder():
    bench = Bench(9)
    await bench.then(send=["ab"])
    await bench.then(cancel=["ab"])
    assert await bench.then(send=["a", "c"]) == ("a", set())
    assert await bench.then(finish=1) == ("ac", {"a"})
    await bench.then(cancel=["c"])
    assert await bench.then(send=["d"], finish=1) == ("acd", {"a", "d"})
    assert await bench.then(send=["c"], finish=1) == ("acdc", {"a", "d", "c"})


@run
async def test_cached_images_cannot_keep_a_large_one_waiting_for_ever():
    bench = Bench(3)
    assert await bench.then(send=["a"], finish=9) == ("a", {"a"})
    await bench.then(send=["xyz"])
    assert await bench.then(send=["aa"]) == ("a", {"a"})
    assert await bench.then(cancel=["a"]) == ("axyz", {"xyz"})
    assert await bench.then(cancel=["xyz"]) == ("axyz", {"aa"})


@run
async def test_new_images_wait_for_room_and_the_least_used_go():
    bench = Bench(3)
    assert await bench.then(send=["ab", "bc", "d", "wxyz"], finish=99) == ("abc", {"ab", "bc"})
    assert await bench.then(cancel=["ab"]) == ("abcd", {"bc", "d"})
    assert bench.held == set("bcd")
    assert await bench.then(cancel=["bc", "d"]) == ("abcdwxyz", {"wxyz"})
    await bench.then(cancel=["wxyz"])
    assert bench.held == set("xyz")


@run
async def test_a_failure_ends_its_own_request_and_is_not_remembered():
    bench = Bench(9)
    assert await bench.then(send=["a!b", "c"], finish=9) == ("a!c", {"c"})
    with pytest.raises(BadImage):
        await bench.requests["a!b"]
    assert await bench.then(send=["!"]) == ("a!c!", {"c"})
    assert isinstance(bench.requests["!"].exception(), BadImage)
