"""The settings as command-line flags, spelt as vLLM spells them."""

import argparse
import difflib
import os
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from seriatim.cluster.api.keys import key_variable
from seriatim.cluster.settings import Settings, flag_of
from seriatim.workers.errors import StartupError

_SHORT = {"tensor_parallel_size": ["-tp"], "enable_expert_parallel": ["-ep"], "quantization": ["-q"]}
_SHORT |= {"data_parallel_size": ["-dp"], "api_server_count": ["-asc"]}
_FIXED_GRAPHS = "steps are captured at fixed sizes, for any length; see --enforce-eager"
_OWN_ENGINE = "each constraint goes to an engine that enforces all of it"
_NO_REQUEST_LOG = "requests are logged only with --enable-log-requests"
# vLLM's flags that cannot change what is served here: whether each takes a value, and why it is idle.
IDLE_FLAGS = {
    "--compilation-config": (True, _FIXED_GRAPHS),
    "--max-seq-len-to-capture": (True, _FIXED_GRAPHS),
    "--cpu-offload-gb": (True, "weights are never offloaded"),
    "--guided-decoding-backend": (True, _OWN_ENGINE),
    "--structured-outputs-config.backend": (True, _OWN_ENGINE),
    "--enable-reasoning": (False, "reasoning is parsed unless --reasoning-parser is none"),
    "--exclude-tools-when-tool-choice-none": (False, "they are always left out then"),
    "--mm-processor-cache-gb": (True, "encoded images are cached, within --image-cache-bytes"),
    "--disable-mm-preprocessor-cache": (False, "encoded images are cached, within --image-cache-bytes"),
    "--mm-encoder-tp-mode": (True, "one process runs the whole vision tower"),
    "--swap-space": (True, "a preempted sequence is computed again, not swapped"),
    "--enable-chunked-prefill": (False, "prefill is always chunked, and that changes no result"),
    "--no-enable-chunked-prefill": (False, "prefill is always chunked, and that changes no result"),
    "--distributed-executor-backend": (True, "workers are always Ray actors"),
    "--data-parallel-backend": (True, "engines are always Serve replicas"),
    "--trust-remote-code": (False, "a model's own code is never run"),
    "--seed": (True, "each request has its own seed, which its reply names"),
    "--enable-prompt-tokens-details": (False, "usage always counts cached tokens"),
    "--disable-log-requests": (False, _NO_REQUEST_LOG),
    "--max-log-len": (True, "no prompt is ever logged"),
    "--disable-uvicorn-access-log": (False, _NO_REQUEST_LOG),
    "--uvicorn-log-level": (True, "Ray Serve runs the HTTP server"),
    "--disable-log-stats": (False, "statistics are at /metrics, and not in the log"),
}
# vLLM's flags that are idle only at these values. Any other asks for something that we do not do.
IDLE_VALUES = {
    "--pipeline-parallel-size": ("1",),
    "--kv-cache-dtype": ("auto",),
    "--load-format": ("auto", "safetensors"),
    "--tokenizer-mode": ("auto", "hf"),
    "--chat-template-content-format": ("auto",),
    "--task": ("auto", "generate"),
    "--runner": ("auto", "generate"),
}


def dashed(word: str) -> str:
    """vLLM takes --max_model_len for --max-model-len."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def explain_unknown(words: list[str], arguments: argparse.Namespace) -> str:
    named = [word.partition("=")[0] for word in words if word.startswith("-")]
    if not named:
        return f"unexpected argument {words[0]}"
    known = [*map(flag_of, vars(arguments)), "-tp"]
    close = [match for flag in named for match in difflib.get_close_matches(flag, known, n=1, cutoff=0.8)]
    advice = f"did you mean {', '.join(close)}?" if close else "--help lists what is supported"
    return f"unknown or unsupported: {', '.join(named)}; {advice}"


class _Notice(argparse.Action):
    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None
    ) -> None:
        namespace.notices = [*namespace.notices, f"{option} has no effect: {self.const}"]


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    for name, field in Settings.model_fields.items():
        options: dict[str, Any] = {"help": field.description, "default": None}
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif name in ("served_model_name", "allowed_media_domains", "api_key"):
            options["nargs"] = "+"
        if isinstance(field.default, str | float | int) and field.default:
            options["help"] += f" Default: {field.default}."
        parser.add_argument(flag_of(name), *_SHORT.get(name, ()), **options)

    parser.set_defaults(notices=[])
    idle: dict[str, Any] = {"action": _Notice, "help": argparse.SUPPRESS, "dest": "idle"}
    for flag, (takes_value, reason) in IDLE_FLAGS.items():
        parser.add_argument(flag, nargs=None if takes_value else 0, const=reason, **idle)
    for flag, values in IDLE_VALUES.items():
        parser.add_argument(flag, choices=values, const="that is the only way here", **idle)


def read_settings(arguments: argparse.Namespace) -> Settings:
    given = {name: getattr(arguments, name) for name in Settings.model_fields}
    if given["model"] and arguments.named_model not in (None, given["model"]):
        raise StartupError(f"two models are named: {arguments.named_model} and {given['model']}")
    if not (model := given["model"] or arguments.named_model):
        raise StartupError(
            "name a model, before any flag, as in: seriatim serve HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    given |= {"model": model, "served_model_name": given["served_model_name"] or model}
    if given["api_key"] is None and (variable := key_variable()):  # A joined cluster has its own environment.
        given["api_key"] = os.environ[variable].strip()
    for name in ("model", "tokenizer", "generation_config", "chat_template", "download_dir"):
        given[name] = _anchored(name, given[name])
    try:
        return Settings.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        if name := str(next(iter(error["loc"]), "")):
            shown = "" if name == "api_key" else f" {error['input']}"
            has_keys = name in ("autoscaling_config", "speculative_config")
            inner = f"{error['loc'][1]}: " if has_keys and error["loc"][1:] else ""
            problem = f"{flag_of(name)}{shown}: {inner}{problem}"
        raise StartupError(problem) from None


def _anchored(name: str, value: str | None) -> str | None:
    """A path made absolute, since Ray's processes may have another working folder and another home."""
    if not value or (name == "generation_config" and value in ("auto", "vllm")):
        return value
    try:
        path = Path(value).expanduser()
        return str(path.absolute()) if name == "download_dir" or path.exists() else value
    except (OSError, RuntimeError):  # A whole template is too long to be a file's name.
        return value
