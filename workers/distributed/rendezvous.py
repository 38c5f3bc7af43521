"""Where the ranks of one group swap addresses.

torch's TCPStore would open a port on every interface and make DNS queries. Ray's own store is there
already.
"""

import time
from collections.abc import Iterable
from datetime import timedelta

from ray.experimental import internal_kv
from torch._C._distributed_c10d import Store

_NAMESPACE = b"seriatim"
_POLL_S = 0.01


class RayStore(Store):
    """A torch store over Ray's key-value store."""

    def __init__(self, group: str, timeout_s: float) -> None:
        super().__init__()
        self._prefix = f"{group}/"
        self._timeout_s = timeout_s

    def set(self, key: str, value: str | bytes) -> None:
        internal_kv._internal_kv_put(self._prefix + key, value, namespace=_NAMESPACE)

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + self._timeout_s
        while (value := internal_kv._internal_kv_get(self._prefix + key, namespace=_NAMESPACE)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"another rank did not appear within {self._timeout_s:g} s")
            time.sleep(_POLL_S)
        return bytes(value)

    def wait(self, keys: Iterable[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self.get(key)

    def clear(self) -> None:
        internal_kv._internal_kv_del(self._prefix, del_by_prefix=True, namespace=_NAMESPACE)
