"""The health watch, which tells workers that have stopped from workers that are busy."""

import asyncio
from typing import NoReturn

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.executor.base import Executor
from seriatim.cluster.runtime.timeouts import beat_s, is_done_within, num_beats


async def watch(workers: Executor, settings: Settings) -> NoReturn:
    """Raise once a rank is dead, frozen or stuck. A step may take any time, so long as it advances."""
    frozen_s = settings.health_timeout_s
    stuck_s = settings.step_timeout_s
    ping = asyncio.ensure_future(workers.ping())
    pulse = None
    last_count = still_beats = 0
    try:
        while True:
            pulse = asyncio.ensure_future(workers.pulse(beat_s(frozen_s)))
            if not await is_done_within(pulse, frozen_s):
                raise TimeoutError(f"a rank gave no sign of life within health_timeout_s, {frozen_s:g} s")
            still_beats = 0 if pulse.result() != last_count or ping.done() else still_beats + 1
            if still_beats >= num_beats(stuck_s, frozen_s):
                raise TimeoutError(f"no rank finished a layer within step_timeout_s, {stuck_s:g} s")
            last_count = pulse.result()
            if ping.done():
                ping.result()
                ping = asyncio.ensure_future(workers.ping())
    finally:
        for call in filter(None, (ping, pulse)):
            if not call.cancel() and not call.cancelled():
                call.exception()  # Or asyncio would log it. The first failure is the one to tell.
