"""Which images' embeddings an engine's workers hold, and whose turn it is at the encoder."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager

from seriatim.cluster.engine.executor.base import Executor
from seriatim.cluster.engine.worker_cache import WorkerCache
from seriatim.cluster.runtime.background import Background
from seriatim.workers.protocol.images import ImageFile


class ImageCache:
    """The image embeddings that the workers hold.

    Requests with a new image take turns. A turn waits until its embeddings fit beside those in use.

    An image whose request is given up goes on being encoded, for a client that tries again, until the encoder
    is wanted for another.
    """

    def __init__(
        self, workers: Executor, background: Background, max_bytes: int, embedding_bytes: int
    ) -> None:
        self._workers = workers
        self._max_bytes = max_bytes
        self._embedding_bytes = embedding_bytes
        self._cache = WorkerCache(workers.drop_images, background, max_bytes)
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()
        self._last: tuple[str, asyncio.Task[None]] | None = None
        self._is_full = False  # Even cached images then wait, or their users might never leave room.
        self._in_use: Counter[tuple[str, int]] = Counter()  # Requests, by an image's key and bytes.
        self.num_encoded = 0

    @asynccontextmanager
    async def held(self, images: Sequence[ImageFile]) -> AsyncIterator[None]:
        sized = Counter({(image.key, self._bytes_of(image)) for image in images})
        with self._cache.pinned([key for key, _ in sized]), ExitStack() as stack:
            if not self._is_full and all(image.key in self._cache for image in images):
                self._use(sized, stack)
            else:
                async with self._turn:
                    await self._wait_for_room(sized)
                    self._use(sized, stack)
                    for image in images:
                        await self._encode(image)
            for image in images:
                await self._cache.ready(image.key)
            yield

    def _bytes_of(self, image: ImageFile) -> int:
        return image.grid.size * self._embedding_bytes

    async def _wait_for_room(self, sized: Counter[tuple[str, int]]) -> None:
        try:
            while self._in_use and sum(size for _, size in self._in_use | sized) > self._max_bytes:
                self._is_full = True
                self._released.clear()
                await self._released.wait()
        finally:
            self._is_full = False

    def _use(self, sized: Counter[tuple[str, int]], stack: ExitStack) -> None:
        def release() -> None:
            self._in_use -= sized
            self._released.set()

        self._in_use += sized
        stack.callback(release)

    async def _encode(self, image: ImageFile) -> None:
        if image.key in self._cache:
            return
        if self._last:
            key, task = self._last
            if not self._cache.is_pinned(key):
                task.cancel()
            await asyncio.wait([task])
        self._last = (
            image.key,
            self._cache.add(image.key, self._bytes_of(image), self._workers.load_image(image)),
        )
        self.num_encoded += 1
        await self._cache.ready(image.key)
