"""Times pairs of kernels in bfloat16, ours and torch's. Ours use the untimed choice of tile."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.timing import microseconds


class Comparison(NamedTuple):
    """One job, twice. Each side's calls take turns, on copies of the inputs, so that none is found in L2."""

    name: str
    ours: Sequence[Callable[[], object]]
    theirs: Sequence[Callable[[], object]]


def compare(comparisons: Callable[[Gpu], Iterator[Comparison]], report: Report) -> None:
    """They are made twice, the first time to compile them all at once, since they would not all fit."""
    gpu = Gpu(torch.bfloat16)
    with gpu.kernels.compiling():
        for comparison in comparisons(gpu):
            comparison.ours[0]()
    for comparison in comparisons(gpu):
        with report.attempt(comparison.name):
            ours = microseconds(gpu, operator.call, *comparison.ours)
            theirs = microseconds(gpu, operator.call, *comparison.theirs)
            report.row(kernel=comparison.name, our_us=ours, torch_us=theirs, our_speed=theirs / ours)
