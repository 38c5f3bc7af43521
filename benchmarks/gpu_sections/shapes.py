"""The models that the sections use: real shapes, with weights drawn from a seed."""

import dataclasses
import zlib
from typing import Any

import torch
from torch import Tensor

from seriatim.workers.config import WorkerConfig
from seriatim.workers.devices import gpu
from seriatim.workers.errors import StartupError
from seriatim.workers.models.spec import ModelSpec, read_spec
from seriatim.workers.weights.source import ModelSource

_QWEN3_8B = read_spec(
    {
        "model_type": "qwen3",
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
    }
)
# Small enough for Triton's interpreter, which is how this benchmark's own code is tested.
_TOY = dataclasses.replace(
    _QWEN3_8B,
    vocab_size=200,
    hidden_size=32,
    intermediate_size=40,
    num_layers=1,
    num_heads=4,
    num_kv_heads=1,
    head_dim=16,
    max_positions=80,
)
MODELS = {"qwen3-8b": _QWEN3_8B, "toy": _TOY}


def scaled(spec: ModelSpec, *sizes: int) -> list[int]:
    """Batch and context sizes as given, or far smaller for the toy."""
    return sorted({min(size, 2 + size.bit_length() // 2) for size in sizes}) if spec == _TOY else list(sizes)


def linear_shapes(spec: ModelSpec) -> dict[str, tuple[int, int]]:
    """Outputs and inputs, at one rank."""
    queries, hidden, inner = spec.num_heads * spec.head_dim, spec.hidden_size, spec.intermediate_size
    return {
        "qkv": (queries + 2 * spec.num_kv_heads * spec.head_dim, hidden),
        "output": (hidden, queries),
        "gate_up": (2 * inner, hidden),
        "down": (hidden, inner),
        "logits": (spec.vocab_size, hidden),
    }


def step_elements(spec: ModelSpec) -> int:
    """The weights that every step reads. Of the embedding it reads only a few rows."""
    sizes = {name: columns * depth for name, (columns, depth) in linear_shapes(spec).items()}
    return sizes.pop("logits") + spec.num_layers * sum(sizes.values())


def worker_config(spec: ModelSpec, dtype: str = "bfloat16", **settings: Any) -> WorkerConfig:
    defaults = {"max_model_len": spec.max_positions, "device": "cuda", "cuda_graphs": True}
    return WorkerConfig(ModelSource("seeded"), spec, dtype, **(defaults | settings))


class SeededWeights:
    """Each tensor is drawn whole from its name, so that every rank's slice belongs to the same model."""

    def __init__(self, config: WorkerConfig, device: torch.device | None = None) -> None:
        self._dtype, self._device = getattr(torch, config.dtype), device or gpu.CURRENT_GPU
        self.num_elements = step_elements(config.spec)

    def read(self, name: str, shape: tuple[int, ...], rows: range | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=self._dtype, device=self._device)
        if self._device.type != "meta":
            generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
            mean, deviation = (0.0, shape[1] ** -0.5) if len(shape) == 2 else (1.0, 0.2)
            tensor.normal_(mean, deviation, generator=generator)
        return tensor if rows is None else tensor[rows.start : rows.stop]

    def digest(self) -> str:
        return "seeded"

    def has(self, name: str) -> bool:
        return False

    def ignore(self, name: str) -> None:
        pass

    def check_nothing_left(self) -> None:
        pass


def describe_machine() -> str | None:
    """Print what the figures were taken on, or return why there is nothing to take them on."""
    try:
        device = gpu.Gpu(torch.bfloat16)
    except StartupError as error:
        return str(error)
    print(
        f"{torch.cuda.device_count()} × {device.name}, torch {torch.__version__}, {device.kernels.identity()}"
    )
    return None
