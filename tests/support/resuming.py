"""A client that resumes a stream with Last-Event-ID, as a browser would."""

import contextlib
import json
import re

import httpx

from tests.support.client import route_of
from tests.support.comments import without_comments
from tests.support.on_ray import wait_until


def blocks_of(response):
    assert response.status_code == 200, response.text
    return without_comments(response.text).split("\n\n")[:-1]


def id_of(block):
    return found[1] if (found := re.search(r"^id: (.+)", block, re.MULTILINE)) else None


def stream_after(client, body, block=None, **headers):
    """The reply to a client whose last event was that one."""
    headers |= {"Last-Event-ID": id_of(block)} if block else {}
    return client.request("POST", route_of(body), content=json.dumps(body), headers=headers)


def as_response(body, blocks):
    """As if they had all come on one connection."""
    request = httpx.Request("POST", f"http://resumed{route_of(body)}")
    text = "".join(f"{block}\n\n" for block in blocks)
    return httpx.Response(200, headers={"content-type": "text/event-stream"}, text=text, request=request)


def read_through(client, body, harm):
    """All of a stream's events. `harm` is done after a few of them, and has to cut the connection."""
    blocks = []

    def read():
        headers = (client.headers or {}) | ({"Last-Event-ID": id_of(blocks[-1])} if blocks else {})
        options = {"json": body, "headers": headers, "trust_env": False, "timeout": 120}
        with contextlib.suppress(httpx.TransportError), httpx.stream("POST", url, **options) as response:
            text = ""
            for part in response.iter_text() if response.status_code == 200 else ():
                *whole, text = (text + part).split("\n\n")
                was_early = len(blocks) < 5
                blocks.extend(whole)
                if was_early and len(blocks) >= 5:
                    harm()
        return blocks[-1:] == ["data: [DONE]"]

    url = client.url + route_of(body)
    assert not read(), "the stream was over before the harm was done"
    wait_until(read, "the stream has been resumed and has ended", 50)  # TIME-WAIT is 60 s.
    return blocks
