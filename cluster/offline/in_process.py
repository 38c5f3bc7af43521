"""The server's endpoints over one rank in this process. It starts no Ray."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from seriatim.cluster.api.common.service import Service, as_request_error
from seriatim.cluster.api.endpoints import ENDPOINTS, Services
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.responses.service import ResponsesService
from seriatim.cluster.api.responses.store import Store
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.control.sources import open_adapter
from seriatim.cluster.engine.core import EngineCore
from seriatim.cluster.offline.local_executor import LocalExecutor, count_own_cores, with_own_device
from seriatim.cluster.offline.local_source import ENGINE_NAME, LocalSource
from seriatim.cluster.offline.session import Call
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.protocol.json_text import dumps
from seriatim.workers.errors import StartupError

_BY_METHOD = {endpoint.method: endpoint for endpoint in ENDPOINTS}


@contextmanager
def in_process(settings: Settings, loop: asyncio.AbstractEventLoop) -> Iterator[Call]:
    settings = with_own_device(settings)
    model = ServedModel(settings)
    with closing(LocalExecutor(settings)) as executor:
        model.limit_length(executor.config.max_model_len)
        yield loop.run_until_complete(_LocalServer.start(model, executor)).call


class _LocalServer:
    """An engine and an ingress's services, with those of the handle's methods that offline work calls."""

    def __init__(self, model: ServedModel, executor: LocalExecutor) -> None:
        settings = model.settings
        self._model = model
        self._engine = EngineCore(ENGINE_NAME, executor, settings, count_own_cores())
        service = Service(model, LocalSource(self._engine, executor.fingerprint))
        store = Store(settings.response_store_bytes, settings.response_store_ttl_s, time.monotonic)
        responses = ResponsesService(service, lambda name, *given: getattr(store, name)(*given))
        self._services = Services(service, responses)

    @staticmethod
    async def start(model: ServedModel, executor: LocalExecutor) -> "_LocalServer":
        server = _LocalServer(model, executor)
        try:
            for module in model.settings.lora_modules:
                await server._load_adapter(module.name, module.path)
        except RequestError as error:
            raise StartupError(f"--lora-modules: {error}") from None
        return server

    async def call(self, method: str, body: Any) -> Any:
        if method == "load_lora_adapter":
            return await self._load_adapter(body["lora_name"], body["lora_path"])
        if method == "unload_lora_adapter":
            return self._unload_adapter(body["lora_name"])
        endpoint = _BY_METHOD[method]
        try:
            accepted = await endpoint.accept(self._services, body, RequestContext())
            reply = await accepted.whole()
        except Exception as error:
            raise as_request_error(error) from None
        return json.loads(dumps(reply)) if endpoint.chunk else reply

    async def _load_adapter(self, name: str, path: str) -> None:
        adapter = await asyncio.to_thread(open_adapter, name, path, self._model.settings)
        if refusal := await self._engine.check_adapter(adapter):
            raise refusal
        self._model.adapters = {**self._model.adapters, name: adapter}

    def _unload_adapter(self, name: str) -> None:
        self._model.adapters = {other: each for other, each in self._model.adapters.items() if other != name}
