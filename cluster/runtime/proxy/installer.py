"""Installs the guard in each of Serve's proxies, and in any new one. Each ingress replica does so."""

import asyncio
import pickle
from typing import Any

from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from seriatim.cluster.protocol.errors import brief
from seriatim.cluster.runtime import proxy
from seriatim.cluster.runtime.log import logger
from seriatim.cluster.runtime.proxy.guard import install
from seriatim.cluster.runtime.serve_internals import moved, serve_controller
from seriatim.workers import channel

_POLL_S = 1
_ANSWER_S = 30


class GuardInstaller:
    """Puts the guard into Serve's proxies.

    The guard's code is sent by value, since a proxy does not have its application's packages.
    """

    def __init__(self, app_name: str, ingress_address: str) -> None:
        self._arguments = app_name, ingress_address
        self._controller = serve_controller()
        self._guarded: set[Any] = set()
        for module in (proxy, channel):
            cloudpickle.register_pickle_by_value(module)
        try:
            self._code = cloudpickle.dumps(install)
        finally:
            for module in (proxy, channel):
                cloudpickle.unregister_pickle_by_value(module)

    async def start(self) -> None:
        if failure := await self._install():
            raise moved(f"its proxy cannot be guarded ({failure})")

    async def follow(self) -> None:
        """For ever."""
        while True:
            await asyncio.sleep(_POLL_S)
            if failure := await self._install():
                logger.error("A proxy cannot be guarded against bursts and slow readers (%s)", failure)

    async def _install(self) -> str | None:
        """Says what went wrong in a proxy. One that cannot be reached is left for the next time."""
        code = self._code
        arguments = self._arguments
        try:
            proxies = set((await self._controller.get_proxies.remote()).values())
        except RayError:
            return None
        self._guarded &= proxies
        for actor in proxies - self._guarded:
            try:
                async with asyncio.timeout(_ANSWER_S):
                    await actor.ready.remote()
                    await actor.__ray_call__.remote(lambda own: pickle.loads(code)(own, *arguments))
            except (RayError, TimeoutError) as error:
                if not isinstance(error, RayTaskError) or "Failed to bind" in str(error):
                    continue
                self._guarded.add(actor)
                return brief(error)
            self._guarded.add(actor)
        return None
