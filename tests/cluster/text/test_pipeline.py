from hypothesis import given, settings
from hypothesis import strategies as st

from seriatim.cluster.text.pipeline import TextOptions, TextPipeline, join
from seriatim.cluster.text.vocabulary import Vocabulary
from seriatim.workers.protocol.sampling_params import SamplingParams
from seriatim.workers.protocol.scheduler_output import TokenRecord


def run(pieces, finish="length", params=None, **options):
    """Token i is pieces[i]."""
    pipeline = TextPipeline(0, Vocabulary(pieces), TextOptions(**options), params or SamplingParams(99))
    deltas = []
    for token in range(len(pieces)):
        if delta := pipeline.feed(TokenRecord(token, finish=finish if token == len(pieces) - 1 else None)):
            deltas.append(delta)
            if delta.finish_reason:
                break
    return deltas


def test_a_letter_sharing_a_token_with_part_of_a_character_comes_once():
    encoded = "B 山x𠮷y🦉z".encode()
    pieces = [encoded[:3], encoded[3:7], encoded[7:12], encoded[12:14], encoded[14:]]
    assert join(run(pieces)).text == "B 山x𠮷y🦉z"


def test_text_is_held_only_while_it_could_be_a_stop():
    deltas = run([b"one", b" t", b"wo", b" th", b"ree"], stop=(" tw!",))
    assert [delta.text for delta in deltas] == ["one", " two", " th", "ree"]


def test_a_stops_tokens_are_cut_with_its_text():
    pieces = [b"m", b"aple", b" cedar", b" birch", b"!"]
    cut = join(run(pieces, stop=("le cedar bi",)))
    assert (cut.text, len(cut.tokens), cut.finish_reason, cut.stop_reason) == (
        "map",
        2,
        "stop",
        "le cedar bi",
    )
    kept = join(run(pieces, stop=("le cedar bi",), include_stop=True))
    assert (kept.text, len(kept.tokens)) == ("maple cedar bi", 4)


def test_a_stop_in_the_last_allowed_token_is_a_stop_and_not_a_length():
    assert join(run([b"ab", b" ef"], stop=(" ef",))).finish_reason == "stop"


def test_stops_are_passed_over_until_min_tokens():
    assert join(run([b"a.", b"b.", b"c.", b"d"], params=SamplingParams(9, 2), stop=(".",))).text == "a.b.c"


def test_a_stop_cannot_cut_a_reply_below_min_tokens():
    assert join(run([b"Z"] * 12, params=SamplingParams(12, 5), stop=("ZZZZZ",))).text == "ZZZZZ"


def test_a_stop_token_is_counted_and_named_but_not_printed():
    params = SamplingParams(9, stop_token_ids=frozenset({1}))
    delta = join(run([b"a", b"b"], "stop", params))
    assert (delta.text, len(delta.tokens), delta.stop_reason) == ("a", 2, 1)
    assert join(run([b"a", b"b"], "stop", params, include_stop=True)).text == "ab"


@settings(max_examples=1500)
@given(
    pieces=st.lists(
        st.lists(st.sampled_from([b"a", b"b", b"\xe5", b"\xb1", b"\xff"]), max_size=4).map(b"".join),
        min_size=1,
    ),
    stops=st.lists(st.text("ab山\ufffd", min_size=1, max_size=4), max_size=3),
    include=st.booleans(),
)
def test_it_agrees_with_decoding_everything_and_then_cutting(pieces, stops, include):
    text = b"".join(pieces).decode(errors="replace")
    found = min(((text.find(s) + len(s), text.find(s)) for s in stops if s in text), default=None)
    deltas = run(pieces, stop=tuple(stops), include_stop=include)
    result = join(deltas)
    assert result.text == (text[: found[0 if include else 1]] if found else text)
    assert result.finish_reason == ("stop" if found else "length")
    assert [token.record.token_id for token in result.tokens] == list(range(len(result.tokens)))
    assert found or len(result.tokens) == len(pieces)
    for delta in deltas[:-1]:
        assert b"".join(token.piece for token in delta.tokens).decode(errors="replace") == delta.text
