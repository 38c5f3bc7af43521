import asyncio
from types import SimpleNamespace

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.core import EngineCore
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.workers.protocol.sampling_params import SamplingParams
from tests.support.in_process import local_engine


def test_it_runs_over_the_in_process_executor_and_gives_a_local_engines_records(tiny):
    settings = Settings(model=str(tiny), max_model_len=128)
    params = SamplingParams(20, seed=1, temperature=1.0, logprobs=2, ignore_eos=True)
    request = EngineRequest("r", (Choice((5, 6, 7), params),))
    records = []

    async def put(chunks):
        records.extend(record for chunk in chunks for record in chunk.records)
        return []

    class Output:
        def __init__(self):
            self.put = SimpleNamespace(remote=put)

    async def run():
        core = EngineCore("engine", local_engine(settings).executor, settings)
        outcome = await core.generate(request, (), Output(), replica="engine")
        await asyncio.sleep(0)
        return outcome

    assert asyncio.run(run()) == (20,)
    assert repr([records]) == repr(local_engine(settings).generate([request])["r"])
