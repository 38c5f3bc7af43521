"""Two pipeline stages on two Ray nodes."""

import pytest
import ray
from ray.util import placement_group, remove_placement_group

from seriatim.cluster.engine.executor.placement import HEAD, count_cores
from tests.support.in_process import InProcess
from tests.support.on_ray import App, descendants, in_mid_stream, second_node, wait_until
from tests.system import matrix

LIMITS = {"max_model_len": 2000, "num_gpu_blocks_override": 2000}
STAGES = {"pipeline_parallel_size": 2, "threads_per_worker": 1, "cpus_per_worker": 1}
LONG = {"prompt": [5], "max_tokens": 1500, "ignore_eos": True, "seed": 1, "logprobs": 0}


@pytest.fixture
def small_head(cluster):
    """It has room for one stage, as the second node has."""
    taken = placement_group([{"CPU": count_cores() - 1, HEAD: 0.01}])
    ray.get(taken.ready(), timeout=60)
    yield
    remove_placement_group(taken)


@pytest.mark.long
def test_a_stream_keeps_its_bytes_when_either_stage_is_killed(cluster, small_head, tiny, tmp_path):
    local = InProcess(tiny, **LIMITS)
    wait_until(lambda: not descendants("ray::Worker"), "earlier tests' workers are gone")
    with (
        second_node(cluster.address, tmp_path) as node,
        App(cluster, "stages", tiny, **STAGES, **LIMITS) as app,
    ):
        requests = matrix.REQUESTS
        replies = app.ask_together(list(requests.values()), stream=True)
        assert dict(zip(requests, map(matrix.essence, replies), strict=True)) == matrix.alone(local)
        for is_on_second_node in (True, False):
            (there,) = descendants("ray::Worker", node.pid)
            (here,) = set(descendants("ray::Worker")) - {there}
            reply = in_mid_stream(app, LONG, (there if is_on_second_node else here).kill)
            assert matrix.essence(reply) == matrix.essence(local.ask(LONG))
            assert app.status().num_resumed == 1
