"""benchmarks/gpu.py, as far as it goes with no GPU."""

import re
import subprocess
import sys

import pytest

from tests.support import simulated_gpu
from tests.support.on_ray import ROOT, users_environment

# As on a GPU machine with nothing installed.
BARE = (
    "import runpy, sys; sys.modules.update(dict.fromkeys(['ray', 'pydantic', 'fastapi', 'transformers']))\n"
)
RUN = "sys.argv.pop(0); sys.path.insert(0, 'benchmarks'); runpy.run_path(sys.argv[0], run_name='__main__')"


def benchmark(*arguments, **env):
    command = [sys.executable, "-c", BARE + RUN, ROOT / "benchmarks" / "gpu.py", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=users_environment(**env), capture_output=True, text=True)


@pytest.mark.long
def test_every_kernel_builds_for_an_h100(tmp_path):
    for model in ("gpt-oss-20b", "qwen2.5-7b-gptq"):
        options = ("--targets", 90, "--dtypes", "bfloat16", "--ptx-dir", tmp_path)
        result = benchmark("--compile-only", "--model", model, *options)
        assert result.returncode == 0, result.stdout + result.stderr
    sources = "".join(path.read_text() for path in (ROOT / "kernels" / "triton").glob("*.py"))
    helpers = {"row_of_tiles", "sum_by_pairs", "sum_by_halves"}
    kernels = set(re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", sources)) - helpers
    assert {path.name.split("-")[2] for path in tmp_path.iterdir()} == kernels
    assert re.search(r"\| prefill \| 128 \| 8 \| \d+ \| \d+ \| \d+ \| wgmma", result.stdout)


@pytest.mark.long
@pytest.mark.parametrize("model", ["qwen3-8b", "gpt-oss-20b", "qwen2.5-7b-gptq"])
def test_every_kernel_builds_for_every_gpu(model):
    result = benchmark("--compile-only", "--model", model)
    assert "All 10 builds passed" in result.stdout, result.stdout + result.stderr


def test_the_build_fails_on_each_fault(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu_sections.compile_only import CHIPS, faults

    def reduction(shape):
        return (
            f'"tt.reduce"(%x) <{{axis = 1 : i32}}> ({{\n arith.addf %a, %b\n }}) : (tensor<{shape}xf32>) ->'
        )

    sound = {"ttir": reduction("8x2x16"), "ttgir": "kWidth = 2", "ptx": "mma.sync.aligned"}
    assert faults("linear", sound, 99 << 10, CHIPS[86], "float16") == []
    broken = {"ttir": reduction("2x8"), "ttgir": "kWidth = 4", "ptx": "fma.rn.f32"}
    assert len(faults("linear", broken, 100 << 10, CHIPS[86], "float16")) == 4


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "sections", "cpu_kernels"),
    [
        (
            "toy",
            ["agreement", "nccl_graph", "kernel_speed", "expert_speed", "tile_sweep", "expert_sweep"],
            False,
        ),
        ("toy", ["same_bytes", "step_time"], True),
        ("toy-experts", ["same_bytes", "step_time"], True),
    ],
)
def test_every_section_runs_on_a_simulated_gpu(tmp_path, model, sections, cpu_kernels):
    env = simulated_gpu.environment(tmp_path, cpu_kernels)
    result = benchmark("--model", model, "--patience", 10, "--sections", *sections, **env)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count(": passed") == len(sections)


@pytest.mark.long
def test_a_section_that_fails_does_not_stop_the_next(tmp_path):
    env = simulated_gpu.environment(tmp_path, cpu_kernels=True)  # These have no tiles to sweep.
    result = benchmark("--model", "toy", "--sections", "tile_sweep", "nccl_graph", **env)
    assert result.returncode == 1
    assert re.search(r"tile_sweep: FAILED.*\nnccl_graph: passed", result.stdout)
