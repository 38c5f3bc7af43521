"""The Serve application."""

from collections.abc import Mapping
from typing import Any

import ray
from ray import serve

from seriatim.cluster.engine.deployment import Engine
from seriatim.cluster.engine.placement import machine_has_gpu, with_device
from seriatim.cluster.ingress import Ingress
from seriatim.cluster.responses.deployment import ResponseStore
from seriatim.cluster.settings import Settings

# An ingress holds this many requests open, as many more may wait for it, and the rest get a 503.
MAX_OPEN_REQUESTS = 2048


def build_app(settings: Settings | Mapping[str, Any]) -> serve.Application:
    """The builder for `serve deploy`, `serve run` and `serve.run`. It reads no file and loads nothing."""
    settings = Settings.model_validate(settings if isinstance(settings, Settings) else dict(settings))
    if ray.is_initialized():  # Decided once, or an engine that lost its GPU would come back on the CPU.
        settings = with_device(settings, ray.cluster_resources(), machine_has_gpu())
    shared: dict[str, Any] = {
        "ray_actor_options": {"num_cpus": 0},
        "max_constructor_retry_count": 1,  # A refused model is refused again.
        "graceful_shutdown_wait_loop_s": 0.1,
    }
    engine: Any = serve.deployment(
        Engine,
        name="Engine",
        max_ongoing_requests=2 * MAX_OPEN_REQUESTS,  # So that a health check never waits for a place.
        health_check_period_s=1,
        **shared,
    )
    ingress: Any = serve.deployment(
        serve.ingress()(Ingress),
        name="Ingress",
        max_ongoing_requests=MAX_OPEN_REQUESTS,
        max_queued_requests=MAX_OPEN_REQUESTS,
        **shared,
    )
    # Readers wait inside it, and must not keep a writer out. The ingress replicas bound how many there are.
    store: Any = serve.deployment(ResponseStore, name="ResponseStore", max_ongoing_requests=1 << 20, **shared)
    app: serve.Application = ingress.bind(settings, engine.bind(settings), store.bind(settings))
    return app
