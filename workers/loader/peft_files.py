"""Reads a LoRA adapter's files as PEFT saves them. Whatever we would not compute faithfully is refused."""

import hashlib
import re
from typing import Any

from seriatim.workers.config.source import ModelSource, read_json
from seriatim.workers.errors import StartupError
from seriatim.workers.loader.files import list_tensors
from seriatim.workers.protocol.tensors import AdapterFiles

CONFIG_FILE = "adapter_config.json"
TENSOR_FILE = "adapter_model.safetensors"
# Each is refused if it is set. Those of other options that matter show in the adapter's tensors.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "layer_replication": "layer replication",
    "lora_bias": "a bias on lora_B",
    "modules_to_save": "modules that are trained in full",
    "trainable_token_indices": "trained embeddings",
    "fan_in_fan_out": "transposed weights",
}
# These also change the base model, which the adapter's files do not show.
_REWRITING_STARTS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


def read_adapter(source: ModelSource) -> tuple[str, AdapterFiles]:
    """Its key, which is a hash of all that decides its arithmetic, and its content."""
    source = source.pinned(CONFIG_FILE)
    config = {
        key: value for key, value in read_json(source.require(CONFIG_FILE)).items() if value is not None
    }
    _check_options(config)
    tensors = {name: each.copied() for name, each in list_tensors(source.require(TENSOR_FILE)).items()}
    if not tensors:
        raise StartupError(f"its {TENSOR_FILE} has no tensors")
    pattern = config.get("alpha_pattern", {})
    if not isinstance(pattern, dict):
        raise StartupError(f"its alpha_pattern must be an object, not {pattern!r}")
    files = AdapterFiles(
        tensors,
        _alpha("lora_alpha", config.get("lora_alpha", 8)),
        {_checked_pattern(key): _alpha("alpha_pattern", value) for key, value in pattern.items()},
        bool(config.get("use_rslora")),
    )
    listed = sorted((name, each.shape, each.stored_type, each.digest) for name, each in tensors.items())
    options = (files.alpha, files.alpha_pattern, files.is_rank_stabilised)
    return hashlib.sha256(ascii((listed, options)).encode()).hexdigest(), files


def _check_options(config: dict[str, Any]) -> None:
    if str(kind := config.get("peft_type", "LORA")).upper() != "LORA":
        raise StartupError(f"its peft_type is {kind}, and only LORA is supported")
    for option, name in _UNSUPPORTED.items():
        if config.get(option):
            raise StartupError(f"it uses {name} ({option}), which is not supported")
    if config.get("bias", "none") != "none":
        raise StartupError(f"it trains biases (bias={config['bias']!r}), which is not supported")
    if str(start := config.get("init_lora_weights")).lower().startswith(_REWRITING_STARTS):
        raise StartupError(
            f"its init_lora_weights={start!r} changed the base model too. Have PEFT save it as a plain LoRA "
            "adapter, with path_initial_model_for_weight_conversion"
        )


def _alpha(option: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e9:
        raise StartupError(f"its {option} needs a number, not {value!r}")
    return float(value)


def _checked_pattern(key: str) -> str:
    try:
        re.compile(rf"(.*\.)?({key})")
    except re.error as error:
        raise StartupError(f"its alpha_pattern has {key!r}, which is no regex: {error}") from None
    return key
