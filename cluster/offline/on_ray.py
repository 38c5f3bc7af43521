"""The server's endpoints through its handle, for a model that takes several ranks or engines."""

import asyncio
import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from pydantic import BaseModel

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.executor.placement import check_fit, machine_has_gpu
from seriatim.cluster.offline.session import Call
from seriatim.cluster.protocol.errors import RequestError, brief, unavailable
from seriatim.cluster.runtime.private_ray import local_ray
from seriatim.workers.errors import StartupError

_QUIET = {"log_level": "WARNING", "enable_access_log": False}


@contextmanager
def on_ray(settings: Settings) -> Iterator[Call]:
    """On the Ray that this process has joined, or else on one of its own. It opens no HTTP port."""
    open_checkpoint(settings).config.source.weight_files()  # Here, a download's progress can be seen.
    import ray
    from ray import serve

    name = f"seriatim-offline-{secrets.token_hex(4)}"
    with ExitStack() as stack:
        if ray.is_initialized():
            stack.callback(serve.delete, name)
        else:
            stack.enter_context(local_ray())
            check_fit(settings, ray.cluster_resources(), machine_has_gpu())
        _deploy(settings, name)
        yield stack.enter_context(on_application(name))


@contextmanager
def on_application(name: str) -> Iterator[Call]:
    """One that is running already, on the Ray that this process has joined."""
    from ray import serve

    from seriatim.cluster.deploy.handle import Handle

    yield partial(_call, Handle(serve.get_app_handle(name)))


def _deploy(settings: Settings, name: str) -> None:
    from ray import serve
    from ray.serve.exceptions import RayServeException

    from seriatim.cluster.deploy.app import application

    logging.getLogger("ray.serve").addFilter(_is_warning)
    try:
        if not serve.status().applications:
            serve.start(proxy_location="Disabled", logging_config=_QUIET)
        app = application(settings, retry_starts=False)
        serve.run(app, name=name, route_prefix=None, logging_config=_QUIET)
    except (RuntimeError, ValueError, RayServeException) as error:
        status = serve.status().applications.get(name)
        details = [str(error), *(each.message for each in (status.deployments.values() if status else ()))]
        causes = re.findall(r"StartupError: (.+)", "\n".join(details))
        raise StartupError(causes[-1] if causes else "\n".join(details).strip()) from None
    finally:
        logging.getLogger("ray.serve").removeFilter(_is_warning)


def _is_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING


async def _call(handle: Any, method: str, body: Any) -> Any:
    call = getattr(handle, method).remote(body)
    try:
        reply = await call
    except asyncio.CancelledError:
        call.cancel()
        raise
    except RequestError as error:  # Ray's own copy has a traceback for its text.
        raise RequestError(error.message, error.param, error.status, error.code) from None
    except Exception as error:
        raise unavailable(f"the application did not answer ({brief(error)})") from None
    return reply.model_dump(mode="json", exclude_unset=True) if isinstance(reply, BaseModel) else reply
