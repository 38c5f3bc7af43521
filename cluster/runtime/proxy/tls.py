"""The TLS options that Serve does not pass on to its HTTP server. They reach the proxy in a variable."""

import json
import os
import ssl
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from seriatim.cluster.runtime.log import logger

VARIABLE = "SERIATIM_PROXY_TLS"
_REFRESH_S = 1


@dataclass(frozen=True)
class Tls:
    """vLLM's --ssl-cert-reqs, --ssl-ciphers and --enable-ssl-refresh."""

    cert_reqs: int = 0
    ciphers: str | None = None
    refreshes: bool = False

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    def apply(self, context: ssl.SSLContext, certificate: str, key: str) -> None:
        context.verify_mode = ssl.VerifyMode(self.cert_reqs)
        if self.ciphers:
            context.set_ciphers(self.ciphers)
        if self.refreshes:
            threading.Thread(target=_refresh, args=(context, certificate, key), daemon=True).start()


def _refresh(context: ssl.SSLContext, certificate: str, key: str) -> None:
    """A pair that does not load, as while one file of it is new, leaves the last in use."""
    tried = None
    while True:
        try:
            contents = [Path(name).read_bytes() for name in (certificate, key)]
            if contents != tried:
                tried = contents
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
                context.load_cert_chain(certificate, key, password="")
        except ssl.SSLError as error:
            logger.warning("The new TLS certificate and key are not used: %s", error)
        except OSError:
            tried = None
        time.sleep(_REFRESH_S)


def install() -> None:
    """For the servers that this process starts from now on."""
    from uvicorn import config

    if VARIABLE not in os.environ:
        return
    tls = Tls(**json.loads(os.environ[VARIABLE]))
    create = config.create_ssl_context

    def create_with_options(**options: Any) -> ssl.SSLContext:
        context = create(**options)
        tls.apply(context, options["certfile"], options["keyfile"])
        return context

    vars(config)["create_ssl_context"] = create_with_options
