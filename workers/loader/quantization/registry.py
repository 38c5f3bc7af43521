"""The table of quantisation methods.

Each is imported only when a checkpoint names it, since it loads torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, cast

from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.values import Config
from seriatim.workers.errors import StartupError

if TYPE_CHECKING:
    from seriatim.workers.loader.quantization.base import QuantizationMethod


class Entry(NamedTuple):
    """Where a method's class is, within this package, and what else it goes by."""

    path: str
    aliases: tuple[str, ...] = ()  # vLLM's names for its kernels, which read the same files.
    config_file: str | None = None  # Where older checkpoints keep their quantization_config.


METHODS = {
    "gptq": Entry("gptq.Gptq", ("gptq_marlin", "auto_gptq", "moe_wna16"), "quantize_config.json"),
    "mxfp4": Entry("mxfp4.Mxfp4", ("gpt_oss_mxfp4",)),
}


def method_named(name: str) -> str:
    """The method that a value of --quantization stands for."""
    for method, entry in METHODS.items():
        if name.lower() in (method, *entry.aliases):
            return method
    raise ValueError(f"the quantization {name!r} is not supported; these are: {', '.join(METHODS)}")


def read_quantization(config: Config) -> "QuantizationMethod | None":
    if not config:
        return None
    if (entry := METHODS.get(str(config.get("quant_method")).lower())) is None:
        raise StartupError(
            f"the model's quantization_config has quant_method {config.get('quant_method')!r}, which is not "
            f"supported; these are: {', '.join(METHODS)}"
        )
    module, _, name = entry.path.rpartition(".")
    kind: type[QuantizationMethod] = getattr(import_module(f"{__package__}.{module}"), name)
    return kind.from_config(config)


def method_of(spec: ModelSpec) -> "QuantizationMethod | None":
    return cast("QuantizationMethod | None", spec.quantization)
