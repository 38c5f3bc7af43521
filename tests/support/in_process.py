"""The real routes with no Ray, over a real model or a scripted one."""

import asyncio
import dataclasses
import itertools

from prometheus_client import generate_latest

from seriatim.cluster.api.common.service import Service
from seriatim.cluster.api.endpoints import Services
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.responses.service import ResponsesService
from seriatim.cluster.api.responses.store import Store
from seriatim.cluster.api.server.routes import build_routes
from seriatim.cluster.client.failover import Failover
from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.control.sources import open_adapter
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.chunk import Chunk
from seriatim.cluster.protocol.outcome import RetryableFailure
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.workers.config.cache_size import Room, count_blocks
from seriatim.workers.devices.host import Host
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.protocol.scheduler_output import TokenRecord
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.startup.base import Group
from seriatim.workers.startup.gpu import GpuStartup
from seriatim.workers.vision.tower import Tower
from tests.support.client import Client

_COMPILERS = {}  # Shared, since each takes seconds to start its sandbox.


def local_engine(settings, device=None):
    """Its cache starts full of NaN, so reading a slot that was never written cannot go unseen."""
    config = open_checkpoint(settings).config
    if settings.device == "cuda":
        startup = GpuStartup(config, Group(0, 1, None, "127.0.0.1", 1))
        runner = startup.runner
        startup.allocate_cache(startup.count_blocks())
    else:
        device = device or Host(CpuKernels(settings.threads_per_worker or 2))
        runner = ModelRunner(config, device, SingleRank())
        runner.allocate_cache(count_blocks(config, runner.model.footprint, Room(256 << 20)))
    # No GPU is real.
    tower = Tower(dataclasses.replace(config, device="cpu")) if config.spec.vision else None
    engine = LocalEngine(
        runner, settings.plans_in_flight, settings.max_decode_steps, settings.enable_prefix_caching, tower
    )
    for cache in runner.caches:
        cache.keys.fill_(float("nan"))
        cache.values.fill_(float("nan"))
    for state in runner.recurrent.states if runner.recurrent else ():
        state.inputs.fill_(float("nan"))
        state.matrices.fill_(float("nan"))
    return engine


class ModelSource:
    """Whichever request is waiting steps the engine for all of them."""

    def __init__(self, engine):
        self.engine = engine
        self._chunks = {}

    async def events(self, reply):
        request_id = reply.request.request_id
        scheduler = self.engine.scheduler
        events = reply.start()
        reply.fingerprint = self.engine.fingerprint
        if reply.open_choices:
            self.engine.add(reply.request)
        try:
            while reply.open_choices:
                await asyncio.sleep(0)
                self._step()
                for chunk in self._chunks.pop(request_id, ()):
                    events += reply.feed(chunk)
                if reply.error:
                    raise reply.error
            yield events
        finally:
            scheduler.abort(request_id)

    def _step(self):
        if progress := self.engine.step():
            for chunk in progress.chunks:
                self._chunks.setdefault(chunk.request_id, []).append(chunk)

    def fingerprints(self):
        return [self.engine.fingerprint]

    def health(self):
        return {}


class HoppingSource:
    """Two engines, each of which fails a request as soon as it has made a few new records."""

    def __init__(self, model, **settings):
        layouts = [{"max_num_batched_tokens": 37, "block_size": 5}, {"enable_prefix_caching": False}]
        self._engines = [
            local_engine(Settings(model=str(model), max_decode_steps=2, **settings, **each))
            for each in layouts
        ]
        self.num_hops = 0

    async def events(self, reply):
        failover = Failover(reply.request, max_failovers=1000)
        events = reply.start()
        reply.fingerprint = self._engines[0].fingerprint
        while reply.open_choices and not reply.error:
            engine = self._engines[failover.attempt % 2]
            num_new = 0
            engine.add(failover.resubmission())
            while reply.open_choices and num_new < 2 + failover.attempt:
                for chunk in filter(None, map(failover.accept, engine.step().chunks)):
                    events += reply.feed(chunk)
                    num_new += len(chunk.records)
                for choice in set(failover.open_choices) - reply.open_choices:
                    del failover.open_choices[choice]
            engine.scheduler.abort(reply.request.request_id)
            failover.retry(RetryableFailure("it is time to hop", "shared"))
            self.num_hops += bool(reply.open_choices)
        if reply.error:
            raise reply.error
        yield events


class ScriptedSource:
    """A model that says `tokens`, in groups of a size or of sizes in turn, and then raises any `error`."""

    def __init__(self):
        self.tokens = []
        self.group = 1
        self.error = None
        self.requests = []

    async def events(self, reply):
        self.requests.append(reply.request)
        for index, choice in enumerate(reply.request.choices):
            records = self._records(choice.params)
            start = 0
            sizes = itertools.cycle(self.group if isinstance(self.group, list) else [self.group])
            while group := tuple(records[start : start + next(sizes)]):
                await self.pace(start)
                yield reply.feed(Chunk("", 0, index, start, group))
                start += len(group)
        if self.error:
            raise self.error

    def fingerprints(self):
        return [""]

    async def pace(self, position):
        pass

    def _records(self, params):
        records = []
        for token in self.tokens[: params.max_tokens]:
            top = tuple((token + rank, -0.5 - rank) for rank in range(params.logprobs or 0))
            records.append(TokenRecord(token, -0.5, 1, top))
            if params.stops_at(token):
                return [*records[:-1], records[-1]._replace(finish="stop")]
        return records if self.error else [*records[:-1], records[-1]._replace(finish="length")]

    def health(self):
        return {}


class InProcess(Client):
    def __init__(self, model, source=None, **settings):
        settings = Settings(model=str(model), served_model_name="tiny", **settings)
        self.model = ServedModel(settings)
        self.model.adapters = {
            each.name: open_adapter(each.name, each.path, settings) for each in settings.lora_modules
        }
        self.source = source or ModelSource(local_engine(settings))
        self.model.grammars = _COMPILERS.setdefault(
            (tuple(self.model.vocabulary.pieces), self.model.vocab_limit, settings.grammar_timeout_s),
            self.model.grammars,
        )
        self.now = 0.0
        self.service = Service(self.model, self.source)
        self.store = Store(settings.response_store_bytes, settings.response_store_ttl_s, lambda: self.now)
        responses = ResponsesService(self.service, lambda name, *given: getattr(self.store, name)(*given))
        super().__init__(app=build_routes(Services(self.service, responses), self._scrape))

    async def _scrape(self):
        return generate_latest(self.service.metrics)

    def num_preemptions(self):
        return self.source.engine.scheduler.num_preemptions

    def drafts(self):
        return self.source.engine.scheduler.draft_counts

    def encode(self, text):
        return self.model.tokenizer.encode(text, add_special_tokens=False)
