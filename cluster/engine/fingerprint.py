"""What an engine is known by."""

import hashlib
from typing import TYPE_CHECKING

from seriatim.workers.config import WorkerConfig

if TYPE_CHECKING:
    from seriatim.cluster.settings import Settings


def engine_fingerprint(of_workers: str, tower_identity: str | None) -> str:
    return (
        hashlib.sha256((of_workers + tower_identity).encode()).hexdigest() if tower_identity else of_workers
    )


def contract_of(config: WorkerConfig, settings: "Settings") -> str:
    """What an ingress and an engine must agree on, since old and new ones meet in a redeploy."""
    model = (settings.model, settings.revision, config.spec, config.processed_logprobs)
    length = "auto" if config.auto_model_len else config.max_model_len  # Each engine then reports its own.
    limits = (length, config.max_logprobs, settings.max_images > 0)
    return hashlib.sha256(ascii((model, limits)).encode()).hexdigest()
