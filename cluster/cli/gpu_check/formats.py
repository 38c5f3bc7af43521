"""The weight formats that seeded models come in."""

from typing import Any, NamedTuple

_FP8 = "float8_e4m3fn"


class Format(NamedTuple):
    """A quantization_config, and the tensors that tell a layer's format: their endings and types."""

    config: dict[str, Any]
    tensors: dict[str, str]


def _compressed(storage: str, **weights: Any) -> dict[str, Any]:
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": groups}


_GPTQ = {"quant_method": "gptq", "group_size": 128, "sym": True, "desc_act": False}
_QWEIGHT = {"_proj.qweight": "int32"}
_PACKED = {"_proj.weight_packed": "int32"}
FORMATS = {
    "fp8": Format(
        _compressed("float-quantized", type="float", num_bits=8, strategy="channel"), {"_proj.weight": _FP8}
    ),
    "fp8-block": Format({"quant_method": "fp8", "weight_block_size": [128, 128]}, {"_proj.weight": _FP8}),
    "w8a8": Format(_compressed("int-quantized", num_bits=8, strategy="channel"), {"_proj.weight": "int8"}),
    "gptq-int8": Format(_GPTQ | {"bits": 8}, _QWEIGHT),
    "w8a16-asym": Format(_compressed("pack-quantized", num_bits=8, group_size=128, symmetric=False), _PACKED),
    "w4a16": Format(_compressed("pack-quantized", num_bits=4, group_size=128), _PACKED),
    "awq": Format({"quant_method": "awq", "bits": 4, "group_size": 128}, _QWEIGHT),
    "gptq": Format(_GPTQ | {"bits": 4}, _QWEIGHT),
    "nvfp4": Format({"quant_method": "modelopt", "quant_algo": "NVFP4"}, {"_proj.weight": "uint8"}),
    "mxfp4": Format({"quant_method": "mxfp4"}, {"_blocks": "uint8"}),
}
# The models that are Qwen3-8B in one of them. The other two are met in the models that are published in them.
DENSE_MODELS = {
    f"qwen3-8b-{name}": each.config for name, each in FORMATS.items() if name not in ("gptq", "mxfp4")
}
