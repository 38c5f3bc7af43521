"""`LLM`, whose constructor's arguments are read as the command reads its flags."""

import argparse
import difflib
import json
import os
import re
from pathlib import Path
from typing import Any

from seriatim.cluster.cli.serve import flags
from seriatim.cluster.cli.serve.vllm_flags import IDLE_FLAGS, IDLE_VALUES, REMEDIES
from seriatim.cluster.config.settings import Settings, flag_of
from seriatim.cluster.offline.llm import OfflineModel
from seriatim.cluster.runtime.log import logger
from seriatim.workers.errors import StartupError

# Those of vLLM's that no flag here knows. They are taken at their defaults.
_UNSET_ONLY = {"convert", "pooler_config", "profiler_config", "quantization_config", "chat_template_config"}
_UNSET_ONLY |= {"enable_return_routed_experts", "return_sampling_mask"}


class LLM(OfflineModel):
    """A model to call from Python, with vLLM's arguments. Each of the server's settings is one too."""

    def __init__(
        self,
        model: str | Path,
        *,
        seed: int | None = 0,
        hf_token: bool | str | None = None,
        allowed_local_media_path: str | Path = "",
        **arguments: Any,
    ) -> None:
        settings = settings_from({"model": model, **arguments})
        if isinstance(hf_token, str):
            os.environ["HF_TOKEN"] = hf_token
        folder = Path(allowed_local_media_path).expanduser().resolve() if allowed_local_media_path else None
        super().__init__(settings, seed, folder)


def settings_from(arguments: dict[str, Any]) -> Settings:
    given = argparse.Namespace(**dict.fromkeys(Settings.model_fields), named_model=None, notices=[])
    for name, value in arguments.items():
        if name in Settings.model_fields:
            setattr(given, name, _as_flag_value(name, value))
        elif reason := _why_idle(name, value):
            given.notices.append(f"{name} has no effect: {reason}")
    try:
        settings = flags.read_settings(given)
    except StartupError as error:
        raise ValueError(_with_argument_names(str(error))) from None
    logger.setLevel(settings.log_level.upper())
    for notice in given.notices:
        logger.warning("%s", _with_argument_names(notice))
    return settings


def _as_flag_value(name: str, value: Any) -> Any:
    if name == "dtype" and value is not None:  # It may be one of torch's.
        return str(value).removeprefix("torch.")
    if name == "speculative_config" and isinstance(value, dict):
        return json.dumps(value, default=str)
    return str(value) if isinstance(value, Path) else value


def _why_idle(name: str, value: Any) -> str | None:
    """Raises for an argument that is not known, or that would change the output."""
    flag = flag_of(name)
    if flag in IDLE_FLAGS:
        return IDLE_FLAGS[flag].reason if value else None
    if flag in IDLE_VALUES:
        idle, remedy = IDLE_VALUES[flag]
        if value is None or str(value) in idle:
            return None
    elif not (remedy := REMEDIES.get(flag, "")):
        if value in (None, False, "auto") and name in _UNSET_ONLY:
            return None
        close = difflib.get_close_matches(name, list(Settings.model_fields), n=1, cutoff=0.8)
        raise TypeError(f"LLM has no argument {name}" + (f"; did you mean {close[0]}?" if close else ""))
    elif not value:
        return None
    raise ValueError(f"not supported: {name}={value!r}. {_with_argument_names(remedy)}")


def _with_argument_names(text: str) -> str:
    return re.sub(r"--([a-z][a-z-]+)", lambda found: found[1].replace("-", "_"), text)
