"""Running a vision tower. It is transformers' own, so its bits are held still by what it runs on."""

import contextlib
import io
import os
import platform
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from PIL import Image
from torch import Tensor
from torch.nn import Module
from transformers.initialization import no_init_weights

from seriatim.workers.config.fingerprint import fingerprint_of
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.reader import WeightReader
from seriatim.workers.protocol.images import BadImage, Grid, ImageFile, Options
from seriatim.workers.vision.decoding import decode
from seriatim.workers.vision.families import open_family

_WARM_UP_SIDE = 4096
_GPU_SLACK_BYTES = 256 << 20  # For images of other shapes. It is half of what a worker leaves free.


class GivenUp(Exception):
    """An image stopped being wanted while it was encoded."""


class Tower:
    """Encodes images into embeddings.

    One image at a time, with a fixed number of threads. A CPU computes in float32.
    """

    def __init__(self, config: WorkerConfig) -> None:
        if (spec := config.spec.vision) is None:
            raise StartupError(f"{config.spec.architecture} has no vision tower")
        self._family = open_family(config.source, spec)
        self._threads = config.image_encoder_threads
        self._max_tokens = config.max_model_len
        self._is_wanted: Callable[[], bool] = lambda: True
        stored: torch.dtype = getattr(torch, config.dtype)
        self._device = torch.device(config.device)
        if config.device == "cuda":
            os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # Or cuBLAS may pick its algorithm by stream.
            torch.backends.cudnn.deterministic = True
            self._dtype = stored
            hardware = (torch.cuda.get_device_name(), torch.backends.cudnn.version())
        else:
            self._dtype = torch.float32
            hardware = (_cpu_model(), self._threads)
        libraries = [version(name) for name in ("numpy", "pillow", "torch", "transformers")]
        self.identity = fingerprint_of(
            processor=self._family.identity, hardware=hardware, libraries=libraries
        )

        try:
            with no_init_weights():
                self._modules = self._family.new_tower()
        except Exception as error:
            raise StartupError(
                f"cannot build the model's vision tower from its vision_config: {error}"
            ) from None
        weights = WeightReader(config.source.weight_files(), stored)
        for name, module in self._modules.items():
            self._load(weights, name, module)
        weights.check_nothing_left(spec.tower_prefixes)

    def _load(self, weights: WeightReader, prefix: str, module: Module) -> None:
        """Buffers, such as a rope's frequencies, stay in float32."""
        for name, parameter in module.named_parameters(prefix):
            stored = weights.take(name if weights.has(name) else f"model.{name}", tuple(parameter.shape))
            # A copy is aligned, which BLAS's bits follow.
            parameter.data = stored[:].to(self._dtype, copy=True)
        for part in module.to(self._device).eval().modules():
            part.register_forward_pre_hook(self._check_wanted)

    def _check_wanted(self, *call: Any) -> None:
        if not self._is_wanted():
            raise GivenUp

    def warm_up(self, given: Options) -> Grid:
        """Encode about the largest image that the server's options and its context allow."""
        options = self._family.options(given, self._family.default_options)
        side = _WARM_UP_SIDE
        while (grid := self._family.measure(side, side, options)[0]).size > self._max_tokens and side > 1:
            side = side * 63 // 64
        Image.new("L", (side, side)).save(file := io.BytesIO(), "PNG")
        self.encode(ImageFile("", file.getvalue(), options, grid, ""))
        return grid

    def encode(
        self, image: ImageFile, is_wanted: Callable[[], bool] = lambda: True
    ) -> npt.NDArray[np.float32]:
        """[embeddings, hidden]. It raises BadImage for a file that does not decode, or GivenUp."""
        self._is_wanted = is_wanted
        self._check_wanted()
        with torch.inference_mode(), _threads(self._threads):
            embeddings = self._family.encode(self._modules, decode(image.data), image.options, self._place)
        if embeddings.shape != (wanted := (image.grid.size, self._family.spec.width)):
            raise RuntimeError(f"the vision tower gave {tuple(embeddings.shape)} values, and not {wanted}")
        return embeddings.cpu().float().numpy()

    def _place(self, values: Any) -> Tensor:
        tensor = torch.from_numpy(np.ascontiguousarray(values))
        return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None, copy=True)


@contextlib.contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cpu_model() -> str:
    """torch's libraries choose their kernels by the CPU's maker, model and vector width."""
    named = ("vendor_id", "cpu family", "model", "CPU implementer", "CPU part")
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    found = [" ".join(line.split()) for line in lines if line.partition(":")[0].strip() in named]
    return ", ".join([platform.machine(), torch.backends.cpu.get_cpu_capability(), *found])


def reserve_gpu_memory(tower: Tower, options: Options) -> None:
    """Take what a large image needs before the worker sizes its cache, and from then on take no more."""
    try:
        tower.warm_up(options)
    except BadImage as error:
        raise StartupError(f"--mm-processor-kwargs: {error}") from None
    except torch.OutOfMemoryError:
        raise StartupError(
            "the GPU's memory cannot hold the vision tower with a large image; make images smaller with "
            "--mm-processor-kwargs"
        ) from None
    held = torch.cuda.max_memory_reserved()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction(min(1.0, (held + _GPU_SLACK_BYTES) / total))
