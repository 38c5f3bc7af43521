"""Starts a model for offline work, in this process or on Ray."""

from functools import partial

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.offline.session import Session
from seriatim.cluster.runtime.log import logger

_UNLIMITED = 1 << 19  # The session's window bounds the queues, so nothing is turned away.


def is_one_rank(settings: Settings) -> bool:
    return settings.workers_per_engine * settings.max_engines == 1


def window_of(settings: Settings) -> int:
    """As many requests wait as run, so a sequence that ends is replaced at once."""
    return 2 * settings.max_num_seqs * settings.max_engines


def start(settings: Settings) -> Session:
    logger.setLevel(settings.log_level.upper())
    limits = dict.fromkeys(("max_queued_seqs", "max_open_requests"), _UNLIMITED)
    settings = settings.model_copy(update={**limits, "allow_runtime_lora_updating": settings.enable_lora})
    if is_one_rank(settings):
        from seriatim.cluster.offline.in_process import in_process  # It loads torch.

        return Session(partial(in_process, settings), window_of(settings))
    from seriatim.cluster.offline.on_ray import on_ray

    return Session(lambda _: on_ray(settings), window_of(settings))
