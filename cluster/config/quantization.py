"""Reconciles --quantization with what a checkpoint says of its own weights."""

from typing import Any

from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.source import ModelSource, read_json
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.registry import METHODS
from seriatim.workers.models.read_spec import read_spec


def read_quantized_spec(source: ModelSource, config: dict[str, Any], wanted: str | None) -> ModelSpec:
    """Older checkpoints keep their quantization_config in a file of its own."""
    own_file = wanted and not config.get("quantization_config") and METHODS[wanted].config_file
    if own_file and (path := source.find(own_file)):
        config = {**config, "quantization_config": {"quant_method": wanted, **read_json(path)}}
    spec = read_spec(config)
    if wanted and wanted != (found := spec.quantization.method if spec.quantization else "not quantised"):
        raise StartupError(f"--quantization is {wanted}, but the checkpoint's weights are {found}")
    return spec
