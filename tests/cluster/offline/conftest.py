import pytest

from seriatim import LLM
from tests.support.on_ray import PORTABLE

SMALL = {"max_model_len": 512, "kv_cache_memory_bytes": 32 << 20, "served_model_name": "tiny", **PORTABLE}


@pytest.fixture(scope="session")
def small():
    """The settings under which a model is the `api` fixture's."""
    return SMALL


@pytest.fixture(scope="session")
def llm(tiny):
    """Its window is four requests."""
    with LLM(tiny, **SMALL, max_num_seqs=2) as model:
        yield model
