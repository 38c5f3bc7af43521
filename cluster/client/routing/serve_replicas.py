"""Calling one named replica of the Engine deployment, through Serve, which so keeps its load figures."""

from typing import Any

from ray import serve

# By application. Serve makes its router out of reach, and that router writes here.
_LISTED: dict[str, tuple[str, ...]] = {}


def note_listed(app_name: str, names: tuple[str, ...]) -> None:
    _LISTED[app_name] = names


class ServeReplicas:
    """The Engine deployment, through its Serve handle.

    The handle's router is a PinnedRouter. It exists from the handle's first call.
    """

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._app_name = serve.get_replica_context().app_name

    def names(self) -> tuple[str, ...]:
        return _LISTED.get(self._app_name, ())

    def call(self, name: str, method: str, *arguments: Any) -> Any:
        return getattr(self._handle, method).remote(*arguments, replica=name)
