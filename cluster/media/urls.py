"""Image URLs. One with http or https is fetched only from a host that the operator named."""

import asyncio
import base64
import binascii
from collections.abc import Collection, Mapping
from typing import Any
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from seriatim.cluster.protocol.errors import RequestError, bad_field

# Of all a request's images. In base64 that leaves 5 MiB of a body for its other fields.
MAX_IMAGE_BYTES = 20 << 20
FETCH_TIMEOUT_S = 10.0
MAX_REDIRECTS = 5
_REDIRECTS = (301, 302, 303, 307, 308)


def too_large(param: str) -> RequestError:
    return bad_field(param, f"takes the request's images past the limit of {MAX_IMAGE_BYTES} bytes")


def is_data_url(url: str) -> bool:
    return url[:5].lower() == "data:"


def from_base64(text: str | bytes, param: str) -> bytes:
    """Line breaks and missing padding are forgiven."""
    compact = b"".join((text.encode() if isinstance(text, str) else text).split())
    try:
        return base64.b64decode(compact + b"=" * (-len(compact) % 4), validate=True)
    except binascii.Error:
        raise bad_field(param, "is not valid base64") from None


def read_data_url(url: str, param: str) -> bytes:
    """The bytes tell the format, whatever type the URL names."""
    header, comma, payload = url.partition(",")
    if not comma or not header.lower().endswith(";base64"):
        raise bad_field(param, "must have the form data:image/png;base64,...")
    return from_base64(unquote_to_bytes(payload), param)


def as_data_url(data: bytes) -> str:
    return "data:;base64," + base64.b64encode(data).decode()


async def fetch_all(urls: Mapping[str, str], allowed_hosts: Collection[str]) -> list[bytes]:
    """The files at these URLs, which are keyed by their fields. Nothing is asked unless all are allowed."""
    targets = {param: _allowed(url, None, allowed_hosts, param) for param, url in urls.items()}
    options: dict[str, Any] = {"auto_decompress": False, "headers": {"Accept-Encoding": "identity"}}
    async with aiohttp.ClientSession(cookie_jar=aiohttp.DummyCookieJar(), **options) as session:
        fetcher = _Fetcher(session, allowed_hosts)
        tasks = [asyncio.create_task(fetcher.fetch(url, param)) for param, url in targets.items()]
        try:
            return [await task for task in tasks]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


def _allowed(link: str, origin: URL | None, hosts: Collection[str], param: str) -> URL:
    """What is checked is the very object that is then requested, so no two parsers can disagree."""
    verb = "redirects to" if origin else "is"
    try:
        url = origin.join(URL(link)) if origin else URL(link)
    except ValueError:
        raise bad_field(param, f"{verb} a URL that is not valid") from None
    if url.scheme not in ("http", "https"):
        problem = (
            "a URL that is not http or https" if origin else "not data:image/png;base64,... or an http(s) URL"
        )
        raise bad_field(param, f"{verb} {problem}; the server's files are never read")
    if (url.raw_host or "").lower() not in hosts:
        raise bad_field(
            param,
            f"{verb} a URL on {str(url.raw_host)[:200]!r}, which is not in the server's "
            "--allowed-media-domains; a data: URL always works",
        )
    return url


class _Fetcher:
    def __init__(self, session: aiohttp.ClientSession, hosts: Collection[str]) -> None:
        self._session = session
        self._hosts = hosts
        self._bytes_left = MAX_IMAGE_BYTES

    async def fetch(self, url: URL, param: str) -> bytes:
        try:
            async with asyncio.timeout(FETCH_TIMEOUT_S):
                for _ in range(MAX_REDIRECTS + 1):
                    async with self._session.get(url, allow_redirects=False) as response:
                        if response.status not in _REDIRECTS or "Location" not in response.headers:
                            return await self._read(response, param)
                        url = _allowed(response.headers["Location"], url, self._hosts, param)
        except TimeoutError:
            raise bad_field(param, f"could not be fetched within {FETCH_TIMEOUT_S:g} s") from None
        except (aiohttp.ClientError, ValueError) as error:
            raise bad_field(param, f"could not be fetched ({type(error).__name__})") from None
        raise bad_field(param, f"redirects more than {MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse, param: str) -> bytes:
        if response.status != 200:
            raise bad_field(param, f"could not be fetched: its server answered {response.status}")
        if response.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise bad_field(param, "could not be fetched: its server compressed it, though asked not to")
        if (response.content_length or 0) > self._bytes_left:
            raise too_large(param)
        body = bytearray()
        async for part in response.content.iter_any():
            self._bytes_left -= len(part)
            if self._bytes_left < 0:
                raise too_large(param)
            body += part
        return bytes(body)
