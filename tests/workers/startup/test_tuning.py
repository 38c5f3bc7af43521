"""Which tiles a GPU keeps and which it prefers, with faults put into the interpreted kernels."""

import json
import os
from unittest import mock

import pytest
import torch

from seriatim.cluster.cli.gpu_check.models import MODELS, worker_config
from seriatim.cluster.cli.gpu_check.seeded_weights import SeededWeights
from seriatim.kernels.triton.backend import TritonKernels
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.startup.tuning import tuner
from seriatim.workers.startup.tuning.agreement import keep_agreeing_tiles
from seriatim.workers.startup.warmup import Warmup
from tests.support import simulated_gpu

FAULTS = pytest.mark.parametrize("fault", [{}, {"fault": lambda out: 1 / 0}], ids=["bits", "build"])


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Gives a worker whose kernels have met the model's matmuls."""
    monkeypatch.setenv("SERIATIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def worker():
        config = worker_config(MODELS["toy"], max_num_seqs=1, max_num_batched_tokens=2, max_model_len=3)
        gpu = Gpu(torch.bfloat16)
        runner = ModelRunner(config, gpu, SingleRank(), SeededWeights(config))
        with gpu.kernels.compiling():
            Warmup(runner).launch_everything()
        return gpu, runner

    with simulated_gpu.installed():
        yield worker


@pytest.fixture
def spoil(load):
    """After each launch that `is_faulty` picks, `fault` gets its output."""
    run = TritonKernels.run
    faults = []

    def faulty(kernels, launch):
        run(kernels, launch)
        for is_faulty, fault in faults:
            if not kernels.only_compiles and is_faulty(launch):
                fault(launch.values["out"])

    with mock.patch.object(TritonKernels, "run", faulty):
        yield lambda is_faulty, fault=lambda out: out[-1, -1:].mul_(1 + 2**-7): faults.append(
            (is_faulty, fault)
        )


def tile_of(launch):
    return f"{launch.values.get('ROWS')}x{launch.values.get('COLUMNS')}"


def test_a_sound_gpu_keeps_every_tile_and_its_fingerprint(load):
    gpu, runner = load()
    before = runner.fingerprint
    assert (keep_agreeing_tiles(gpu, runner), runner.fingerprint) == ([], before)
    assert gpu.kernels.identity()["ptxas"].count(".") == 2


@FAULTS
def test_a_tile_that_disagrees_is_named_left_out_and_put_in_the_fingerprint(load, spoil, fault):
    gpu, runner = load()
    before = runner.fingerprint
    spoil(lambda launch: tile_of(launch) == "16x32", **fault)
    (warning,) = keep_agreeing_tiles(gpu, runner)
    assert warning.endswith("linear 16x32. They are left out")
    assert gpu.kernels.identity()["tiles"] == "no linear 16x32"
    assert runner.fingerprint != before
    assert "16x32" not in {str(gpu.kernels.tiles.choose(matmul)) for matmul in gpu.kernels.matmuls}


def test_if_the_newer_matrix_instruction_disagrees_every_tile_is_kept_on_the_older(load, spoil):
    gpu, runner = load()
    before = runner.fingerprint
    spoil(lambda launch: launch.values.get("ROWS", 0) >= 64 and "DISABLE_MMA_V3" not in os.environ)
    (warning,) = keep_agreeing_tiles(gpu, runner)
    assert "linear 128x256 persistent" in warning
    assert "prefill attention" in warning
    assert (gpu.kernels.identity()["DISABLE_MMA_V3"], gpu.kernels.tiles.identity()) == ("1", {})
    assert runner.fingerprint != before


def test_prefill_that_disagrees_with_decode_takes_decodes_tile(load, spoil):
    gpu, runner = load()
    gpu.kernels.hold_to_mma_sync()
    spoil(lambda launch: launch.name == "prefill" and launch.values["ROWS"] > 16)
    (warning,) = keep_agreeing_tiles(gpu, runner)
    assert "prefill attention" in warning
    assert gpu.kernels.identity()["tiles"] == "prefill with decode's tile"


@pytest.fixture
def timed(monkeypatch):
    """The tiles that get timed. The narrower one is, the faster."""
    seen = []

    def microseconds(gpu, launch, *weights):
        seen.append(tile := launch.args[0])
        return tile.columns

    monkeypatch.setattr(tuner, "microseconds", microseconds)
    return seen


def choices(gpu):
    return {str(gpu.kernels.tiles.choose(matmul)) for matmul in gpu.kernels.matmuls}


def test_the_fastest_tile_is_taken_and_remembered_and_is_not_in_the_fingerprint(load, timed):
    gpu, runner = load()
    before = runner.fingerprint
    assert choices(gpu) != {"16x16"}
    assert (tuner.tune(gpu), choices(gpu), runner.fingerprint) == ([], {"16x16"}, before)
    assert json.loads(tuner.TimedTiles(gpu).path.read_text())["version"] == 1

    timed.clear()
    again, _ = load()
    assert (tuner.tune(again), choices(again), timed) == ([], {"16x16"}, [])


@pytest.mark.parametrize("stored", [b"", b"\xff", b"[]", b'{"version": 2, "tiles": 1}', b'{"version": 1}'])
def test_a_file_of_tiles_that_cannot_be_read_is_made_again(load, timed, stored):
    gpu, _ = load()
    path = tuner.TimedTiles(gpu).path
    path.parent.mkdir()
    path.write_bytes(stored)
    tuner.tune(gpu)
    assert set(json.loads(path.read_text())["tiles"].values()) == {"16x16"}


@FAULTS
def test_a_faster_tile_that_fails_never_wins(load, spoil, monkeypatch, fault):
    gpu, _ = load()
    (logits,) = (matmul for matmul in gpu.kernels.matmuls if matmul.float32_out)
    spoil(lambda launch: tile_of(launch) == "16x32" and launch.values["num_columns"] == 200, **fault)
    monkeypatch.setattr(tuner, "microseconds", lambda gpu, launch, *weights: abs(launch.args[0].columns - 33))
    assert tuner.tune(gpu) == ["The kernel linear 16x32 failed at some shape, and is not used there"]
    assert str(gpu.kernels.tiles.choose(logits)) == "16x16"
