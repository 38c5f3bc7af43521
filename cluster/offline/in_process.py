"""The server's endpoints over one rank in this process. It starts no Ray."""

import asyncio
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

from seriatim.cluster.api.common.service import Service, as_request_error
from seriatim.cluster.api.endpoints import ENDPOINTS, Services
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.responses.service import ResponsesService
from seriatim.cluster.api.responses.store import Store
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.core import EngineCore
from seriatim.cluster.offline.local_executor import LocalExecutor, count_own_cores, with_own_device
from seriatim.cluster.offline.local_source import ENGINE_NAME, LocalSource
from seriatim.cluster.offline.session import Call
from seriatim.cluster.protocol.json_text import dumps

_BY_METHOD = {endpoint.method: endpoint for endpoint in ENDPOINTS}


@contextmanager
def in_process(settings: Settings, loop: asyncio.AbstractEventLoop) -> Iterator[Call]:
    settings = with_own_device(settings)
    model = ServedModel(settings)
    with closing(LocalExecutor(settings)) as executor:
        model.limit_length(executor.config.max_model_len)
        yield partial(_call, loop.run_until_complete(_services(model, executor)))


async def _services(model: ServedModel, executor: LocalExecutor) -> Services:
    settings = model.settings
    engine = EngineCore(ENGINE_NAME, executor, settings, count_own_cores())
    service = Service(model, LocalSource(engine, executor.fingerprint))
    store = Store(settings.response_store_bytes, settings.response_store_ttl_s, time.monotonic)
    return Services(service, ResponsesService(service, lambda name, *given: getattr(store, name)(*given)))


async def _call(services: Services, method: str, body: Any) -> Any:
    endpoint = _BY_METHOD[method]
    try:
        accepted = await endpoint.accept(services, body, RequestContext())
        reply = await accepted.whole()
    except Exception as error:
        raise as_request_error(error) from None
    return json.loads(dumps(reply)) if endpoint.chunk else reply
