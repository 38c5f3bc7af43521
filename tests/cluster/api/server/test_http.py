"""What HTTP allows a client to do: encodings, methods, paths and pages of other origins."""

import gzip
import json
import zlib
from importlib.metadata import version

import pytest

from seriatim.cluster.api.inputs.parsing import MAX_BODY_BYTES
from tests.support.client import CHAT, COMPLETIONS, user
from tests.support.in_process import InProcess, ScriptedSource

TEXT = json.dumps({"prompt": "Grüße"}, ensure_ascii=False)
PAGE = "https://app.example"


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (gzip.compress(TEXT.encode()), {"Content-Encoding": "GZIP"}),
        (zlib.compress(TEXT.encode()), {"Content-Encoding": "deflate"}),
        (TEXT.encode("latin-1"), {"Content-Type": "application/json; charset=ISO-8859-1"}),
        (TEXT.encode("utf-8-sig"), {"Content-Type": "text/plain"}),
        (TEXT.encode("utf-16"), {"Content-Type": 'application/json; charset="utf-16"'}),
    ],
    ids=["gzip", "deflate", "Latin-1", "a byte order mark", "UTF-16"],
)
def test_a_body_in_another_encoding_is_the_same_body(scripted, content, headers):
    reply = scripted.request("POST", "/tokenize", content=content, headers=headers)
    assert reply.json() == scripted.post({"prompt": "Grüße"}, "/tokenize").json()


@pytest.mark.parametrize(
    ("content", "headers", "status", "code"),
    [
        (b"{}", {"Content-Encoding": "br"}, 415, "unsupported_media_type"),
        (b"{}", {"Content-Type": "application/json; charset=rot13"}, 415, "unsupported_media_type"),
        (b"{}", {"Content-Encoding": "gzip"}, 400, "invalid_json"),
        (gzip.compress(b" " * (MAX_BODY_BYTES + 1), 1), {"Content-Encoding": "gzip"}, 413, None),
    ],
    ids=["brotli", "no charset", "not gzip", "too large once inflated"],
)
def test_an_encoding_that_cannot_be_read_is_named(scripted, content, headers, status, code):
    reply = scripted.request("POST", COMPLETIONS, content=content, headers=headers)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, code)


def test_head_and_spare_slashes_reach_the_route(scripted):
    assert scripted.request("HEAD", "/health").status_code == 200
    assert scripted.get("/v1//models/").json() == scripted.get("/v1/models").json()


def test_version_ping_and_load(scripted):
    assert scripted.get("/version").json() == {"version": version("seriatim")}
    assert scripted.get("/load").json() == {"server_load": 0}
    assert scripted.request("POST", "/ping").status_code == scripted.get("/ping").status_code == 200


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "code"),
    [
        ("POST", CHAT, {}, 400, "missing_required_parameter"),
        ("POST", CHAT, {"messages": 5}, 400, "invalid_type"),
        ("POST", CHAT, {"messages": user("a"), "top_p": 7}, 400, "invalid_value"),
        ("POST", CHAT, {"messages": user("a" * 9000)}, 400, "context_length_exceeded"),
        ("POST", CHAT, {"messages": user("a"), "model": "other"}, 404, "model_not_found"),
        ("POST", "/chat/completions", {}, 404, "unknown_url"),
        ("GET", CHAT, None, 405, "method_not_allowed"),
    ],
)
def test_errors_have_openais_type_and_code(scripted, method, path, body, status, code):
    reply = scripted.request(method, path, json=body)
    error = reply.json()["error"]
    assert (reply.status_code, error["type"], error["code"]) == (status, "invalid_request_error", code)


def preflight(api, origin):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    return api.request("OPTIONS", CHAT, headers={"Origin": origin, **asked})


def test_no_page_may_call_by_default(scripted):
    for reply in (preflight(scripted, PAGE), scripted.request("GET", "/v1/models", headers={"Origin": PAGE})):
        assert "access-control-allow-origin" not in reply.headers


def test_a_listed_origin_may_call_and_can_read_a_refusal(tiny):
    api = InProcess(tiny, ScriptedSource(), allowed_origins=[PAGE], api_key="key")
    allowed = preflight(api, PAGE)
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert "access-control-allow-origin" not in preflight(api, "https://other.example").headers
    refused = api.request("POST", CHAT, headers={"Origin": PAGE})
    assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, PAGE)
