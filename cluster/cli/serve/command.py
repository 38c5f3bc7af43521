"""The `seriatim serve` command."""

import argparse
import json
import logging
import os
import re
import shlex
import signal
import ssl
import sys
import threading
import time
import urllib.request
from collections.abc import Sequence
from functools import partial
from typing import Any

import psutil

from seriatim.cluster.api.common.auth import key_variable
from seriatim.cluster.cli.serve import connect, flags, spellings, tls
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.protocol.errors import brief
from seriatim.cluster.runtime.log import logger
from seriatim.cluster.runtime.private_ray import check_loopback
from seriatim.workers.errors import StartupError

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_ROUTE_WAIT_S = 60
_ROUTE_S = 1
_GOODBYE_S = 4
_FLUSH_S = 0.5  # For the proxy to send the last events.
_ECHO_S = 0.5
_STATUS_S = 10  # Each look takes Serve some 20 ms of a core.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="The address to listen on. Default: 127.0.0.1.")
    parser.add_argument(
        "--port", type=int, default=8000, help="The port, or 0 for any free one. Default: 8000."
    )
    parser.add_argument("--address", help="A running Ray cluster to join. By default, start one on loopback.")
    parser.add_argument(
        "--app-name", default="default", help="The Serve application's name. Default: default."
    )
    parser.add_argument("--route-prefix", default="/", help="The path that every route is under. Default: /.")
    parser.add_argument(
        "--config", help="A YAML file of flags and their values. The command line wins over it."
    )
    parser.add_argument(
        "--hf-token", nargs="?", help="The hub's token. By default, HF_TOKEN or the stored one."
    )
    tls.add_arguments(parser)
    flags.add_settings(parser)


def plain_words(words: Sequence[str]) -> list[str]:
    add_arguments(parser := argparse.ArgumentParser())
    switches = {flag for action in parser._actions if action.nargs == 0 for flag in action.option_strings}
    return spellings.plain_words(words, switches)


def run(arguments: argparse.Namespace) -> int:
    _on_stop_signals(_interrupt)
    try:
        settings = flags.read_settings(arguments)
        arguments.route_prefix = "/" + arguments.route_prefix.strip("/")
        logger.setLevel(settings.log_level.upper())
        if arguments.hf_token and arguments.hf_token.lower() != "true":
            os.environ["HF_TOKEN"] = arguments.hf_token
        arguments.tls = tls.http_options(arguments)
        for notice in arguments.notices:
            logger.warning("%s", notice)
        with connect.joined(arguments) if arguments.address else connect.own_ray(settings, arguments):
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


def _interrupt(number: int, frame: Any, not_before: float = 0) -> None:
    """`make` and `timeout` pass on a signal that their whole group got, so one can arrive twice."""
    if time.monotonic() >= not_before:
        raise KeyboardInterrupt


def _on_stop_signals(handler: Any) -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Respect nohup.
            signal.signal(number, handler)


def _serve(settings: Settings, arguments: argparse.Namespace) -> None:
    from ray import serve
    from ray.serve.exceptions import RayServeException

    from seriatim.cluster.deploy.app import application

    counts = settings.api_server_count, settings.min_engines, settings.workers_per_engine
    logger.info("Starting %d ingress replica(s) and %d engine(s), each with %d worker(s)", *counts)
    quiet = {"log_level": "WARNING", "enable_access_log": False}
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.WARNING)
    try:
        address = {"host": arguments.host, "port": arguments.port}
        serve.start(http_options=address | arguments.tls, logging_config=quiet)
        url = _url(arguments)
        serve.run(
            application(settings, retry_starts=False),
            name=arguments.app_name,
            route_prefix=arguments.route_prefix,
            logging_config=quiet,
        )
    except (RuntimeError, ValueError, RayServeException) as error:
        status = serve.status().applications.get(arguments.app_name)
        messages = [deployment.message for deployment in status.deployments.values()] if status else []
        details = "\n".join([str(error), *messages]).strip()
        causes = re.findall(r"StartupError: (.+)", details)
        raise StartupError(causes[-1] if causes else f"the deployment failed: {details}") from None

    if arguments.ssl_cert_reqs == ssl.CERT_REQUIRED:  # We have no client's certificate with which to ask.
        time.sleep(_ROUTE_S)
    else:
        _wait_for_health(url)
    if not arguments.address:
        check_loopback(set(psutil.Process().children(recursive=True)), except_port=arguments.port)
    body = json.dumps({"model": settings.model_names[0], "messages": [{"role": "user", "content": "Hello!"}]})
    print(f"Seriatim is ready at {url}. Try:")
    headers = "-H 'Content-Type: application/json'"
    if settings.api_key:
        variable = (not arguments.api_key and key_variable()) or "YOUR_KEY"
        headers += f' -H "Authorization: Bearer ${variable}"'
    print(f"  curl {url}/v1/chat/completions {headers} -d {shlex.quote(body)}", flush=True)
    try:
        _wait_while_running(arguments.app_name)
    except KeyboardInterrupt:
        _on_stop_signals(partial(_interrupt, not_before=time.monotonic() + _ECHO_S))
        _drain(arguments.app_name, settings.shutdown_timeout)
        raise


def _url(arguments: argparse.Namespace) -> str:
    from ray.serve.context import _get_global_client

    client: Any = _get_global_client()
    host = client.http_config.host
    port = client.http_config.port
    if (host, port) != (arguments.host, arguments.port):
        logger.warning("Serve was running already, so it keeps its own host and port")
    is_secure = bool(client.http_config.ssl_certfile)
    if arguments.tls and not is_secure:
        raise StartupError("Serve was running already, without TLS.\nGive its own config the certificate")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host) or "127.0.0.1"
    host = f"[{host}]" if ":" in host else host
    return f"{'https' if is_secure else 'http'}://{host}:{port}{arguments.route_prefix.rstrip('/')}"


def _drain(name: str, seconds: float) -> None:
    """Open requests get that long, or until a second signal, and then an error and not a cut connection."""
    logger.info("Stopping. Open requests have %g s to finish; a second signal ends them now", seconds)
    try:
        _tell_ingresses(name, seconds)
        _on_stop_signals(signal.SIG_IGN)
    except KeyboardInterrupt:
        _on_stop_signals(signal.SIG_IGN)
        _tell_ingresses(name, 0)
    time.sleep(_FLUSH_S)


def _tell_ingresses(name: str, seconds: float) -> None:
    from ray import serve

    def tell() -> None:
        try:
            ingresses = serve.get_app_handle(name)
            found.set()
            ingresses.broadcast("_shut_down", seconds).results(timeout_s=seconds + _GOODBYE_S)
        except Exception as error:  # They may be down already, and we stop either way.
            logger.warning("Open requests are cut off without an error (%s)", brief(error))
        found.set()
        done.set()

    # If Ray has died, even finding the application would block for a minute.
    found = threading.Event()
    done = threading.Event()
    threading.Thread(target=tell, daemon=True).start()
    if found.wait(_GOODBYE_S):
        done.wait(seconds + _GOODBYE_S)


def _wait_for_health(url: str) -> None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # It asks this server, and sends nothing.
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    opener = urllib.request.build_opener(*handlers)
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
        time.sleep(_STATUS_S)
    raise StartupError(f"the application {name!r} is gone from the cluster")
