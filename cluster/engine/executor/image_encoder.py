"""An engine's side of its ImageEncoder actor."""

import asyncio
import contextlib
import itertools
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError, RayActorError, RayError

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.protocol.errors import RequestError, brief, unavailable
from seriatim.cluster.runtime.log import logger
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.protocol.images import BadImage, ImageFile
from seriatim.workers.vision.actor import ImageEncoder

_RESTART_POLL_S = 0.2


class EncoderClient:
    """Starts an ImageEncoder actor and sends it images.

    Ray restarts an encoder that dies, so an image that kills it fails no other request.
    """

    def __init__(self, config: WorkerConfig, settings: Settings, gpu: str | None, strategy: Any) -> None:
        actor: Any = ray.remote(ImageEncoder)
        self._actor = actor.options(num_cpus=0, max_restarts=-1, scheduling_strategy=strategy).remote(
            config, gpu, settings.mm_processor_kwargs
        )
        self._timeout_s = settings.image_timeout_s
        self._numbers = itertools.count()
        self._deadline: float | None = None
        self.loss: ActorDiedError | None = None  # Set if it could not be started again.

    async def identity(self) -> str:
        """It waits for an encoder that is starting again."""
        while True:
            try:
                return str(await self._actor.identity.remote())
            except ActorUnavailableError:
                await asyncio.sleep(_RESTART_POLL_S)
            except ActorDiedError as error:
                self.loss = error
                raise

    async def encode(self, image: ImageFile) -> Any:
        """A reference to its embeddings. An image has a second try if the encoder dies under it."""
        now = asyncio.get_running_loop().time
        # Until it shows a sign of life, one deadline stands, or impatient clients would keep it frozen.
        self._deadline = self._deadline or now() + self._timeout_s
        try:
            async with asyncio.timeout_at(self._deadline) as limit:
                await self.identity()
                self._deadline = None
                limit.reschedule(now() + self._timeout_s)
                with contextlib.suppress(RayActorError):
                    return await self._try(image)
                await self.identity()
                return await self._try(image)
        except TimeoutError:
            self._deadline = None
            ray.kill(self._actor, no_restart=False)
            raise _failure(f"no answer within image_timeout_s, {self._timeout_s:g} s") from None
        except RayError as error:
            raise _failure(brief(error)) from None

    async def _try(self, image: ImageFile) -> Any:
        fault, embeddings = self._actor.encode.remote(image, next(self._numbers))
        if (problem := await fault) is not None:
            raise BadImage(problem, image.key)
        return embeddings

    def close(self) -> None:
        ray.kill(self._actor)


def _failure(reason: str) -> RequestError:
    logger.error("The image encoder failed: %s", reason)
    return unavailable(f"the image encoder failed ({reason})")
