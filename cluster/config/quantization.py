"""Reconciles --quantization with what a checkpoint says of its own weights."""

from dataclasses import replace
from typing import Any

from seriatim.workers.config.model import ModelSpec
from seriatim.workers.config.source import ModelSource, read_json
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.quantization.registry import METHODS, method_at, methods_named
from seriatim.workers.models.read_spec import read_spec


def _quantization_config(source: ModelSource, config: dict[str, Any], wanted: list[str]) -> Any:
    """Older checkpoints keep it under another key, or in a file of its own. Only ModelOpt's needs no flag."""
    if found := config.get("quantization_config") or config.get("compression_config"):
        return found
    # A name that stands for several methods does not say whose file it is.
    for method in [*(wanted if len(wanted) == 1 else []), "modelopt"]:
        for file in METHODS[method].config_files:
            if path := source.find(file):
                return {"quant_method": method, **read_json(path)}
    return None


def read_quantized_spec(source: ModelSource, config: dict[str, Any], wanted: str | None) -> ModelSpec:
    methods = methods_named(wanted) if wanted else []
    spec = read_spec({**config, "quantization_config": _quantization_config(source, config, methods)})
    if methods and not spec.quantization and (on_load := METHODS[methods[0]].on_load):
        return replace(spec, quantization=method_at(on_load, {}))
    if (
        methods
        and (found := spec.quantization.method if spec.quantization else "not quantised") not in methods
    ):
        raise StartupError(f"--quantization is {wanted}, but the checkpoint's weights are {found}")
    return spec
