"""Fetching, from the test's own server on loopback. `localhost` stands for a host that is not allowed."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest

from seriatim.cluster.media import urls
from tests.support.in_process import InProcess
from tests.support.pictures import link, picture, saved, showing
from tests.system.matrix import essence

ASK = {"seed": 1, "max_tokens": 4, "logprobs": True}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.headers["Host"].partition(":")[0])
        _, kind, rest = self.path.split("/", 2)
        if kind == "never":
            self.server.closing.wait()
            return
        self.send_response({"to": 302, "loop": 307, "missing": 404}.get(kind, 200))
        self.send_header("Location", unquote(rest) if kind == "to" else self.path)
        self.send_header("Content-Encoding", "gzip" if kind == "gzip" else "identity")
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(bytes(int(rest)) if kind == "zeros" else saved(picture()))

    def log_message(self, *arguments):
        pass


@pytest.fixture
def site():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked = []
        server.closing = threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture(scope="module")
def api(checkpoint):
    return InProcess(checkpoint("qwen2.5-vl"), max_model_len=512, allowed_media_domains=["127.0.0.1"])


@pytest.mark.parametrize("path", ["/a/b.png", "/to/%2Fa%2Fb.png"])
def test_a_fetched_image_gives_what_its_bytes_give(api, site, path):
    body = {**ASK, "messages": showing(link(site.url + path))}
    assert essence(api.ask(body)) == essence(api.ask({**ASK, "messages": showing(picture())}))
    assert api.render(body) == api.render({**ASK, "messages": showing(picture())})


def test_a_stored_response_keeps_the_image_and_not_its_url(api, site):
    content = [{"type": "input_image", "image_url": f"{site.url}/a/b.png", "detail": "auto"}]
    first = api.ask({"input": [{"role": "user", "content": content}], "max_output_tokens": 1})
    second = api.ask({"input": "Go on.", "previous_response_id": first["id"], "max_output_tokens": 1})
    assert second["usage"]["input_tokens"] > first["usage"]["input_tokens"] > 20
    assert len(site.asked) == 1


@pytest.mark.parametrize(
    ("url", "said", "num_asked"),
    [
        ("http://localhost:{port}/a/b", "is a URL on 'localhost'", 0),
        ("http://127.0.0.1@localhost:{port}/a/b", "is a URL on 'localhost'", 0),
        ("http://[::/a/b", "not valid", 0),
        ("{site}/to/http:%2F%2Flocalhost:{port}/a/b", "redirects to a URL on 'localhost'", 1),
        ("{site}/to/%2F%2Flocalhost:{port}/a/b", "redirects to a URL on 'localhost'", 1),
        ("{site}/to/file:%2F%2F/etc/hostname", "files are never read", 1),
        ("{site}/loop/", "redirects more than 5 times", 6),
        ("{site}/missing/", "answered 404", 1),
        ("{site}/gzip/", "compressed it", 1),
        ("{site}/zeros/100", "is not a PNG", 1),
        (f"{{site}}/zeros/{urls.MAX_IMAGE_BYTES + 1}", "past the limit", 1),
    ],
)
def test_only_allowed_hosts_are_asked_and_within_limits(api, site, url, said, num_asked):
    url = url.format(site=site.url, port=site.server_port)
    assert said in api.refusal({"messages": showing(link(url))})["message"]
    assert site.asked == ["127.0.0.1"] * num_asked


def test_a_silent_host_is_given_up(api, site, monkeypatch):
    monkeypatch.setattr(urls, "FETCH_TIMEOUT_S", 0.05)
    assert "within 0.05 s" in api.refusal({"messages": showing(link(f"{site.url}/never/"))})["message"]


def test_nothing_is_fetched_for_a_request_that_has_too_many_or_a_forbidden_one(api, site):
    allowed = link(f"{site.url}/a/b")
    for parts in ([allowed] * 33, [allowed, link("file:///a")]):
        api.refusal({"messages": showing(*parts)})
    assert site.asked == []
