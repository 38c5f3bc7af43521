"""Images, generate and render on real actors."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from ray import serve

from seriatim.cluster import GenerateRequest, GenerateResponse, RequestError
from tests.support.client import CHAT, collect
from tests.support.in_process import InProcess
from tests.support.on_ray import ROOT, App, descendants, is_gone, wait_until
from tests.support.pictures import picture, saved, showing
from tests.system import matrix

LAYOUT = matrix.RAY_LAYOUTS["2 ranks, preemption"]
ASK = {"seed": 1, "max_tokens": 4, "logprobs": True}
TEXT = {"prompt": "The tide", "seed": 1, "max_tokens": 8}


@pytest.fixture(scope="module")
def plain(checkpoint):
    return InProcess(checkpoint("qwen2.5-vl"), **matrix.SHARED, **matrix.PLAIN)


@pytest.fixture(scope="module")
def app(cluster, checkpoint):
    """Its image cache holds about two of the matrix's images, so they are evicted and wait for room."""
    with App(
        cluster, "images", checkpoint("qwen2.5-vl"), image_cache_bytes=12_000, **matrix.SHARED, **LAYOUT
    ) as app:
        yield app


@pytest.mark.long
def test_images_join_the_matrix(app, plain):
    matrix.check(app, matrix.alone(plain, matrix.IMAGE_REQUESTS), LAYOUT, matrix.IMAGE_REQUESTS)


def test_an_image_is_encoded_once_for_all_its_choices_and_requests(app):
    before = app.status().num_images_encoded
    rendered = app.render({**ASK, "messages": showing(picture(30)), "n": 8})
    for reply in app.ask_together([rendered] * 3, stream=True):
        assert [choice["index"] for choice in reply["choices"] if choice["finish_reason"]] == list(range(8))
    assert app.status().num_images_encoded == before + 1


def test_the_handle_renders_and_generates_as_http_does(app):
    body = {**ASK, "messages": showing(picture(31), "What?"), "n": 2, "prompt_logprobs": 1, "stop": "e"}
    expected = matrix.essence(app.ask(app.render(body)))
    request = app.handle.render_chat.remote(body).result()
    reply = app.handle.generate.remote(request).result()
    assert (type(request), type(reply)) == (GenerateRequest, GenerateResponse)
    assert matrix.essence(reply.model_dump(exclude_unset=True)) == expected

    parts = dict(request) | {"stream_options": {"include_usage": True}}  # A dict that holds models.
    chunks = app.handle.options(stream=True).generate_stream.remote(parts)
    assert matrix.essence(collect(chunk.model_dump(exclude_unset=True) for chunk in chunks)) == expected
    requests = app.handle.render_completions.remote({"prompt": [[5, 6], [7]]}).result()
    assert [each.token_ids for each in requests] == [[5, 6], [7]]
    with pytest.raises(RequestError, match=r"sampling_params\.beams"):
        app.handle.generate.remote({"token_ids": [5], "sampling_params": {"beams": 2}}).result()


def test_the_manuals_rollout(app, capsys, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "generate.md").read_text(), re.DOTALL)
    monkeypatch.setattr(serve, "get_app_handle", lambda name, find=serve.get_app_handle: find(app.name))
    exec(code, {})
    assert re.findall(r"^(\d) (?:stop|length) -\d", capsys.readouterr().out, re.MULTILINE) == list("0123")


@pytest.mark.parametrize("stream", [False, True])
def test_an_image_that_is_damaged_past_its_header_is_a_400(app, stream):
    error = app.refusal({"messages": showing(picture(32), saved(picture(33))[:-60]), "stream": stream})
    assert error["param"] == "messages[0].content[1].image_url.url" and "damaged" in error["message"]


def test_a_stuck_encoder_holds_up_only_new_images_and_a_dead_one_comes_back(app, plain):
    known, new = ({**ASK, "messages": showing(picture(seed))} for seed in (34, 35))
    app.ask(known)
    before = app.status().num_images_encoded
    (stuck,) = descendants("ray::ImageEncoder")
    stuck.suspend()
    with ThreadPoolExecutor(1) as pool:
        try:
            waiting = pool.submit(app.ask, new)
            wait_until(lambda: app.status().num_images_encoded > before, "the image is with the encoder")
            for body in (TEXT, known):
                assert matrix.essence(app.ask(body)) == matrix.essence(plain.ask(body))
            assert not waiting.done() and app.get("/health").status_code == 200
        finally:
            stuck.kill()
        assert matrix.essence(waiting.result()) == matrix.essence(plain.ask(new))


@pytest.mark.long
def test_an_encoder_that_overruns_is_restarted(cluster, checkpoint, plain):
    body = {**ASK, "messages": showing(picture())}
    others = set(descendants("ray::ImageEncoder"))
    with App(cluster, "overrun", checkpoint("qwen2.5-vl"), image_timeout_s=20, **matrix.SHARED) as app:
        (stuck,) = set(descendants("ray::ImageEncoder")) - others
        stuck.suspend()
        for seed in range(1, 6):  # Each client gives up long before the limit, and another takes its place.
            with contextlib.suppress(httpx.ReadTimeout):
                response = app.request("POST", CHAT, json={"messages": showing(picture(seed))}, timeout=8)
                break
        assert response.status_code == 503 and "within image_timeout_s, 20 s" in response.text
        assert matrix.essence(app.ask(body)) == matrix.essence(plain.ask(body))
        assert is_gone(stuck)
