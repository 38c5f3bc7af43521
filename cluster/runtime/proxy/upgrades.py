"""Answers a request that offers to switch protocols as the plain request that it also is.

Java's HttpClient offers HTTP/2 with every POST. Uvicorn declines, but its parser has by then stopped at the
headers, so the body is lost.
"""

from typing import Any

import httptools
from uvicorn.protocols.http import auto
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class DecliningProtocol(HttpToolsProtocol):
    """uvicorn's HTTP protocol, with upgrades declined.

    It parses such a request again without its Upgrade header. A WebSocket is left to uvicorn.
    """

    def _should_upgrade(self) -> bool:
        """While it is true, uvicorn starts no request."""
        return self._get_upgrade() is not None and self.scope["method"] != "CONNECT"

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data:
            data = self._feed(data)

    def _feed(self, data: bytes) -> bytes:
        """Returns what has to be parsed again."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as upgrade:
            if super()._should_upgrade():
                self.handle_websocket_upgrade()
            elif self._should_upgrade():
                head = self._head_without_upgrade()
                self.parser = httptools.HttpRequestParser(self)
                return head + data[upgrade.args[0] :]
        return b""

    def _head_without_upgrade(self) -> bytes:
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([*lines, b"", b""])


def decline_upgrades(config: Any) -> None:
    """For the connections that a running server accepts from now on."""
    if config.http_protocol_class is HttpToolsProtocol:
        config.http_protocol_class = DecliningProtocol


def install() -> None:
    """For the servers that this process starts from now on."""
    if auto.AutoHTTPProtocol is HttpToolsProtocol:
        auto.AutoHTTPProtocol = DecliningProtocol
