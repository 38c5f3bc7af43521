"""Which kind of device serves, and what a worker reserves from Ray."""

import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from seriatim.cluster.config.settings import Settings
from seriatim.workers.errors import StartupError

HEAD = "node:__internal_head__"  # A resource that only Ray's head has.
NODE_LABEL = "ray.io/node-id"
_GPU_SETTINGS = ("disable_custom_all_reduce", "enforce_eager", "gpu_memory_utilization", "gpus_per_worker")
_UNLISTED = (
    "this machine has an NVIDIA GPU, but Ray does not list it. If its driver is at fault, nvidia-smi should "
    "say why; --device cpu serves without the GPU"
)


def with_device(settings: Settings, resources: Mapping[str, float], has_gpu: bool) -> Settings:
    """The same settings, with `auto` decided by Ray's resources and by whether this machine has a GPU."""
    if settings.device != "auto":
        return settings
    listed = resources.get("GPU")
    if has_gpu and not listed:
        raise StartupError(_UNLISTED)
    return settings.model_copy(update={"device": "cuda" if listed else "cpu"})


def idle_settings(settings: Settings) -> list[str]:
    """Those that were given, and mean nothing on the device that serves."""
    idle = ("threads_per_worker", "cpu_instructions") if settings.device == "cuda" else _GPU_SETTINGS
    return [name for name in idle if name in settings.model_fields_set]


def worker_bundle(settings: Settings) -> dict[str, float]:
    return {"CPU": settings.cpus_per_worker} | (
        {"GPU": settings.gpus_per_worker} if settings.device == "cuda" else {}
    )


def has_room(resources: Mapping[str, float], settings: Settings, num_workers: int) -> bool:
    return all(resources.get(name, 0) >= each * num_workers for name, each in worker_bundle(settings).items())


def engine_placement(settings: Settings, nodes: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Its actor's options. On a head with no room, an engine's workers would escape max_replicas_per_node."""
    heads = (node for node in nodes if node["Alive"] and HEAD in node["Resources"])
    head = next(heads, None) if settings.max_replicas_per_node else None
    if head is None or has_room(head["Resources"], settings, 1):
        return {}
    return {"label_selector": {NODE_LABEL: f"!{head['NodeID']}"}}


def replicas_per_node(settings: Settings, num_nodes: int, nodes_per_replica: int) -> int:
    """How many engines a node's cores and memory are kept for, if Serve spreads them evenly."""
    even = math.ceil(settings.max_engines * nodes_per_replica / max(1, num_nodes))
    return min(even, settings.max_replicas_per_node or even)


def machine_has_gpu(devices: Path = Path("/dev")) -> bool:
    """Going by its device files, which are there even when the driver does not work."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    return not hidden and any(devices.glob("nvidia[0-9]*"))


def check_fit(settings: Settings, resources: Mapping[str, float], has_gpu: bool) -> None:
    """Refuse what a Ray of one machine, which will never grow, could not place."""
    degree = settings.workers_per_engine
    engines = settings.min_engines
    ranks = degree * engines
    stages = f" at {settings.pipeline_parallel_size} stages" if settings.pipeline_parallel_size > 1 else ""
    cpus = resources["CPU"]
    gpus = int(resources.get("GPU", 0))
    if engines > (settings.max_replicas_per_node or engines):
        raise StartupError(f"--max-replicas-per-node leaves no room for {engines} engines on one machine")
    if (wanted := ranks * settings.cpus_per_worker) > cpus:
        raise StartupError(f"the workers would reserve {wanted:g} CPUs of {cpus:g}; lower --cpus-per-worker")
    if not gpus and has_gpu and settings.device != "cpu":
        raise StartupError(_UNLISTED)
    if not gpus and settings.device == "cuda":
        raise StartupError("--device is cuda, but Ray finds no GPU on this machine")
    if gpus and settings.device != "cpu" and ranks > gpus * int(1 / settings.gpus_per_worker):
        raise StartupError(
            f"--tensor-parallel-size {settings.tensor_parallel_size}{stages}"
            f"{f' in {engines} engines' if engines > 1 else ''} needs "
            f"{ranks} × {settings.gpus_per_worker:g} GPUs, and this machine has {gpus}"
        )


def count_cores() -> int:
    """Those that Ray has on this node, which follows a container's limit."""
    import ray  # The command reads this module before Ray may be imported.

    here = ray.get_runtime_context().get_node_id()
    return max(1, *(int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["NodeID"] == here))
