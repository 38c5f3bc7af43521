"""An engine's fingerprint, and the hash of what it and an ingress must agree on."""

from typing import TYPE_CHECKING

from seriatim.workers.config.fingerprint import fingerprint_of
from seriatim.workers.config.worker import WorkerConfig

if TYPE_CHECKING:
    from seriatim.cluster.config.settings import Settings


def engine_fingerprint(of_workers: str, tower_identity: str | None) -> str:
    return fingerprint_of(workers=of_workers, tower=tower_identity) if tower_identity else of_workers


def config_hash_of(config: WorkerConfig, settings: "Settings") -> str:
    """What an ingress and an engine must agree on, since old and new ones meet in a redeploy."""
    return fingerprint_of(
        model=settings.model,
        revision=settings.revision,
        spec=config.spec,
        processed_logprobs=config.processed_logprobs,
        max_model_len="auto" if config.auto_model_len else config.max_model_len,  # Each then reports its own.
        max_logprobs=config.max_logprobs,
        takes_images=settings.max_images > 0,
        takes_adapters=config.lora is not None,
        returns_routed_experts=config.returns_routed_experts,
    )
