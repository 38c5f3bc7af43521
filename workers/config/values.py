"""Values from a config.json, checked as they are read."""

from collections.abc import Mapping
from typing import Any

from seriatim.workers.errors import StartupError

Config = Mapping[str, Any]
_LARGEST = 1e15


def number(config: Config, key: str) -> float:
    value = config.get(key)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value <= _LARGEST:
        raise StartupError(
            f"the model's config needs a positive number, up to {_LARGEST:g}, for {key}, not {value!r}"
        )
    return float(value)


def size(config: Config, key: str) -> int:
    if not (value := number(config, key)).is_integer():
        raise StartupError(f"the model's config needs a whole number for {key}, not {value}")
    if value >= 2**31:
        raise StartupError(f"the model's config needs a number below 2^31 for {key}, not {value:g}")
    return int(value)


def flag(config: Config, key: str) -> bool:
    if (value := config.get(key, False)) not in (True, False):
        raise StartupError(f"the model's config needs true or false for {key}, not {value!r}")
    return bool(value)


def listed(config: Config, key: str) -> list[Any]:
    if not isinstance(value := config.get(key, []), list):
        raise StartupError(f"the model's config needs a list for {key}, not {value!r}")
    return value


def section(config: Config, key: str) -> dict[str, Any]:
    """A nested object, less its nulls."""
    if not isinstance(value := config.get(key, {}), Mapping):
        raise StartupError(f"the model's config option {key} must be an object")
    return {name: each for name, each in value.items() if each is not None}
