"""`seriatim serve`."""

import argparse
import contextlib
import json
import logging
import os
import re
import shlex
import signal
import socket
import sys
import time
import urllib.request
from collections.abc import Iterator
from typing import Any

from seriatim.cluster.checkpoint import open_checkpoint
from seriatim.cluster.cli import flags
from seriatim.cluster.log import logger
from seriatim.cluster.private_ray import local_ray
from seriatim.cluster.settings import Settings
from seriatim.workers.cache_size import count_blocks
from seriatim.workers.errors import StartupError
from seriatim.workers.memory import free_memory
from seriatim.workers.sharding import shard

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ROUTE_WAIT_S = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
    parser.add_argument(
        "--port", type=int, default=8000, help="The port, or 0 for any free one. Default: 8000."
    )
    parser.add_argument("--address", help="A running Ray cluster to join. By default, start one on loopback.")
    parser.add_argument(
        "--app-name", default="default", help="The Serve application's name. Default: default."
    )
    flags.add_settings(parser)


def run(arguments: argparse.Namespace) -> int:
    _on_stop_signals(_interrupt)
    try:
        settings = flags.read_settings(arguments)
        for notice in arguments.notices:
            logger.warning("%s", notice)
        with _joined(arguments) if arguments.address else _own_ray(settings, arguments):
            try:
                _on_stop_signals(_interrupt)  # Ray has put in a handler of its own.
                _serve(settings, arguments)
            finally:
                _on_stop_signals(signal.SIG_IGN)  # A second Ctrl-C must not cut the clean-up short.
    except StartupError as error:
        print(f"seriatim: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        logger.info("Stopped")
    return 0


def _interrupt(number: int, frame: Any) -> None:
    raise KeyboardInterrupt


def _on_stop_signals(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
            signal.signal(number, handler)


@contextlib.contextmanager
def _own_ray(settings: Settings, arguments: argparse.Namespace) -> Iterator[None]:
    arguments.port = _free_port(arguments.host, arguments.port)
    _fetch(settings)
    os.environ["HF_HUB_OFFLINE"] = "1"  # Everything is here now, so Ray's processes need not ask again.
    logger.info("Starting Ray on loopback")
    with local_ray() as address:
        import ray

        wanted, cpus = (
            settings.tensor_parallel_size * settings.cpus_per_worker,
            ray.cluster_resources()["CPU"],
        )
        if wanted > cpus:
            raise StartupError(
                f"the workers would reserve {wanted:g} CPUs of {cpus:g}; lower --cpus-per-worker"
            )
        logger.info("Ray is at %s", address)
        yield


@contextlib.contextmanager
def _joined(arguments: argparse.Namespace) -> Iterator[None]:
    """The cluster is not ours, so only our application is taken down at the end."""
    import ray
    from ray import serve

    if arguments.address == "local":
        raise StartupError("--address names a running cluster; leave it out to start one")
    logger.info("Joining Ray at %s", arguments.address)
    try:
        ray.init(address=arguments.address, logging_level=logging.WARNING)
    except Exception as error:
        raise StartupError(f"cannot join Ray at {arguments.address}: {error}") from None
    if arguments.app_name in serve.status().applications:
        raise StartupError(
            f"the cluster already runs an application named {arguments.app_name!r}; see --app-name"
        )
    arguments.port = arguments.port or _free_port(arguments.host, 0)
    try:
        yield
    finally:
        if arguments.app_name in serve.status().applications:
            serve.delete(arguments.app_name)
        ray.shutdown()


def _free_port(host: str, port: int) -> int:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.create_server((host, port), family=family) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise StartupError(f"cannot listen on {host} port {port} ({error}); see --host and --port") from None


def _fetch(settings: Settings) -> None:
    """Download here, where progress can be seen, and refuse what can be refused before Ray starts."""
    from seriatim.cluster.text.template import read_template
    from seriatim.cluster.text.tokenizer import fetch_tokenizer

    logger.info("Fetching %s", settings.model)
    checkpoint, ranks = open_checkpoint(settings), settings.tensor_parallel_size
    most_kv_heads = max(map(len, shard(checkpoint.config.spec, ranks).kv_heads))
    count_blocks(checkpoint.config, most_kv_heads, free_memory() // ranks)
    if settings.chat_template:
        read_template(settings.chat_template)
    fetch_tokenizer(checkpoint.tokenizer)
    checkpoint.config.source.weight_files()


def _serve(settings: Settings, arguments: argparse.Namespace) -> None:
    from ray import serve
    from ray.serve.exceptions import RayServeException

    from seriatim.cluster.app import build_app

    logger.info("Starting the ingress, the engine and %d worker(s)", settings.tensor_parallel_size)
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    try:
        serve.start(http_options={"host": arguments.host, "port": arguments.port}, logging_config=quiet)
        serve.run(build_app(settings), name=arguments.app_name, logging_config=quiet)
    except (RuntimeError, ValueError, RayServeException) as error:
        status = serve.status().applications.get(arguments.app_name)
        messages = [deployment.message for deployment in status.deployments.values()] if status else []
        details = "\n".join([str(error), *messages]).strip()
        causes = re.findall(r"StartupError: (.+)", details)
        raise StartupError(causes[-1] if causes else f"the deployment failed: {details}") from None

    host = {"0.0.0.0": "127.0.0.1", "::": "::1", "": "127.0.0.1"}.get(arguments.host, arguments.host)
    url = f"http://[{host}]:{arguments.port}" if ":" in host else f"http://{host}:{arguments.port}"
    _wait_for_health(url)
    body = json.dumps({"model": settings.model_names[0], "messages": [{"role": "user", "content": "Hello!"}]})
    print(f"Seriatim is ready at {url}. Try:")
    print(
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d {shlex.quote(body)}",
        flush=True,
    )
    _wait_while_running(arguments.app_name)


def _wait_for_health(url: str) -> None:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + _ROUTE_WAIT_S
    while True:
        try:
            opener.open(f"{url}/health", timeout=10).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise StartupError(
                    f"the model is loaded, but {url}/health does not answer: {error}"
                ) from None
        time.sleep(0.1)


def _wait_while_running(name: str) -> None:
    from ray import serve

    while name in serve.status().applications:
        time.sleep(2)
    raise StartupError(f"the application {name!r} is gone from the cluster")
