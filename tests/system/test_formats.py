"""Every weight format: against transformers, under any load and layout, and with its bits pinned."""

import functools
import json
import platform
from itertools import product
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.kernels.interface import NUMERICS_VERSION
from seriatim.workers.config.fingerprint import fingerprint_of
from seriatim.workers.config.source import ModelSource
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.host import Host
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.runner.model_runner import ModelRunner
from tests.support import checkpoints, formats, pinned, simulated_gpu
from tests.support.in_process import InProcess
from tests.support.oracle import PASSAGE, errors
from tests.support.ranks import on_ranks
from tests.system import matrix

PINNED = Path(__file__).with_name("pinned_formats.json")
NAMES = [*formats.WRITERS, formats.ON_LOAD]
STACKED = [("stacked", name) for name in ("compressed FP8_DYNAMIC", "fp8, blocks", formats.ON_LOAD)]
MODELS = [*((base, name) for base in ("dense", "experts") for name in NAMES), *STACKED]
# Between them, these have every reader and every encoding.
FEW = [
    *(("experts", name) for name in ("fp8, blocks", "compressed, mixed", "ModelOpt, mixed")),
    *(("dense", name) for name in ("AWQ", "GPTQ Int8, desc_act", "compressed NVFP4")),
    ("stacked", formats.ON_LOAD),
]
PROMPT = [(7919 * index + 13) % 360 for index in range(100)]


def every_model(quick):
    params = [pytest.param(*each, marks=() if each in quick else pytest.mark.long) for each in MODELS]
    return pytest.mark.parametrize(("base", "name"), params)


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """A base's folder in a format, and the settings that serve it."""

    @functools.cache
    def floats(base):
        return formats.build_base(tmp_path_factory.mktemp(base), base)

    @functools.cache
    def model(base, name):
        folder = tmp_path_factory.mktemp("format") / "model"
        return folder, formats.write(floats(base), folder, name)

    return model


@every_model(quick=[*FEW, *STACKED, *(("dense", name) for name in NAMES)])
def test_it_agrees_with_its_dequantised_model(written, base, name):
    folder, settings = written(base, name)
    assert errors(folder, PROMPT, output=4, dtype="float32", **settings).max() < 1e-4


@pytest.mark.long
@pytest.mark.parametrize(("base", "name"), FEW)
def test_the_triton_kernels_agree_too(written, base, name):
    folder, settings = written(base, name)
    with simulated_gpu.installed():
        found = errors(folder, PROMPT[:9], Gpu(torch.float32), 2, dtype="float32", max_num_seqs=8, **settings)
    assert found.max() < 1e-4


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "name"),
    [
        *product(
            ("deepseek-v3", "glm-4.5", "phi3", "qwen3.5-moe", "gemma4, experts"),
            ("fp8, blocks", formats.ON_LOAD),
        ),
        ("gpt-oss", formats.ON_LOAD),
    ],
)
def test_other_families_agree_in_fp8(checkpoint, tmp_path, family, name):
    settings = formats.write(checkpoint(family), tmp_path / "model", name)
    assert errors(tmp_path / "model", PROMPT[:35], output=2, dtype="float32", **settings).max() < 1e-4


@every_model(quick=[("experts", "compressed, mixed")])
def test_the_same_bytes_under_load_and_preemption(written, base, name):
    folder, settings = written(base, name)
    expected = matrix.alone(InProcess(folder, **matrix.SHARED, **matrix.PLAIN, **settings))
    layout = matrix.WINDOW_LAYOUTS["preemption, small chunks"]
    matrix.check(InProcess(folder, **matrix.SHARED, **layout, **settings), expected, layout)


def answers(folder, settings, communicator):
    config = open_checkpoint(
        Settings(model=str(folder), max_model_len=128, max_num_seqs=4, **settings)
    ).config
    runner = ModelRunner(config, Host(CpuKernels()), communicator)
    runner.allocate_cache(20)
    params = SamplingParams(3, seed=1, temperature=1.0, logprobs=2)
    return repr(LocalEngine(runner).generate([EngineRequest("r", (Choice(tuple(PROMPT[:20]), params),))]))


@every_model(quick=FEW)
def test_uneven_shards_give_the_same_bytes(written, base, name):
    """Three ranks' rows begin inside blocks, and inside words of codes and of zero points."""
    folder, settings = written(base, name)
    alone = answers(folder, settings, SingleRank())
    assert "failure=None" in alone
    for spread in (False, True) if base != "dense" else (False,):
        own = settings | {"enable_expert_parallel": spread}
        assert on_ranks(3, lambda group, own=own: answers(folder, own, group.over_gloo())) == [alone] * 3


@pytest.mark.skipif(platform.machine() != "x86_64", reason="another architecture has its own fingerprint")
@every_model(quick=FEW)
def test_its_bits_are_those_of_this_numerics_version(written, tmp_path, base, name):
    folder, settings = written(base, name)
    api = InProcess(formats.with_pinned_tensors(folder, tmp_path / "model"), max_model_len=256, **settings)
    method = api.source.engine.runner.config.spec.quantization
    found = {"bits": pinned.digest_of(api, pinned.SCORED), "options": fingerprint_of(method=method)[:16]}

    assert found == json.loads(PINNED.read_text())[str(NUMERICS_VERSION)][f"{base}: {name}"]


@pytest.mark.long
@pytest.mark.parametrize("name", NAMES)
def test_smollm2_agrees_with_its_dequantised_model(smollm2, tmp_path, name):
    source = ModelSource(smollm2).pinned().require("config.json").parent
    settings = formats.write(source, tmp_path / "model", name)
    prompt = AutoTokenizer.from_pretrained(checkpoints.SMOLLM2).encode(PASSAGE)
    found = errors(tmp_path / "model", prompt, output=4, dtype="float32", **settings)
    assert found.max() < 5e-4
