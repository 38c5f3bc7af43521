"""The parts that a simulator drives stay pure. `make lint` checks the direction of imports."""

import ast
import subprocess
import sys

from tests.support.on_ray import ROOT

PURE = [
    "engine.scheduler.scheduler",
    "client.failover",
    "client.routing.policy",
    "output.reorder",
    "text.pipeline",
    "text.output_processor",
]


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this check cannot follow"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def run_without(packages, code):
    blocked = f"import sys; sys.modules.update(dict.fromkeys({packages!r}))\n"
    result = subprocess.run([sys.executable, "-c", blocked + code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_scheduler_reorder_buffer_and_text_pipeline_need_no_torch_ray_asyncio_or_clock():
    code = "".join(f"import seriatim.cluster.{name}\n" for name in PURE)
    code += "print(*(m.__file__ for n, m in sys.modules.items() if n.startswith('seriatim.')))"
    files = run_without(["torch", "numpy", "ray", "asyncio", "pydantic"], code).split()
    names = {name.split(".")[0] for file in files if file != "None" for name in imports_of(ROOT / file)}
    assert "dataclasses" in names
    assert not names & {"time", "datetime", "random"}


def test_a_model_runs_with_no_ray_pydantic_or_fastapi(tiny):
    code = f"""
from seriatim.cluster.engine.local import LocalEngine
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.kernels.cpu.backend import CpuKernels
from seriatim.workers.distributed.collectives import SingleRank
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.devices.host import Host
from seriatim.workers.models.read_spec import read_spec
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.runner.model_runner import ModelRunner
from seriatim.workers.config.source import ModelSource, read_json
source = ModelSource({str(tiny)!r})
config = WorkerConfig(source, read_spec(read_json(source.require("config.json"))), "bfloat16", 64)
runner = ModelRunner(config, Host(CpuKernels()), SingleRank())
runner.allocate_cache(4)
engine = LocalEngine(runner)
print(len(engine.generate([EngineRequest("r", (Choice((5, 6), SamplingParams(7)),))])["r"][0]))
"""
    assert run_without(["ray", "pydantic", "fastapi", "transformers"], code) == "7\n"


def test_every_source_folder_is_in_the_wheel():
    folders = {
        p.parent.relative_to(ROOT)
        for part in ("cluster", "workers", "kernels")
        for p in (ROOT / part).rglob("*.py")
    }
    listed = (ROOT / "pyproject.toml").read_text()
    assert [folder for folder in folders if f'"seriatim.{".".join(folder.parts)}",' not in listed] == []


def test_every_benchmark_imports():
    """They are not run here, so a name that has moved would otherwise go unseen."""
    names = ", ".join(path.stem for path in (ROOT / "benchmarks").glob("*.py"))
    subprocess.run([sys.executable, "-c", f"import {names}"], cwd=ROOT / "benchmarks", check=True)
