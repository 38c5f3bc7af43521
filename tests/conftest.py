import functools
import gc
import shutil
from types import SimpleNamespace

import psutil
import pytest
from fastapi.dependencies import models
from hypothesis import HealthCheck, settings

from seriatim.cluster import local_ray
from seriatim.cluster.text.tokenizer import fetch_tokenizer
from seriatim.workers.config.source import ModelSource
from tests.support import checkpoints, vision
from tests.support.in_process import InProcess, ScriptedSource

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def memory():
    return SimpleNamespace(process=psutil.Process(), collected_at=0)


@pytest.fixture(autouse=True)
def freeing_engines(memory):
    """FastAPI caches every route's function, and with it the engine behind. Together they fill a machine."""
    yield
    if memory.process.memory_info().rss > memory.collected_at + (256 << 20):
        for cached in vars(models).values():
            getattr(cached, "cache_clear", lambda: None)()
        gc.collect()
        memory.collected_at = memory.process.memory_info().rss


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a family's small checkpoint, built on first use."""

    @functools.cache
    def folder(family, tokenizer):
        if family in vision.FAMILIES:
            return vision.build(tmp_path_factory.mktemp(family), family)
        return checkpoints.build(tmp_path_factory.mktemp(family), family, tokenizer)

    return lambda family, tokenizer=checkpoints.byte_level_tokenizer: folder(family, tokenizer)


@pytest.fixture(scope="session")
def tiny(checkpoint):
    return checkpoint("llama")


@pytest.fixture
def own_tiny(tiny, tmp_path):
    """A copy to change."""
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="session")
def smollm2():
    source = ModelSource(checkpoints.SMOLLM2).pinned()
    source.find("generation_config.json")
    fetch_tokenizer(source)
    source.weight_files()
    return source.name


@pytest.fixture(scope="session")
def api(tiny):
    return InProcess(tiny, max_model_len=512)


@pytest.fixture(scope="session")
def seeing(checkpoint):
    """The routes over a vision family's small checkpoint."""
    return functools.cache(lambda family="qwen2.5-vl": InProcess(checkpoint(family), max_model_len=512))


@pytest.fixture
def scripted(tiny):
    return InProcess(tiny, ScriptedSource(), max_model_len=512)


@pytest.fixture(scope="session")
def cluster():
    """One Ray and one Serve for all the tests of this process."""
    from ray import serve

    from seriatim.cluster.runtime.ports import free_port

    dashboard = free_port()
    port = free_port()
    with local_ray(dashboard_port=dashboard) as address:
        # A second node's proxy would want the same port.
        serve.start(proxy_location="HeadOnly", http_options={"host": "127.0.0.1", "port": port})
        yield SimpleNamespace(
            address=address,
            port=port,
            url=f"http://127.0.0.1:{port}",
            dashboard=f"http://127.0.0.1:{dashboard}",
        )
