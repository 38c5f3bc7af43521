"""Loads the adapters that calls name, and unloads those that have not been used for long."""

import hashlib
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.offline.params import LoRARequest
from seriatim.cluster.offline.session import Session


class Adapters:
    """The adapters of one model's `LoRARequest`s. Any thread may use it."""

    def __init__(self, session: Session, settings: Settings) -> None:
        self._session = session
        self._settings = settings
        self._lock = threading.Lock()
        self._loaded: dict[str, None] = {}  # Their served names, least recently used first.
        self._users = Counter[str]()

    @contextmanager
    def held(self, requests: Iterable[LoRARequest | None]) -> Iterator[dict[LoRARequest | None, str | None]]:
        """Gives the `model` by which a request chooses each. It raises RequestError for one that is unfit."""
        names = {each: None if each is None else self._served_name(each) for each in dict.fromkeys(requests)}
        own = {str(name): request for request, name in names.items() if request and request.lora_path}
        try:
            with self._lock:
                self._users.update(own.keys())
                for name, request in own.items():
                    self._load(name, request)
                idle = [name for name in self._loaded if not self._users[name]]
                for name in idle[: max(0, len(self._loaded) - self._settings.num_host_adapters)]:
                    del self._loaded[name]
                    self._session.call("unload_lora_adapter", {"lora_name": name})
            yield names
        finally:
            with self._lock:
                self._users -= Counter(own.keys())

    def _served_name(self, request: LoRARequest) -> str:
        """Programs use one name for many adapters, so the id and the path count too."""
        if not isinstance(request, LoRARequest):
            raise TypeError("lora_request must be seriatim's LoRARequest, or a list of them")
        if not self._settings.enable_lora:
            raise ValueError("lora_request needs LLM(..., enable_lora=True)")
        if not request.lora_path:  # It is one of `lora_modules`.
            return request.lora_name
        digest = hashlib.sha256(repr((request.lora_int_id, _source_of(request))).encode()).hexdigest()
        return f"{request.lora_name}-{digest[:12]}"

    def _load(self, name: str, request: LoRARequest) -> None:
        if request.load_inplace or name not in self._loaded:
            body = {"lora_name": name, "lora_path": _source_of(request), "load_inplace": True}
            self._session.call("load_lora_adapter", body)
        self._loaded.pop(name, None)
        self._loaded[name] = None


def _source_of(request: LoRARequest) -> str:
    """A hub name, or a folder's whole path, since Ray's processes have another working folder."""
    path = Path(request.lora_path).expanduser()
    return str(path.absolute()) if path.exists() else str(request.lora_path)
