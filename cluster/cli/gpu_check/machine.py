"""Says what the figures are taken on."""

import platform
from importlib.metadata import PackageNotFoundError, version

import torch

from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.kernels.interface import NUMERICS_VERSION
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.errors import StartupError


def _installed(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def run(spec: ModelSpec, report: Report) -> None:
    try:
        gpu = Gpu(torch.bfloat16)
    except StartupError as error:
        report.fail(str(error))
        return
    chip = gpu.kernels.chip
    facts = {
        "GPUs": f"{torch.cuda.device_count()} × {gpu.name}",
        "memory": f"{torch.cuda.mem_get_info()[1] / 2**30:.1f} GiB",
        "multiprocessors": chip.multiprocessors,
        "driver's CUDA": f"{chip.driver // 1000}.{chip.driver % 1000 // 10}",
        **gpu.kernels.identity(),
        "torch": f"{torch.__version__}, for CUDA {torch.version.cuda}",
        "python": f"{platform.python_version()} on {platform.machine()}",
        "seriatim": _installed("seriatim"),
        "numerics version": NUMERICS_VERSION,
    }
    for name, value in facts.items():
        report.row(fact=name, value=str(value))
