"""The settings as command-line flags, spelt as vLLM spells them."""

import argparse
import difflib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from seriatim.cluster.api.common.auth import key_variable
from seriatim.cluster.cli.serve.vllm_flags import (
    ABSENT_DRAFT_METHODS,
    IDLE_FLAGS,
    IDLE_VALUES,
    REMEDIES,
    SHORT_FLAGS,
)
from seriatim.cluster.config.settings import Settings, flag_of
from seriatim.workers.errors import StartupError

_LISTS = {"served_model_name", "allowed_media_domains", "api_key", "lora_modules"}
_LISTS |= {"allowed_origins", "allowed_methods", "allowed_headers"}
_SHORT = {flag: short for short, flag in SHORT_FLAGS.items()}


def explain_unknown(words: list[str], arguments: argparse.Namespace) -> str:
    """What is wrong on one line, and what to do on the next."""
    named = [word.partition("=")[0] for word in words if word.startswith("-")]
    if not named:
        return (
            f"unexpected argument {words[0]}.\nA flag that is on or off takes no value, and JSON needs quotes"
        )
    if "notices" in arguments and (remedies := [REMEDIES[flag] for flag in named if flag in REMEDIES]):
        return f"not supported: {', '.join(named)}.\n{'. '.join(dict.fromkeys(remedies))}"
    known = list(map(flag_of, vars(arguments)))
    close = [match for flag in named for match in difflib.get_close_matches(flag, known, n=1, cutoff=0.8)]
    advice = f"Did you mean {', '.join(close)}?" if close else "Leave it out; --help lists what is supported"
    return f"unknown or unsupported: {', '.join(named)}.\n{advice}"


class _Notice(argparse.Action):
    def __call__(
        self, parser: Any, namespace: argparse.Namespace, values: Any, option: str | None = None
    ) -> None:
        if option in IDLE_VALUES:
            idle, remedy = IDLE_VALUES[option]
            if values not in idle:
                raise StartupError(f"not supported: {option} {values}.\n{remedy}")
        namespace.notices = [*namespace.notices, f"{option} has no effect: {self.const}"]


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("named_model", nargs="?", metavar="MODEL", help="the same as --model")
    for name, field in Settings.model_fields.items():
        options: dict[str, Any] = {"help": field.description, "default": None}
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif name in _LISTS:
            options["nargs"] = "+"
        if isinstance(field.default, str | float | int) and field.default:
            options["help"] += f" Default: {field.default}."
        parser.add_argument(*filter(None, (flag_of(name), _SHORT.get(flag_of(name)))), **options)

    parser.set_defaults(notices=[])
    idle: dict[str, Any] = {"action": _Notice, "help": argparse.SUPPRESS, "dest": "idle"}
    for flag, (nargs, reason) in IDLE_FLAGS.items():
        spellings = [flag, f"--no-{flag[2:]}"] if nargs == 0 else [flag]
        parser.add_argument(*spellings, nargs=nargs, const=reason, **idle)
    for flag in IDLE_VALUES:
        parser.add_argument(flag, const="that is the only way here", **idle)


def _without_absent_draft_method(arguments: argparse.Namespace) -> None:
    """No draft changes a result, so a method that is not here costs only its speed."""
    with suppress(ValueError, TypeError, AttributeError):  # `Settings` names what is wrong with it.
        config = json.loads(arguments.speculative_config)
        method = config.get("method") or ""
        if method in ABSENT_DRAFT_METHODS or method.endswith("mtp"):
            reason = f"the method {method} is not here, and would change no result"
            arguments.notices = [*arguments.notices, f"--speculative-config has no effect: {reason}"]
            arguments.speculative_config = None


def read_settings(arguments: argparse.Namespace) -> Settings:
    _without_absent_draft_method(arguments)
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
        settings = Settings.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        problem = error["msg"].removeprefix("Value error, ")
        if name := str(next(iter(error["loc"]), "")):
            shown = "" if name == "api_key" else f" {error['input']}"
            has_keys = name in ("autoscaling_config", "speculative_config", "structured_outputs_config")
            inner = f"{error['loc'][1]}: " if has_keys and error["loc"][1:] else ""
            problem = f"{flag_of(name)}{shown}: {inner}{problem}"
        raise StartupError(problem) from None
    if not settings.lora_modules:
        return settings
    modules = (
        each.model_copy(update={"path": _anchored("lora_modules", each.path)})
        for each in settings.lora_modules
    )
    return settings.model_copy(update={"lora_modules": tuple(modules)})


def _anchored(name: str, value: str | None) -> str | None:
    """A path made absolute, since Ray's processes may have another working folder and another home."""
    if not value or (name == "generation_config" and value in ("auto", "vllm")):
        return value
    try:
        path = Path(value).expanduser()
        return str(path.absolute()) if name == "download_dir" or path.exists() else value
    except (OSError, RuntimeError):  # A whole template is too long to be a file's name.
        return value
