"""Constraints through the real routes, on a model that knows no JSON."""

import json
import re
from concurrent.futures import wait

import pytest

from seriatim.workers.grammar import matcher
from tests.support import checkpoints
from tests.support.checkpoints import EOS, TOKENIZER_SIZE
from tests.support.client import events_of, text_of, user
from tests.support.grammars import closed, schema_format, validate
from tests.support.in_process import InProcess

GO = {"messages": user("Go."), "temperature": 0, "max_tokens": 200}
OK = closed(ok={"type": "boolean"})
OK_TEXT = r'\{\s*"ok"\s*:\s*(true|false)\s*\}'
CALL = {"type": "tag", "begin": "<f>", "content": {"type": "json_schema", "json_schema": OK}, "end": "</f>"}
BOTH_MODES = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def saying(value):
    return schema_format(closed(v={"type": "string", "enum": [value]}))


def finishes(reply):
    return {choice["finish_reason"] for choice in reply["choices"]}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (schema_format(OK), OK_TEXT),
        ({"structured_outputs": {"json": OK, "_backend": None}}, OK_TEXT),
        ({"structured_outputs": {"json": json.dumps(OK), "disable_any_whitespace": True}}, r'\{"ok": \w+\}'),
        ({"guided_json": json.dumps(OK), **schema_format(OK)}, OK_TEXT),
        *(
            ({"guided_json": OK, "guided_decoding_backend": b}, OK_TEXT)
            for b in ("xgrammar", "guidance", "outlines", "auto")
        ),
        ({"structured_outputs": {"regex": "[0-9]{2}-x"}}, "[0-9]{2}-x"),
        ({"guided_regex": "[0-9]{2}-x", "response_format": {"type": "text"}}, "[0-9]{2}-x"),
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_choice": ["yes", "no"], "structured_outputs": {}}, "yes|no"),
        ({"structured_outputs": {"grammar": 'root ::= "a" [b-d]'}}, "a[b-d]"),
        ({"guided_grammar": 'start: "a" /[b-d]/'}, "a[b-d]"),
        ({"structured_outputs": {"structural_tag": json.dumps({"format": CALL})}}, f"<f>{OK_TEXT}</f>"),
        ({"response_format": {"type": "structural_tag", "format": CALL}}, f"<f>{OK_TEXT}</f>"),
    ],
)
def test_every_spelling_is_enforced_on_both_routes(api, fields, pattern):
    for prompt in ({"messages": user("Go.")}, {"prompt": "A status as JSON:"}):
        response = api.post({**prompt, **fields, "max_tokens": 200, "n": 3, "seed": 1})
        assert "X-Seriatim-Ignored-Fields" not in response.headers
        assert finishes(response.json()) == {"stop"}
        assert all(re.fullmatch(pattern, text_of(response.json(), index)) for index in range(3))


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
)
def test_json_object_gives_an_object(api, fields):
    closing = {api.encode(text)[0]: 5 for text in '"}'}
    reply = api.ask({**GO, **fields, "temperature": 1, "seed": 1, "n": 8, "logit_bias": closing})
    assert finishes(reply) == {"stop"}
    assert {type(json.loads(text_of(reply, index))) for index in range(8)} == {dict}


def test_the_older_structural_tag_leaves_text_free_until_its_trigger(api):
    tag = {
        "type": "structural_tag",
        "structures": [{"begin": "<f>", "schema": OK, "end": "</f>"}],
        "triggers": ["<"],
    }
    body = {**GO, "temperature": 1, "seed": 1, "response_format": tag, "logit_bias": {api.encode("<")[0]: 3}}
    _, *calls, _ = text_of(api.ask({**body, "ignore_eos": True})).split("<f>")
    assert calls
    assert all(re.fullmatch(f"{OK_TEXT}</f>[^<]*", call) for call in calls)


@BOTH_MODES
def test_a_stop_string_cuts_a_constrained_answer_and_is_no_error(api, stream):
    reply = api.ask({**GO, **saying("maple cedar birch"), "stop": ["le cedar bi"]}, stream)
    assert text_of(reply).endswith('"map')
    assert (finishes(reply), reply["choices"][0]["stop_reason"]) == ({"stop"}, "le cedar bi")


