"""The models that the sections use: real shapes, with weights drawn from a seed."""

import dataclasses
import zlib
from typing import Any

import torch
from torch import Tensor

from seriatim.workers.config import WorkerConfig
from seriatim.workers.devices import gpu
from seriatim.workers.errors import StartupError
from seriatim.workers.models.read_spec import read_spec
from seriatim.workers.models.spec import ModelSpec
from seriatim.workers.weights.quantization import Gptq, Mxfp4
from seriatim.workers.weights.source import ModelSource

_FOUR_BIT_BYTES = 4.25 / 8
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
_GPT_OSS_20B = read_spec(
    {
        "model_type": "gpt_oss",
        "vocab_size": 201088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "quantization_config": {"quant_method": "mxfp4"},
    }
)
_QWEN25_7B_GPTQ = read_spec(
    {
        "model_type": "qwen2",
        "vocab_size": 152064,
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_hidden_layers": 28,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
        "rope_theta": 1e6,
        "quantization_config": {"quant_method": "gptq", "bits": 4},
    }
)
# Small enough for Triton's interpreter, which is how this benchmark's own code is tested.
_SMALL = {
    "vocab_size": 200,
    "hidden_size": 32,
    "num_heads": 4,
    "num_kv_heads": 1,
    "head_dim": 16,
    "max_positions": 80,
}
_TOY = dataclasses.replace(_QWEN3_8B, **_SMALL, intermediate_size=40, num_layers=1)
_TOY_EXPERTS = dataclasses.replace(
    _GPT_OSS_20B,
    **_SMALL,
    intermediate_size=32,
    num_layers=2,
    window=4,
    experts=dataclasses.replace(_GPT_OSS_20B.experts, count=8, per_token=2, intermediate_size=32),
)
MODELS = {
    "qwen3-8b": _QWEN3_8B,
    "gpt-oss-20b": _GPT_OSS_20B,
    "qwen2.5-7b-gptq": _QWEN25_7B_GPTQ,
    "toy": _TOY,
    "toy-experts": _TOY_EXPERTS,
}


def is_toy(spec: ModelSpec) -> bool:
    return spec.vocab_size == _TOY.vocab_size


def expert_model(spec: ModelSpec) -> ModelSpec:
    """Whose shapes the kernels that a dense model lacks are tried at."""
    return _TOY_EXPERTS if is_toy(spec) else _GPT_OSS_20B


def scaled(spec: ModelSpec, *sizes: int) -> list[int]:
    """Batch and context sizes as given, or far smaller for the toy."""
    return sorted({min(size, 2 + size.bit_length() // 2) for size in sizes}) if is_toy(spec) else list(sizes)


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


def step_bytes(spec: ModelSpec, rows: int) -> float:
    """The weights that a step reads, if rows pick their experts at random. It skips most of the embedding."""
    sizes = {name: columns * depth for name, (columns, depth) in linear_shapes(spec).items()}
    attention, mlp = sizes["qkv"] + sizes["output"], sizes["gate_up"] + sizes["down"]
    if experts := spec.experts:
        mlp *= experts.count * (1 - (1 - experts.per_token / experts.count) ** rows)
    attention *= _FOUR_BIT_BYTES if isinstance(spec.quantization, Gptq) else 2
    return 2 * sizes["logits"] + spec.num_layers * (
        attention + mlp * (_FOUR_BIT_BYTES if spec.quantization else 2)
    )


def worker_config(spec: ModelSpec, dtype: str = "bfloat16", **settings: Any) -> WorkerConfig:
    defaults = {"max_model_len": spec.max_positions, "device": "cuda", "cuda_graphs": True}
    return WorkerConfig(ModelSource("seeded"), spec, dtype, **(defaults | settings))


class SeededWeights:
    """Each tensor is drawn whole from its name, so that every rank's slice belongs to the same model."""

    def __init__(self, config: WorkerConfig, device: torch.device | None = None) -> None:
        self._dtype, self._device = getattr(torch, config.dtype), device or gpu.CURRENT_GPU
        self.num_bytes = int(step_bytes(config.spec, 1 << 20))
        self._packed = {Gptq: "_proj.qweight", Mxfp4: "_blocks"}.get(type(config.spec.quantization), ())

    def take(self, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype or self._dtype, device=self._device)
        if self._device.type == "meta":
            return tensor
        seeded = {"generator": torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))}
        if name.endswith("qzeros"):
            return tensor.fill_(0x77777777)
        if name.endswith("_scales"):
            return tensor.random_(119, 121, **seeded)
        if name.endswith(".scales"):
            return tensor.fill_(2**-9)
        if not tensor.is_floating_point():
            tensor.view(torch.uint8).random_(256, **seeded)
            return tensor
        # Large biases would send every token to the same experts.
        mean, deviation = (
            (0.0, 0.02)
            if name.endswith("bias")
            else (1.0, 0.2)
            if len(shape) == 1
            else (0.0, shape[1] ** -0.5)
        )
        return tensor.normal_(mean, deviation, **seeded)

    def digest(self) -> str:
        return "seeded"

    def has(self, name: str) -> bool:
        return name.endswith(self._packed)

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
