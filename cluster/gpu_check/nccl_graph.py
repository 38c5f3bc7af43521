"""An NCCL all-gather between two kernels in a captured graph, on up to four GPUs."""

import numpy as np
import torch
from gpu_sections.ranks import on_ranks

from seriatim.workers.devices.gpu import Gpu
from seriatim.workers.models.spec import ModelSpec
from seriatim.workers.startup import Group


def _replays_are_right(group: Group, width: int) -> bool:
    gpu, ranks = Gpu(torch.bfloat16, group.rank), group.over_nccl()
    source, own = (gpu.upload(np.zeros(width, np.int32)) for _ in range(2))
    gathered = gpu.upload(np.zeros((group.size, width), np.int32))

    def work() -> None:
        torch.add(source, group.rank, out=own)
        ranks.all_gather(own, gathered)
        gathered.mul_(2)

    with ranks.watched(group.timeout_s):
        (replay,), downloads = gpu.capture([work]), []
        for turn in range(20):  # Nothing waits until all are queued, as in serving.
            gpu.upload(np.arange(width, dtype=np.int32) * turn, source)
            replay()
            downloads.append(gpu.download(gathered))
        expected = (2 * (np.arange(width) * turn + np.arange(group.size)[:, None]) for turn in range(20))
        return all(np.array_equal(wait()[0], right) for wait, right in zip(downloads, expected, strict=True))


def run(spec: ModelSpec) -> bool:
    size = min(torch.cuda.device_count(), 4)
    passed = all(on_ranks(size, _replays_are_right, spec.hidden_size))
    print(f"20 replays on {size} GPU(s): {'right' if passed else 'WRONG'}")
    if size == 1:
        print("With one GPU, NCCL only copies: this shows the calls and the capture, and no transport.")
    return passed
