"""One seed's cluster, its faults, and what must hold at the end."""

import asyncio
import logging
import random
from collections import Counter
from types import SimpleNamespace

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.runtime.log import logger
from seriatim.workers.config.worker import LoraLimits, Speculation, WorkerConfig
from tests.simulator.faults import FAULTS, TRAINER_FAULTS
from tests.simulator.load import MAX_MODEL_LEN, Client, random_request
from tests.simulator.machine import Loop, Network
from tests.simulator.model import IMAGE_TOKEN, VOCAB, Violation, require
from tests.simulator.parts import Ingress, Serve
from tests.simulator.trainer import Trainer

_LIMIT_S = 120


class World:
    def __init__(self, seed):
        self.draw = draw = random.Random(seed)
        self.loop = Loop()
        self.trace = []
        self.counts = Counter()
        self.network = Network(self.loop, draw)
        windows = draw.choice([(None,), (None,), (None, draw.randint(1, 12)), (draw.randint(1, 12),)])
        width = 1 / 4  # So that an image's embedding is one byte.
        vision = SimpleNamespace(image_token=IMAGE_TOKEN, rope_sections=None, width=width)
        self.config = WorkerConfig(
            None,
            SimpleNamespace(
                vocab_size=VOCAB, table_windows=windows, vision=vision, named_values=dict, values_per_state=0
            ),
            "float32",
            MAX_MODEL_LEN,
            max_num_seqs=draw.choice([1, 3, 16]),
            max_num_batched_tokens=draw.choice([3, 8, 64]),
            block_size=draw.choice([1, 3, 4, 16]),
            speculation=Speculation("ngram", 1 + seed % 7, 1, 1) if seed % 5 in (1, 4) else None,
            lora=LoraLimits(1 + seed % 8 // 4, 1) if seed % 4 == 2 else None,
        )
        self.num_blocks = self.config.min_cache_blocks + draw.choice([0, 2, 50])
        self.settings = Settings(
            model="fake",
            async_scheduling=draw.random() < 0.7,
            max_decode_steps=draw.choice([1, 3, 8]),
            max_stream_delay_s=(0, 0.05, 0.5)[seed % 3],
            enable_prefix_caching=draw.random() < 0.8,
            routing_policy=draw.choice(["prefix", "prefix", "round_robin"]),
            image_cache_bytes=draw.choice([3, 100]),
            max_queued_seqs=draw.choice([1, *[100] * 5]),
            max_failovers=draw.choice([0, 1, 4, *[20] * 7]),
            enable_sleep_mode=seed % 3 == seed % 2,
            max_loras=1,
            max_cpu_loras=3,
            health_timeout_s=1,
            step_timeout_s=1.5,
            shutdown_timeout=draw.choice([0, 0.3]),
        )
        self.device = draw.choice(["cpu", "cuda"])
        self._usual_step_s = draw.choice([0.004, 0.02, 0.05])
        self.repeats = draw.choice([0, 0.3])
        self.drops = []
        self.trainer = None
        self.slow_steps = 0
        self._poison = (0, draw.randrange(10)) if draw.random() < 0.12 else None
        self.num_harms = self._num_poisonings = self._num_mistrials = 0
        # Requests that were quarantined when a fault, and not they, stopped the workers.
        self.unlucky = set()

    def note(self, text):
        self.trace.append(f"{self.loop.now:8.3f} {text}")

    def fail(self, problem):
        self.loop.errors.append({"exception": Violation(problem)})

    def step_s(self):
        """A slow step outlasts every timeout, but it advances."""
        if self.slow_steps:
            self.slow_steps -= 1
            return 2.0
        return self._usual_step_s * (0.5 + self.draw.random())

    def is_poisoned(self, seq):
        seed, depth = self._poison or (None, 0)
        return seq.params.seed == seed and seq.num_computed >= seq.new_seq.prompt_len + depth

    def note_poisoning(self, engine):
        self.note(f"request 0 kills the workers of {engine.name}")
        self._num_poisonings += 1

    def note_failure(self, engine):
        if not engine.workers.was_harmed:
            self.fail(f"{engine.name} failed, though nothing had harmed its workers")
        if engine.workers.was_unlucky:
            self.unlucky.add(engine.scheduler.quarantined)
        # Another request's grammar might have done it, so the quarantine proves nothing.
        self._num_mistrials += any(call.is_loading_grammar for call in engine.core._calls.values())

    def check_given_up(self, engine):
        for ingress in self.ingresses:
            replica = ingress.router.replicas.get(engine.name)
            is_awake = not self.counts["pause_an_ingress"]
            if replica and replica.own_load and is_awake and not ingress.process.is_dead:
                self.fail(f"{ingress.name} is still waiting for {engine.name}, past the deadline")

    def note_attempt(self, request, engine):
        kept = [choice.num_records for choice in request.choices]
        self.note(f"{request.request_id}, attempt {request.attempt}, goes to {engine.name} at {kept}")
        self.counts.update(resumed=any(kept), suspects=request.is_suspect)
        if request.is_resumed and not (self.num_harms or self._num_poisonings):
            self.fail(f"{request.request_id} was sent again, though nothing had failed")

    def run(self, scenario=None):
        """It raises Violation, or whatever the real code raised."""
        handlers = logger.handlers
        relay = logging.Handler()
        relay.emit = lambda record: self.note(f"log: {record.getMessage()}")
        logger.handlers = [relay]
        try:
            self.loop.run_until_complete(scenario or self._play())
        finally:
            self._tear_down()
            logger.handlers = handlers
        return self

    async def _play(self):
        draw = self.draw
        self.serve = Serve(self)
        self.trainer = Trainer(self) if self.settings.is_controlled else None
        for weights in draw.choice([[0], [0], [0, 0], [0, 0], [0, 0, 0], [0, 1], [0, 0, 1]]):
            self.serve.add(weights)
        await self._until(lambda: self.serve.num_starting and "an engine never started")
        started = self.loop.now
        self.ingresses = [Ingress(self, f"ingress {i}") for i in range(draw.choice([1, 1, 2]))]
        requests = [random_request(draw, number, self.config.lora) for number in range(draw.randint(2, 7))]
        self.clients = [Client(self, draw.choice(self.ingresses), request) for request in requests]
        for at_s in sorted(draw.random() for _ in range(draw.randrange(6))):
            await asyncio.sleep(started + at_s - self.loop.now)
            fault = draw.choice(TRAINER_FAULTS if self.trainer and draw.random() < 0.5 else FAULTS)
            self.note(fault.__name__.replace("_", " "))
            self.counts[fault.__name__] += 1
            fault(self)
        await self._until(lambda: None if all(c.is_done for c in self.clients) else "a stream never ended")
        for client in self.clients:
            client.check()
            self._check_error(client)
        await self._until(self._leftover)
        most = min(3, self.settings.max_failovers + 1) + 2 * self.num_harms + self._num_mistrials
        require(self._num_poisonings <= most, f"one request killed {self._num_poisonings} engines")
        self.counts["preemptions"] = sum(engine.scheduler.num_preemptions for engine in self.serve.engines)
        self.counts["drafts"] = sum(each.scheduler.draft_counts.num_accepted for each in self.serve.engines)

    async def _until(self, problem):
        while True:
            for context in self.loop.errors:
                raise context.get("exception") or Violation(context["message"])
            if not (found := problem()):
                return
            require(self.loop.now < _LIMIT_S, found)
            await asyncio.sleep(0.1 + self.loop.now / 50)

    def _check_error(self, client):
        name = client.request.request_id
        settings = self.settings
        if client.error:
            self.counts[client.error.code] += 1
            is_past_bound = self.num_harms + self._num_poisonings > settings.max_failovers
            is_due = {
                "request_fails_engines": (self._poison and name == "request 0") or name in self.unlucky,
                "too_many_failovers": is_past_bound,
                "engine_unavailable": (is_past_bound and not settings.max_failovers)
                or ("a pause aborted" in str(client.error) and self.trainer.has_aborted),
                "rate_limit_exceeded": settings.max_queued_seqs == 1,
            }
            require(is_due.get(client.error.code), f"{name} failed for no good reason: {client.error}")

    def _leftover(self):
        if self.trainer and not (self.trainer.is_done and not self.serve.num_starting):
            return "a trainer's call was never answered, or an engine never started"
        for engine in self.serve.listed():
            scheduler = engine.scheduler
            loop = engine.core
            if engine.workers.was_harmed or engine.process.is_stopped or engine.is_leaving:
                return f"{engine.name} was never replaced"
            if self.trainer and int(engine.workers.fingerprint) != self.trainer.weights:
                return f"{engine.name} does not have the current weights"
            if (
                loop._adapters._in_use
                or loop._calls
                or scheduler._requests
                or scheduler.running
                or scheduler.num_waiting
            ):
                return f"{engine.name} still has requests"
            if (
                scheduler.pool.num_free != self.num_blocks
                or len(scheduler._free_indices) != self.config.max_num_seqs
            ):
                return f"{engine.name} leaked blocks or indices"
            if scheduler._quarantine.suspects or loop._images._in_use or loop._grammars._cache._pins:
                return f"{engine.name} still holds a suspect, an image or a grammar"
        for ingress in (each for each in self.ingresses if not each.process.is_dead):
            if ingress.client._requests or ingress.receiver._lines or len(ingress.outputs[-1].actor._buffer):
                return f"{ingress.name} or its output actor still has requests"
            if ingress.router.failure or any(
                replica.own_load for replica in ingress.router.replicas.values()
            ):
                return f"{ingress.name} has a wrong view of the engines"
        return None

    def _tear_down(self):
        """Or the garbage collector would run this seed's clean-up in the middle of another's."""
        self.loop.is_over = True
        length = len(self.trace)
        for process in self.network.processes:
            process.thaw()
        while tasks := asyncio.all_tasks(self.loop):
            for task in tasks:
                task.cancel()
            self.loop.call_soon(self.loop.stop)
            self.loop.run_forever()
        self.loop.close()
        del self.trace[length:]
