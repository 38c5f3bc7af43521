"""Getting `seriatim serve` a Ray: one of its own, or a cluster that is running."""

import argparse
import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from itertools import product

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.executor.placement import check_fit, machine_has_gpu
from seriatim.cluster.runtime.log import logger
from seriatim.cluster.runtime.ports import free_port
from seriatim.cluster.runtime.private_ray import local_ray
from seriatim.workers.config.cache_size import Room, count_blocks
from seriatim.workers.config.source import check_safetensors
from seriatim.workers.distributed.stage import StageShare
from seriatim.workers.errors import StartupError
from seriatim.workers.startup.host_memory import free_memory


@contextlib.contextmanager
def own_ray(settings: Settings, arguments: argparse.Namespace) -> Iterator[None]:
    arguments.port = free_port(arguments.host, arguments.port)
    _fetch(settings)
    os.environ["HF_HUB_OFFLINE"] = "1"  # Everything is here now, so Ray's processes need not ask again.
    logger.info("Starting Ray on loopback")
    with local_ray() as address:
        import ray

        check_fit(settings, ray.cluster_resources(), machine_has_gpu())
        logger.info("Ray is at %s", address)
        yield


@contextlib.contextmanager
def joined(arguments: argparse.Namespace) -> Iterator[None]:
    """The cluster is not ours, so only our application is taken down at the end."""
    import ray
    from ray import serve

    logger.info("Joining Ray at %s", arguments.address)
    _check_listening(arguments.address)
    try:
        ray.init(address=arguments.address, logging_level=logging.WARNING)
    except Exception as error:
        raise StartupError(f"cannot join Ray at {arguments.address}: {error}") from None
    for name, application in _applications().items():
        if name == arguments.app_name or application["route_prefix"] == arguments.route_prefix:
            raise StartupError(
                f"the cluster already runs the application {name!r} at {application['route_prefix']}; "
                "choose another --app-name and --route-prefix"
            )
    arguments.port = arguments.port or free_port(arguments.host, 0)
    try:
        yield
    finally:
        if arguments.app_name in serve.status().applications:
            serve.delete(arguments.app_name)
        ray.shutdown()


def _applications() -> dict[str, dict[str, str]]:
    """Serve's public status leaves out route prefixes."""
    from ray.serve.context import _get_global_client

    client = _get_global_client(raise_if_no_controller_running=False)
    return dict(client.get_serve_details()["applications"]) if client else {}


def _check_listening(address: str) -> None:
    """Ray would retry for minutes, and could not be interrupted."""
    if address == "auto":
        return
    host, _, port = address.rpartition(":")
    if not port.isdigit() or "://" in host:
        raise StartupError(f"--address takes the head node's HOST:PORT, or auto, not {address!r}")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, OverflowError) as error:
        raise StartupError(f"cannot reach Ray at {address}: {error}") from None


def _fetch(settings: Settings) -> None:
    """Download here, where progress can be seen, and refuse what can be refused before Ray starts."""
    from seriatim.cluster.text.template import read_template
    from seriatim.cluster.text.tokenizer import check_tokenizer, fetch_tokenizer

    logger.info("Fetching %s", settings.model)
    checkpoint = open_checkpoint(settings)
    ranks = settings.tensor_parallel_size
    if settings.device == "cpu" or (settings.device == "auto" and not machine_has_gpu()):
        room = Room(free_memory() // (settings.workers_per_engine * settings.max_engines))
        for stage, rank in product(range(settings.pipeline_parallel_size), range(ranks)):
            count_blocks(checkpoint.config, StageShare(checkpoint.config, stage, rank, ranks).footprint, room)
    if settings.chat_template:
        read_template(settings.chat_template)
    check_tokenizer(fetch_tokenizer(checkpoint.tokenizer))
    # Before the weights: once those are cached, a file that is not is taken not to exist.
    if checkpoint.config.spec.vision:
        checkpoint.tokenizer.find("chat_template.json")
        for file in ("processor_config.json", "preprocessor_config.json"):
            checkpoint.config.source.find(file)
    for path in checkpoint.config.source.weight_files():
        check_safetensors(path)
    if (speculation := checkpoint.config.speculation) and speculation.checkpoint:
        for path in speculation.checkpoint.source.weight_files():
            check_safetensors(path)
