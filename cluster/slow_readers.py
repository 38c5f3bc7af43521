"""The proxy's hook, at the path that RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH is documented to name."""

from starlette.middleware import Middleware

from seriatim.cluster.runtime.proxy import tls, upgrades
from seriatim.cluster.runtime.proxy.guard import Guard
from seriatim.cluster.runtime.serve_internals import reuse_proxy_address


def middleware() -> list[Middleware]:
    """Serve calls it just before it starts its HTTP server."""
    reuse_proxy_address()
    upgrades.install()
    tls.install()
    return [Middleware(Guard, everywhere=True)]
