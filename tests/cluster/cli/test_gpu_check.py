"""`seriatim check-gpu` and benchmarks/gpu.py, as far as they go with no GPU."""

import json
import re
import subprocess
import sys

import pytest

from seriatim.cluster.cli.gpu_check.faults import machine_faults, source_faults
from seriatim.cluster.cli.gpu_check.machine_code import MachineCode, parse_sass
from seriatim.cluster.cli.gpu_check.offline import CHIPS
from seriatim.cluster.cli.gpu_check.sections import EXTRA_SECTIONS, SECTIONS
from tests.support import simulated_gpu
from tests.support.on_ray import BIN, ROOT, users_environment

# As on a GPU machine with nothing installed. It holds for every process, since sitecustomize does it.
BARE = "\nimport sys; sys.modules.update(dict.fromkeys(['ray', 'pydantic', 'fastapi', 'transformers']))\n"
# It records what it was given, and takes 1 ms for each token of the longest output.
FAKE_VLLM = """
import json, os, time, types
__version__ = "0.0.test"
SamplingParams = types.SimpleNamespace
class LLM:
    def __init__(self, model, **options):
        assert json.load(open(model + "/config.json"))["architectures"] == ["Qwen3ForCausalLM"]
        assert options["load_format"] == "dummy" and os.environ["VLLM_NO_USAGE_STATS"] == "1"
    def generate(self, prompts, params, use_tqdm):
        time.sleep(max(each.max_tokens for each in params) / 1000)
"""


@pytest.fixture
def check(tmp_path):
    """Runs benchmarks/gpu.py, and gives its process and results. `prelude` runs first in every process."""

    def run(*arguments, cpu_kernels=None, prelude=""):
        env = {"PYTHONPATH": str(tmp_path), "SERIATIM_CACHE_DIR": str(tmp_path / "cache")}
        if cpu_kernels:
            del env["SERIATIM_CACHE_DIR"]  # They take minutes to compile.
        if cpu_kernels is not None:
            env |= simulated_gpu.environment(tmp_path, cpu_kernels)
        with (tmp_path / "sitecustomize.py").open("a") as file:
            file.write(BARE + prelude)
        command = [sys.executable, ROOT / "benchmarks" / "gpu.py", *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=users_environment(**env), capture_output=True, text=True
        )
        return done, list(map(json.loads, (tmp_path / "gpu-check.jsonl").read_text().splitlines()))

    return run


def rows(results, section):
    return [line["row"] for line in results if line["section"] == section and "row" in line]


def test_with_no_gpu_the_command_says_why_and_keeps_earlier_results(tmp_path):
    (out := tmp_path / "results.jsonl").write_text('{"version": 1}\n')
    command = [BIN / "seriatim", "check-gpu", "--out", out]
    done = subprocess.run(command, env=users_environment(), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert re.search(r"FAILED:\*\* torch .*GPU.*\n\n--compile-only needs no GPU", done.stdout)
    earlier, failure = map(json.loads, out.read_text().splitlines())
    assert (earlier, failure["version"], failure["section"]) == ({"version": 1}, 1, "machine")


def test_the_sections_fit_in_ten_minutes_and_the_headline_is_first():
    assert next(iter(SECTIONS)) == "step_time"
    assert sum(section.seconds for name, section in SECTIONS.items() if name != "vllm_baseline") < 580


@pytest.mark.long
@pytest.mark.parametrize(
    ("model", "dtype"),
    [
        ("qwen3-8b", "bfloat16"),
        ("gpt-oss-20b", "bfloat16"),
        ("qwen2.5-7b-gptq", "float16"),
        *((name, "bfloat16") for name in ("qwen3.5-9b", "deepseek-v3-6-layers", "gemma-4-31b-12-layers")),
    ],
)
@pytest.mark.parametrize("target", [80, 89, 90, 100])
def test_every_kernel_builds_with_no_fault(check, model, dtype, target):
    done, _ = check("--compile-only", "--model", model, "--targets", target, "--dtypes", dtype)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [
        "qwen3-8b-w8a8",
        "qwen3-8b-gptq-int8",
        "qwen3-8b-w8a16-asym",
        "qwen3-8b-nvfp4",
        "qwen3-30b-a3b-fp8-block",
    ],
)
@pytest.mark.parametrize("target", [80, 90])
def test_every_way_of_widening_builds_with_no_fault_or_spill(check, model, target):
    done, results = check("--compile-only", "--model", model, "--targets", target, "--dtypes", "bfloat16")
    assert done.returncode == 0, done.stdout + done.stderr
    built = [row for row in rows(results, "compile_only") if row["kernel"].startswith("grouped_linear")]
    assert {row["spilled_bytes"] for row in built} == {0}


