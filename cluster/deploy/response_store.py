"""The ResponseStore deployment. It is no ingress replica's child, so it outlives them all."""

from seriatim.cluster.api.responses.store import Store
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.runtime.serve_internals import keep_replica_on_loopback


class ResponseStore(Store):
    """A Serve replica round a `Store`."""

    def __init__(self, settings: Settings) -> None:
        keep_replica_on_loopback()
        super().__init__(settings.response_store_bytes, settings.response_store_ttl_s)

    async def check_health(self) -> None:
        """Serve calls it every few seconds, so what has expired goes even when nobody asks."""
        self.tidy()
