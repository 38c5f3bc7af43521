"""Where a step's time goes, by kernel and shape.

One step's launches are recorded. Those of one kind, from every layer in turn, are then timed in a graph.
"""

from collections import defaultdict
from itertools import groupby

from seriatim.cluster.cli.gpu_check.engine import has_room, running, start
from seriatim.cluster.cli.gpu_check.report import Report
from seriatim.cluster.cli.gpu_check.workloads import Workload, workloads
from seriatim.cluster.engine.local import LocalEngine
from seriatim.kernels.triton import sampling
from seriatim.kernels.triton.launcher import Launch
from seriatim.workers.config.model import ModelSpec
from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.devices.timing import microseconds


def _by_kind(launches: list[Launch]) -> dict[str, list[list[Launch]]]:
    """Each kind's calls. The sampler's kernels are one call, since they cannot be repeated one by one."""
    kinds: dict[str, list[list[Launch]]] = defaultdict(list)
    for is_sampler, adjacent in groupby(
        launches, lambda each: each.kernel.fn.__module__ == sampling.__name__
    ):
        if is_sampler:
            kinds["the sampler's kernels"].append(list(adjacent))
        else:
            for launch in adjacent:
                kinds[str(launch)].append([launch])
    return kinds


def _profile(gpu: Gpu, engine: LocalEngine, workload: Workload, report: Report) -> None:
    def repeat(call: list[Launch]) -> None:
        for launch in call:
            gpu.kernels.run(launch)

    with running(engine, workload) as step:
        with gpu.kernels.recording() as launches:
            step()
        kinds = _by_kind(launches)
        times = {kind: microseconds(gpu, repeat, *calls) for kind, calls in kinds.items()}
    totals = {kind: times[kind] * len(calls) for kind, calls in kinds.items()}
    for kind in sorted(totals, key=totals.__getitem__, reverse=True):
        report.row(
            workload=str(workload),
            kernel=kind,
            programs=kinds[kind][0][0].num_programs,
            calls=len(kinds[kind]),
            us_each=times[kind],
            percent=100 * totals[kind] / sum(totals.values()),
        )
    report.note(f"These {len(launches)} launches add up to {sum(totals.values()) / 1000:.2f} ms.")


def run(spec: ModelSpec, report: Report) -> None:
    startup = start(spec, report, graphs=False)
    engine = LocalEngine(startup.runner, prefix_caching=False)
    headline, _, crowd, *_, prefill = workloads(spec)
    for workload in (headline, crowd, prefill):
        if has_room(engine, workload, 2):
            with report.attempt(str(workload)):
                _profile(startup.gpu, engine, workload, report)