@pytest.mark.long
def test_the_build_leaves_out_no_kernel(check, tmp_path):
    options = ("--targets", 90, "--dtypes", "bfloat16", "--ptx-dir", tmp_path / "ptx")
    _, results = check("--compile-only", "--model", "gpt-oss-20b", *options)
    sources = "".join(path.read_text() for path in (ROOT / "kernels" / "triton").glob("*.py"))
    functions = re.findall(r"@triton\.jit.*\ndef ([a-z]\w+)", sources)
    kernels = {name for name in functions if not re.search(rf"(?<!def )(?<![\w.]){name}\(", sources)}
    assert {path.name.split("-")[2] for path in (tmp_path / "ptx").iterdir()} == kernels
    prefills = [row for row in rows(results, "compile_only") if row["kernel"] == "prefill"]
    assert "wgmma.mma_async" in {row["tensor_cores"] for row in prefills}


def test_the_build_finds_each_fault_in_tritons_output():
    def reduction(shape):
        return (
            f'"tt.reduce"(%x) <{{axis = 1 : i32}}> ({{\n arith.addf %a, %b\n }}) : (tensor<{shape}xf32>) ->'
        )

    sound = {
        "ttir": reduction("8x2x16"),
        "ttgir": "kWidth = 2",
        "ptx": "griddepcontrol.wait; ld.global mma.sync",
    }
    assert list(source_faults("linear", sound, "float16", is_dependent=True)) == []
    broken = {"ttir": reduction("2x8"), "ttgir": "kWidth = 4", "ptx": "ld.global.b32; griddepcontrol.wait"}
    assert len(list(source_faults("linear", broken, "float16", is_dependent=True))) == 4


@pytest.mark.parametrize(("left_in_flight", "faults"), [(0, 0), (1, 1)])
def test_the_build_finds_a_register_that_is_written_while_a_wgmma_reads_it(left_in_flight, faults):
    loop = f"""
        /*0000*/ LOP3.LUT R26, R4, 0xf, RZ, 0xc0, !PT ;
        /*0010*/ HGMMA.64x16x16.F32.BF16 R8, R24, gdesc[UR4], R8, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {left_in_flight:#x} ;
        /*0030*/ @P0 BRA 0x0 ;
        /*0040*/ EXIT ;
    """
    code = MachineCode(32, 0, parse_sass(loop))
    assert len(code.matrix_loop()) == 4
    assert len(list(machine_faults(code, 227 << 10, CHIPS[90]))) == faults
    assert len(list(machine_faults(code, 228 << 10, CHIPS[90]))) == faults + 1


@pytest.mark.long
@pytest.mark.parametrize("model", ["toy", "toy-experts"])
def test_every_section_runs_through_the_interpreter(check, tmp_path, model):
    sections = [name for name in SECTIONS | EXTRA_SECTIONS if name != "same_bytes"]
    if model == "toy":
        (tmp_path / "vllm.py").write_text(FAKE_VLLM)
    else:  # The others use the same shapes for either model.
        sections = ["step_time", "torch_baseline", "profile"]
    done, results = check("--model", model, "--time-factor", 10, "--sections", *sections, cpu_kernels=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [name for name in sections if not rows(results, name)] == []
    headline = rows(results, "summary")[0]
    assert headline["speed_over_torch"] == headline["torch_ms"] / headline["ms"]
    assert ("speed_over_vLLM" in headline) == (model == "toy")


@pytest.mark.long
@pytest.mark.parametrize("model", ["toy", "toy-experts"])
def test_every_layout_gives_one_digest(check, model):
    done, results = check("--model", model, "--time-factor", 10, "--sections", "same_bytes", cpu_kernels=True)
    assert done.returncode == 0, done.stdout + done.stderr
    digests = [row["digest"] for row in rows(results, "same_bytes") if row["digest"]]
    assert len(digests) >= 8
    assert len(set(digests)) == 3  # One for each dtype, and one for the FP8 cache.


def patched(module, assignment):
    """A prelude that changes a section's module, in the process that imports it."""
    return f"""
import importlib
_import = importlib.import_module
def import_module(name, package=None):
    module = _import(name, package)
    if name.endswith(".{module}"):
        {assignment}
    return module
importlib.import_module = import_module
"""


@pytest.mark.long
def test_a_crash_a_hang_and_a_refusal_lose_no_later_figure(check):
    prelude = "import os, time\n" + "".join(
        patched(*each).replace("_import", f"_import_{each[0]}")
        for each in [
            ("races", "module.run = lambda spec, report: (report.row(before='it'), os.abort())"),
            ("gathers", "module.run = lambda spec, report: time.sleep(999)"),
            (
                "step_time",
                "sys.modules['seriatim.workers.startup.warmup'].Warmup.run = lambda self: 'a step'",
            ),
        ]
    )
    sections = ("nccl_graph", "races", "step_time")
    done, results = check("--model", "toy", "--sections", *sections, cpu_kernels=True, prelude=prelude)
    assert done.returncode == 1
    failures = {line["section"]: line["failure"] + line["details"] for line in results if "failure" in line}
    assert re.search(r"out of time.*Timeout.*sitecustomize.py", failures["nccl_graph"], re.DOTALL)
    assert "SIGABRT" in failures["races"]
    assert rows(results, "races") == [{"before": "it"}]
    assert "a server would refuse to start" in failures["step_time"]
    assert len(rows(results, "step_time")) == 9