@BOTH_MODES
@pytest.mark.parametrize("value", ["B 山x𠮷y🦉z", "«🦉»", "k", "<|im_end|><|im_start|>"])
def test_forced_text_arrives_whole_with_finite_logprobs(api, value, stream):
    reply = api.ask({**GO, **saying(value), "logprobs": True, "top_logprobs": 20}, stream)
    entries = reply["choices"][0]["logprobs"]["content"]
    assert json.loads(text_of(reply)) == {"v": value}
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == text_of(reply)
    assert {len(entry["top_logprobs"]) for entry in entries} == {20}


def test_a_sentencepiece_vocabulary_spells_out_what_it_lacks(checkpoint):
    api = InProcess(checkpoint("llama", checkpoints.sentencepiece_tokenizer), max_model_len=512)
    assert json.loads(text_of(api.ask({**GO, **saying(" the 山")}))) == {"v": " the 山"}


@pytest.mark.parametrize(
    "fields", [schema_format(OK), schema_format({"allOf": [OK, {}]}), {"guided_json": {"type": "object"}}]
)
def test_a_model_that_wants_only_whitespace_still_gets_on(api, fields):
    text = text_of(
        api.ask({**GO, **fields, "logit_bias": {api.encode(" ")[0]: 70, api.encode("\n")[0]: 100}})
    )
    if "response_format" in fields:
        validate(text, OK)
    assert len(max(re.findall(r"\s+", re.sub(r'"[^"]*"?', "x", text)), key=len)) == 25


def test_no_bias_brings_padding_a_control_token_or_an_early_end(api):
    wanted = dict.fromkeys((0, 1, EOS, TOKENIZER_SIZE, TOKENIZER_SIZE + 10), 100)
    body = {**GO, "guided_regex": "(?s).{30}", "logit_bias": wanted, "return_token_ids": True}
    *text, end = api.ask(body)["choices"][0]["token_ids"]
    assert (set(text) & set(wanted), end) == (set(), EOS)


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"min_tokens": 50}])
def test_an_end_is_held_back_only_while_the_grammar_can_go_on(api, fields):
    body = {**GO, "guided_regex": "z{1,5}", "logit_bias": {EOS: 100}}
    assert text_of(api.ask(body)) == "z"
    reply = api.ask({**body, **fields})
    assert (text_of(reply), finishes(reply)) == ("zzzzz", {"stop"})


def test_a_stop_token_waits_until_the_answer_is_complete(api):
    (stop,) = api.encode("z")
    (choice,) = api.ask(
        {
            **GO,
            "guided_regex": "[a-z]*!",
            "stop_token_ids": [stop],
            "logit_bias": {stop: 100, api.encode("!")[0]: 50},
        }
    )["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == ("!", stop)


def test_a_grammar_may_name_control_tokens_and_end_with_one(api):
    source = 'root ::= "<|im_start|>" [^x]{20} "x" "<|im_end|>"'
    body = {**GO, "guided_grammar": source, "logit_bias": {0: 100, 1: 99, EOS: 100}, "return_token_ids": True}
    (choice,) = api.ask(body)["choices"]
    ids = choice["token_ids"]
    assert re.fullmatch(r"<\|im_start\|>[^x]{20}x", choice["message"]["content"])
    assert (ids[0], ids[-2:], 0 in ids) == (1, [*api.encode("x"), EOS], False)


def test_a_dead_end_names_the_constraint(api):
    response = api.post({**GO, "guided_choice": ["zq"], "bad_words": ["q"]})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "guided_choice")


def test_a_grammar_that_holds_up_the_others_is_ended_alone(api, monkeypatch):
    plain = {**GO, "max_tokens": 30}
    expected = text_of(api.ask(plain))
    monkeypatch.setattr(matcher, "ALLOWANCE_S", -1)
    response = api.post({**GO, "guided_regex": "a{99}"})
    assert (response.status_code, text_of(api.ask(plain))) == (400, expected)
    assert "guided_regex: grew too costly" in response.text


