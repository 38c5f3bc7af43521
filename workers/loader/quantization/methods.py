"""The quantised formats that we read, as a config.json's quantization_config names them."""

from dataclasses import dataclass
from typing import ClassVar

from seriatim.workers.config.values import Config, flag, section, size
from seriatim.workers.errors import StartupError

_SUPPORTED = "these are: gptq (4 bits) and mxfp4"
# vLLM's names for its kernels, which read the same files.
_ALIASES = {"gptq_marlin": "gptq", "auto_gptq": "gptq", "moe_wna16": "gptq", "gpt_oss_mxfp4": "mxfp4"}


@dataclass(frozen=True)
class Gptq:
    method: ClassVar = "gptq"

    group_size: int | None  # None makes one group of all the inputs.
    desc_act: bool
    symmetric: bool
    lowered_zeros: bool  # The first format stores each zero point less one, and gptq_v2 stores it as it is.


@dataclass(frozen=True)
class Mxfp4:
    method: ClassVar = "mxfp4"


Quantization = Gptq | Mxfp4 | None


def method_named(name: str) -> str:
    """The format that a value of --quantization stands for."""
    if (method := _ALIASES.get(name.lower(), name.lower())) not in (Gptq.method, Mxfp4.method):
        raise ValueError(f"the quantization {name!r} is not supported; {_SUPPORTED}")
    return method


def read_quantization(config: Config) -> Quantization:
    if not config:
        return None
    method = str(config.get("quant_method")).lower()
    if method == Gptq.method:
        return _gptq({"group_size": 128, **config})
    if method == Mxfp4.method:
        return Mxfp4()
    raise StartupError(
        f"the model's quantization_config has quant_method {config.get('quant_method')!r}, which is not "
        f"supported; {_SUPPORTED}"
    )


def _gptq(config: Config) -> Gptq:
    key = "checkpoint_format" if "checkpoint_format" in config else "format"
    group_size = None if config["group_size"] == -1 else size(config, "group_size")
    unsupported = {
        "bits": config.get("bits") != 4,
        key: config.get(key, "gptq") not in ("gptq", "gptq_v2"),
        "is_marlin_format": flag(config, "is_marlin_format"),
        "pack_dtype": config.get("pack_dtype", "int32") != "int32",
        "group_size": bool(group_size and group_size % 8),
        # A pattern that starts with "-:" only leaves layers as they were, which their tensors' names show.
        "dynamic": any(not pattern.startswith("-:") for pattern in section(config, "dynamic")),
        "rotation": "rotation" in config,
        "adapter": "adapter" in config,
    }
    for name, found in unsupported.items():
        if found:
            raise StartupError(f"GPTQ weights with {name}={config.get(name)!r} are not supported")
    return Gptq(group_size, flag(config, "desc_act"), flag(config, "sym"), config.get(key) != "gptq_v2")
