"""The proxy's hook, at the path that RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH is documented to name."""

from starlette.middleware import Middleware

from seriatim.cluster.proxy import tls, upgrades
from seriatim.cluster.proxy.headers import TextHeaders
from seriatim.cluster.proxy.slow_readers import SlowReaders


def middleware() -> list[Middleware]:
    """Serve calls it just before it starts its HTTP server."""
    upgrades.install()
    tls.install()
    return [Middleware(SlowReaders), Middleware(TextHeaders)]
