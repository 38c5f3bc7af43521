"""The Serve application."""

import os
import secrets
from collections.abc import Mapping
from typing import Any

import ray
from pydantic import SecretStr
from ray import serve
from ray.serve.config import BackpressureConfig

from seriatim.cluster.api.common.auth import key_variable
from seriatim.cluster.api.common.service import GOODBYE_S
from seriatim.cluster.client.routing.pinned_router import PinnedRouter
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.deploy.coordinator import Coordinator
from seriatim.cluster.deploy.engine import Engine
from seriatim.cluster.deploy.ingress import Ingress
from seriatim.cluster.deploy.metrics_ledger import MetricsLedger
from seriatim.cluster.deploy.response_store import ResponseStore
from seriatim.cluster.engine.executor.placement import HEAD, engine_placement, machine_has_gpu, with_device
from seriatim.cluster.protocol.errors import RETRY_AFTER_S

# The ingress replicas bound these calls, and a health check must never wait for a place.
_UNLIMITED = 1 << 20
_SPARE_PLACES = 1024  # Past max_open_requests, for /health and for saying 429.
# Ray deals replicas out over the nodes only if they reserve something. Otherwise it draws lots.
_ANYWHERE: dict[str, Any] = {"num_cpus": 0, "memory": 1 << 20}
# Nothing outlives the head node, so there the loss of an engine's node cannot take it.
_ON_THE_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {HEAD: 0.001}}

# A fault-tolerant head can be lost while the rest goes on. It has no CPUs, so this keeps off it.
_OFF_THE_HEAD: dict[str, Any] = {"num_cpus": 0.01}


def build_app(settings: Settings | Mapping[str, Any]) -> serve.Application:
    """The builder for `serve deploy`, `serve run` and `serve.run`. It reads no file and loads nothing."""
    given = settings if isinstance(settings, Settings) else dict(settings)
    return application(Settings.model_validate(given))


def application(settings: Settings, retry_starts: bool = True) -> serve.Application:
    """Without retries a refused model is told sooner, but one failure would halt a redeploy for good."""
    if not settings.api_key and (name := key_variable()):  # An ingress's node has its own environment.
        settings = settings.model_copy(update={"api_key": (SecretStr(os.environ[name].strip()),)})
    if settings.enable_lora and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in (
        "1",
        "true",
    ):
        settings = settings.model_copy(update={"allow_runtime_lora_updating": True})
    engine_actor = _ANYWHERE if settings.ingress_on_head else _OFF_THE_HEAD
    if ray.is_initialized():  # Decided once, or an engine that lost its GPU would come back on the CPU.
        settings = with_device(settings, ray.cluster_resources(), machine_has_gpu())
        engine_actor = engine_actor | engine_placement(settings, ray.nodes())
    shared: dict[str, Any] = {"graceful_shutdown_wait_loop_s": 0.1}
    shared |= {} if retry_starts else {"max_constructor_retry_count": 1}
    place = _ON_THE_HEAD if settings.ingress_on_head else _OFF_THE_HEAD
    single = {"max_ongoing_requests": _UNLIMITED, "ray_actor_options": place, **shared}
    store: Any = serve.deployment(ResponseStore, name="ResponseStore", **single)
    ledger: Any = serve.deployment(MetricsLedger, name="MetricsLedger", **single)
    coordinator: Any = serve.deployment(Coordinator, name="Coordinator", **single)
    # In a redeploy, old and new replicas meet each other's coordinators.
    deployment_id = secrets.token_hex(8)
    followed = (
        coordinator.bind(settings, deployment_id) if settings.is_controlled or settings.enable_lora else None
    )
    engine = _engine(settings, ray_actor_options=engine_actor, **shared)
    app: serve.Application = _ingress(settings, **shared).bind(
        settings,
        engine.bind(settings, followed if settings.is_controlled else None, deployment_id),
        store.bind(settings),
        ledger.bind(settings) if settings.api_server_count > 1 else None,
        followed,
        deployment_id,
    )
    return app


def _engine(settings: Settings, **options: Any) -> Any:
    replicas: dict[str, Any] = {"num_replicas": settings.data_parallel_size}
    if scaling := settings.autoscaling_config:
        defaults = {
            "min_replicas": settings.min_engines,
            "initial_replicas": max(settings.min_engines, settings.data_parallel_size),
            "target_ongoing_requests": settings.max_num_seqs,  # More than that have to queue.
        }
        replicas = {"autoscaling_config": defaults | scaling.model_dump(exclude_none=True)}
    replicas["max_replicas_per_node"] = settings.max_replicas_per_node
    return serve.deployment(
        Engine,
        name="Engine",
        max_ongoing_requests=_UNLIMITED,
        request_router_config={"request_router_class": PinnedRouter},
        health_check_period_s=1,
        health_check_timeout_s=settings.health_timeout_s,
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
        **replicas,
        **options,
    )


def _ingress(settings: Settings, **options: Any) -> Any:
    place = _ON_THE_HEAD if settings.api_server_count == 1 else _ANYWHERE
    return serve.deployment(
        serve.ingress()(Ingress),
        name="Ingress",
        num_replicas=settings.api_server_count,
        max_ongoing_requests=settings.max_open_requests + _SPARE_PLACES,
        max_queued_requests=settings.api_server_count * settings.max_open_requests + _SPARE_PLACES,
        backpressure_config=BackpressureConfig(status_code=429, retry_after_s=RETRY_AFTER_S),
        graceful_shutdown_timeout_s=settings.shutdown_timeout + 2 * GOODBYE_S,
        max_surge_percent=100,  # In a redeploy the old replicas serve until the new ones can.
        ray_actor_options=place if settings.ingress_on_head else _OFF_THE_HEAD,
        **options,
    )