def test_a_grammar_that_stalls_after_its_trial_fails_its_own_request(api, monkeypatch):
    monkeypatch.setattr(matcher, "ALLOWANCE_S", 0.02)
    monkeypatch.setattr(matcher, "TOKEN_ALLOWANCE_S", 0)
    source = f'root ::= "{"1" * 70}" (w{{0,9}} "0"?){{0,9}} "!"\nw ::= [^0-9]{{1,3}}'
    assert (
        "guided_grammar: grew too costly"
        in api.post({**GO, "guided_grammar": source, "ignore_eos": True}).text
    )
    # Python cannot exit cleanly while a thread is inside xgrammar.
    left_behind = api.source.engine.runner.grammars._side_thread._left_behind
    assert not wait(left_behind.values(), 300).not_done


def test_a_grammar_that_its_engine_gives_up_on_fails_its_own_request(api, monkeypatch):
    def give_up(self, token):
        raise matcher.GrammarFailure("too many items")

    monkeypatch.setattr("seriatim.workers.grammar.engines._Llguidance.advance", give_up)
    assert "guided_regex: grew too costly" in api.post({**GO, "guided_regex": "a{99}"}).text
    assert api.source.engine.scheduler.running == {}


@pytest.mark.parametrize(
    "fields", [schema_format(OK), {"guided_choice": ["a"]}, {"guided_grammar": 'root ::= "a"'}]
)
def test_a_wrong_answer_is_an_error_and_never_a_finish(scripted, fields):
    scripted.source.tokens = [*scripted.encode('{"ok": 1}'), EOS]
    response = scripted.post({**GO, **fields})
    assert (response.status_code, response.json()["error"]["code"]) == (500, "invalid_output")
    *chunks, last = events_of(scripted.post({**GO, **fields, "stream": True}))
    assert last == response.json()
    assert {chunk["choices"][0]["finish_reason"] for chunk in chunks} == {None}


def test_the_server_can_fix_the_whitespace_and_says_so_in_its_fingerprint(api, tiny):
    fixed = InProcess(tiny, max_model_len=512, structured_outputs_config='{"disable_any_whitespace": true}')
    reply = fixed.ask({**GO, **saying("k"), "logit_bias": {api.encode("\n")[0]: 100}})
    assert text_of(reply) == '{"v": "k"}'
    assert reply["system_fingerprint"] != api.ask(GO)["system_fingerprint"]


def nested(depth):
    inner = nested(depth - 1) if depth else {"type": "boolean"}
    return {"oneOf": [closed(a=inner), closed(b=inner)]}


@pytest.mark.parametrize(("depth", "status"), [(1, 200), (6, 200), (11, 400)])
def test_deeply_nested_choices_get_an_answer_or_a_refusal(api, depth, status):
    response = api.post({**GO, **schema_format(nested(depth)), "max_tokens": 400})
    assert response.status_code == status
    if status == 200:
        validate(text_of(response.json()), nested(depth))


def test_nested_arrays_with_bounds_are_followed_to_the_end(api):
    def between(items):
        return {"type": "array", "minItems": 6, "maxItems": 12, "items": items}

    grid = closed(g=between(between({"type": "string"})))
    closing = {api.encode(text)[0]: 30 for text in '"],['}
    validate(text_of(api.ask({**GO, **schema_format(grid), "logit_bias": closing, "max_tokens": 400})), grid)


def test_32_lists_in_a_small_cache_each_equal_their_solo_run(api, tiny):
    schema = closed(a={"type": "array", "items": {"type": "integer"}, "minItems": 40, "maxItems": 40})
    bodies = [
        {**GO, **schema_format(schema), "max_tokens": 60, "temperature": 1, "seed": n % 4} for n in range(32)
    ]
    tight = InProcess(tiny, max_model_len=512, num_gpu_blocks_override=32)
    assert (
        list(map(text_of, tight.ask_together(bodies))) == [text_of(api.ask(body)) for body in bodies[:4]] * 8
    )
    assert tight.num_preemptions() > 0
