"""The table of quantisation methods.

Each is imported only when a checkpoint names it, since it loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, cast

from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config, section
from seriatim.workers.errors import StartupError

if TYPE_CHECKING:
    from seriatim.workers.loader.quantization.base import QuantizationMethod


class Entry(NamedTuple):
    """Where a method's class is, within this package, and what else it goes by."""

    path: str
    aliases: tuple[str, ...] = ()  # vLLM's names for its kernels, which read the same files.
    config_files: tuple[str, ...] = ()  # Where older checkpoints keep their quantization_config.
    on_load: str | None = None  # The class that makes such weights of a checkpoint's floats.


METHODS = {
    "awq": Entry(
        "awq.Awq", ("awq_marlin", "auto_awq", "moe_wna16"), ("quant_config.json", "quantize_config.json")
    ),
    "compressed-tensors": Entry("compressed_tensors.CompressedTensors"),
    "fp8": Entry(
        "fp8.Fp8", ("fp8_per_tensor", "fp8_per_channel", "fp8_per_block"), on_load="fp8_on_load.Fp8OnLoad"
    ),
    "gptq": Entry("gptq.Gptq", ("gptq_marlin", "auto_gptq", "moe_wna16"), ("quantize_config.json",)),
    "modelopt": Entry("modelopt.ModelOpt", ("modelopt_fp4", "modelopt_mixed"), ("hf_quant_config.json",)),
    "mxfp4": Entry("mxfp4.Mxfp4", ("gpt_oss_mxfp4",)),
}


def methods_named(name: str) -> list[str]:
    return [method for method, entry in METHODS.items() if name.lower() in (method, *entry.aliases)]


def method_named(name: str) -> str:
    """The method that a value of --quantization stands for, or that value if it may stand for several."""
    if not (methods := methods_named(name)):
        raise ValueError(f"the quantization {name!r} is not supported; these are: {', '.join(METHODS)}")
    return methods[0] if len(methods) == 1 else name.lower()


def method_at(path: str, config: Config) -> "QuantizationMethod":
    module, _, name = path.rpartition(".")
    kind: type[QuantizationMethod] = getattr(import_module(f"{__package__}.{module}"), name)
    return kind.from_config(config)


def read_quantization(config: Config) -> "QuantizationMethod | None":
    if not config:
        return None
    name = config.get("quant_method") or section(config, "producer").get(
        "name"
    )  # ModelOpt may give only that.
    if len(methods := methods_named(str(name))) != 1:
        raise StartupError(
            f"the model's quantization_config has quant_method {name!r}, which is not "
            f"supported; these are: {', '.join(METHODS)}"
        )
    return method_at(METHODS[methods[0]].path, config)


def method_of(spec: ModelSpec) -> "QuantizationMethod | None":
    return cast("QuantizationMethod | None", spec.quantization)
