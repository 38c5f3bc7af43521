"""Rewrites a command line in any of vLLM's spellings as plain long flags.

Those are underscores, short flags, -O3, a --config file, and a JSON flag's keys after dots.
"""

import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from seriatim.cluster.cli.serve.vllm_flags import SHORT_FLAGS
from seriatim.workers.errors import StartupError

_FLAG = re.compile(r"(--?[A-Za-z][\w-]*)(\.[^=\s]+)?(?:=(.*))?", re.DOTALL)
_SWITCHED = {"true": "", "yes": "", "on": "", "false": "no-", "no": "no-", "off": "no-"}


def dashed(word: str) -> str:
    """vLLM takes --max_model_len for --max-model-len. The keys after a dot keep their underscores."""
    if not word.startswith("--") or not (found := _FLAG.fullmatch(word)):
        return word
    return found[1].replace("_", "-") + word[len(found[1]) :]


def _long(word: str) -> str:
    if level := re.fullmatch(r"-O=?(\d|\{.*)", word, re.DOTALL):
        return f"--optimization-level={level[1]}"
    found = _FLAG.fullmatch(word)
    return (
        SHORT_FLAGS[found[1]] + word[len(found[1]) :] if found and found[1] in SHORT_FLAGS else dashed(word)
    )


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return {"True": True, "False": False}.get(text, text)


def _joined(words: Sequence[str]) -> list[str]:
    """With each flag's dotted keys as one JSON object, on top of any that the flag was given whole."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = iter(words)
    for word in rest:
        if not (found := _FLAG.fullmatch(word)) or not found[2]:
            plain.append(word)
            continue
        flag, dotted, text = found.groups()
        if text is None and (text := next(rest, None)) is None:
            raise StartupError(f"{word} needs a value")
        if flag not in objects:
            objects[flag] = _whole_value(flag, words)
        *parents, key = dotted[1:].split(".")
        target = objects[flag]
        for parent in parents:
            if not isinstance(target := target.setdefault(parent, {}), dict):
                raise StartupError(f"{flag}{dotted} names a key inside {parent}, which is not an object")
        if key.endswith("+"):
            target[key[:-1]] = [*target.get(key[:-1], ()), *text.split(",")]
        else:
            target[key] = _json_or_text(text)
    return [*plain, *(f"{flag}={json.dumps(value)}" for flag, value in objects.items())]


def _whole_value(flag: str, words: Sequence[str]) -> dict[str, Any]:
    texts = _values_of(flag, words)
    if not isinstance(value := _json_or_text(texts[-1]) if texts else {}, dict):
        raise StartupError(f"{flag} has keys after dots, so its own value must be a JSON object")
    return value


def _values_of(flag: str, words: Sequence[str]) -> list[str]:
    return [
        following if word == flag else word.partition("=")[2]
        for word, following in zip(words, [*words[1:], ""], strict=True)
        if word.partition("=")[0] == flag
    ]


def _from_file(path: str, switches: Collection[str]) -> Iterator[str]:
    """A value is taken as it is written, since YAML would make 1.1 of the name 1.10."""
    try:
        content = Path(path).expanduser().read_bytes()
        typed = yaml.safe_load(content) or {}
        written = yaml.load(content, yaml.BaseLoader) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        mark = getattr(error, "problem_mark", None)  # Its own text quotes the line, which may hold a key.
        problem = f"line {mark.line + 1}: {getattr(error, 'problem', '')}" if mark else error
        raise StartupError(f"cannot read --config {path}: {problem}") from None
    if not isinstance(typed, dict):
        raise StartupError(f"--config {path} must map flags' names to their values, as in `port: 8000`")
    if "applications" in typed:
        raise StartupError(f"--config {path} is a Serve config.\nRun `serve run {path}`")
    for key, value in typed.items():
        flag = dashed("--" + str(key).lstrip("-"))
        text = written.get(key, str(value))
        if value is None:
            continue
        if flag in switches and (prefix := _SWITCHED.get(str(value).lower())) is not None:
            is_negated = flag.startswith("--no-")
            yield from [] if prefix and is_negated else [f"--{prefix}{flag[2:]}"]
        elif isinstance(value, dict):
            yield f"{flag}={json.dumps(value, default=str)}"
        elif isinstance(value, list):
            yield from [flag, *map(str, text)] if value else []
        else:
            yield f"{flag}={text}"


def plain_words(given: Sequence[str], switches: Collection[str]) -> list[str]:
    """`switches` are the flags that take no value. The command line wins over a --config file."""
    words = [_long(word) for word in given if word.strip()]  # A space after a backslash leaves a blank one.
    names_a_model = bool(words) and not words[0].startswith("-")
    stored = [
        word
        for path in _values_of("--config", words)
        for word in _from_file(path, switches)
        if not (names_a_model and word.startswith("--model="))
    ]
    return _joined([*words[:names_a_model], *stored, *words[names_a_model:]])
