"""A limit that API keys share."""

from collections import Counter


class Quota:
    """Half of it is set aside in equal parts, one for each key, and the rest goes to whoever comes first."""

    def __init__(self, limit: int, num_tenants: int) -> None:
        self.limit = limit
        self._own = limit // (2 * num_tenants) if num_tenants > 1 else 0
        self._shared = limit - self._own * num_tenants
        self._used: Counter[str] = Counter()

    @property
    def used(self) -> int:
        return self._used.total()

    def has_room(self, tenant: str, amount: int = 1) -> bool:
        wanted = self._used + Counter({tenant: amount})
        return (
            wanted[tenant] <= self._own or sum(max(0, n - self._own) for n in wanted.values()) <= self._shared
        )

    def add(self, tenant: str, amount: int = 1) -> None:
        """A negative amount gives it back."""
        self._used[tenant] += amount
