"""A stream that is cut anywhere goes on, at another replica, from the id of its last event."""

import json
import random
import re

import pytest

from seriatim.cluster.api.common.event_ids import StreamCursor, context_for
from seriatim.cluster.api.inputs import context
from tests.support.client import collected, user
from tests.support.in_process import InProcess
from tests.support.responses import RESPONSES, events_in
from tests.support.resuming import as_response, blocks_of, id_of, stream_after
from tests.system import matrix

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
BODY = {"prompt": "The tide", "max_tokens": 8, "ignore_eos": True, **STREAMED}


@pytest.fixture(scope="module")
def other(tiny):
    """It interleaves choices in another way."""
    return InProcess(tiny, max_model_len=512, max_num_seqs=2, max_decode_steps=3)


def without_seed(body):
    if "sampling_params" in body:
        return body | {"sampling_params": without_seed(body["sampling_params"])}
    return body | {"seed": None}


def by_choice(blocks):
    """Each choice's events, byte for byte but for their ids and the time at which a response ended."""
    texts = [re.sub(r'"completed_at":\d+', "", block.partition("data: ")[2]) for block in blocks]
    return sorted(texts, key=lambda text: re.findall(r'"choices":\[\{"index":(\d+)', text))


@pytest.mark.parametrize("name", matrix.REQUESTS)
def test_every_request_with_no_seed_is_resumed_with_no_byte_repeated_or_missing(api, other, name):
    body = without_seed(matrix.REQUESTS[name]) | STREAMED
    whole = blocks_of(stream_after(api, body))
    numbered = [block for block in whole if id_of(block)]
    assert [block for block in whole if block not in numbered] == ["data: [DONE]"] * ("input" not in body)
    assert len(set(map(id_of, numbered))) == len(numbered)

    received = numbered[: random.Random(name).randint(1, len(numbered))]
    rest = blocks_of(stream_after(other, body, received[-1]))
    if len(rest) > 3:  # It is cut again.
        received += rest[:2]
        rest = blocks_of(stream_after(api, body, received[-1]))
    cache = re.compile(r'"cached_tokens":\d+') if isinstance(body.get("prompt"), list) else re.compile("^$")
    resumed, expected = (
        [cache.sub("", text) for text in by_choice(each)] for each in (received + rest, whole)
    )
    assert resumed == expected
    assert collected(as_response(body, received + rest))


def test_after_the_last_event_only_the_end_is_left(api):
    *_, last, done = blocks_of(stream_after(api, BODY))
    assert blocks_of(stream_after(api, BODY, last)) == [done]


def test_a_resumed_chat_keeps_its_date_past_midnight(api, monkeypatch):
    body = {"messages": user("Go."), "max_tokens": 4, "ignore_eos": True, **STREAMED}
    with monkeypatch.context() as earlier:
        earlier.setattr(context.time, "time", lambda: 86399)
        first, *rest = blocks_of(stream_after(api, body))
    assert '"template_date":"1970-01-01"' in rest[0]
    assert blocks_of(stream_after(api, body, first)) == rest


@pytest.mark.parametrize(
    "change",
    [{"prompt": "The sea"}, {"temperature": 0.5}, {"n": 2}, {"stop": "x"}, {"stream_options": None}],
    ids=str,
)
def test_a_changed_request_is_refused(api, change):
    refusal = stream_after(api, BODY | change, blocks_of(stream_after(api, BODY))[2])
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "request_changed")


def test_the_spelling_of_a_body_and_its_urgency_are_no_change(api):
    blocks = blocks_of(stream_after(api, BODY))
    respelt = dict(reversed(BODY.items())) | {"top_p": None, "priority": -1, "deadline_s": 600}
    assert blocks_of(stream_after(api, respelt, blocks[2])) == blocks[3:]


def test_another_fingerprint_is_refused(api, tiny):
    changed = InProcess(tiny, max_model_len=512, dtype="float32")
    refusal = stream_after(changed, BODY, blocks_of(stream_after(api, BODY))[2])
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (409, "fingerprint_changed")


def test_an_id_that_is_not_ours_and_a_request_that_is_no_stream_are_named(api):
    block = blocks_of(stream_after(api, BODY))[2]
    wrong = [
        "id: 7",
        f"id: {id_of(block)[:-4]}",
        f"id: B{id_of(block)[1:]}",
        f"id: {id_of(block)}" + ".0*99" * 20,
    ]
    whole = BODY | {"stream": False, "stream_options": None}
    for refusal in [*(stream_after(api, BODY, each) for each in wrong), stream_after(api, whole, block)]:
        assert refusal.status_code in (400, 409)
        assert refusal.json()["error"]["param"] == "Last-Event-ID"


def test_a_resumed_response_is_stored_once_under_its_first_id(api):
    body = {"input": "Go.", "max_output_tokens": 6, "stream": True}
    first, *_ = blocks_of(stream_after(api, body))
    final = events_in(stream_after(api, body, first))[-1]["response"]
    assert final["id"] in first
    assert api.get(f"{RESPONSES}/{final['id']}").json() == final
    assert api.store._ended_bytes.total() == sum(entry.size for entry in api.store._ended.values())


def test_ids_can_be_turned_off_for_a_client_that_cannot_skip_them(tiny):
    blocks = blocks_of(stream_after(InProcess(tiny, enable_event_ids=False), BODY))
    assert all(json.loads(block.removeprefix("data: ")) for block in blocks[:-1])


def test_an_id_stays_short_with_a_thousand_choices_and_says_what_each_has():
    cursor = StreamCursor(context_for("", None), b"digest", 1024)
    cursor.begin("fp")
    for choice in [*range(256), *range(256), *range(100)]:
        last = cursor.advance(choice, is_last=choice == 7) or ""
    assert len(last) < 160
    assert context_for("", last).resumed.counts == (*[3] * 7, None, *[3] * 92, *[2] * 156, *[0] * 768)
