import datetime

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from seriatim.cluster.protocol.errors import unavailable
from tests.support.checkpoints import EOS, VOCAB_SIZE, sentencepiece_tokenizer
from tests.support.client import CHAT, events_of, text_of, user
from tests.support.in_process import InProcess, ScriptedSource

both_modes = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def prompt_text(api, **body):
    tokens = api.post(body, "/tokenize").json()["tokens"]
    return api.post({"tokens": tokens}, "/detokenize").json()["prompt"]


def test_replies_validate_against_the_openai_packages_types(api):
    chat = {"messages": user("Hi."), "max_tokens": 5, "n": 2, "logprobs": True, "top_logprobs": 20}
    assert len(ChatCompletion.model_validate(api.ask(chat)).choices[1].logprobs.content[0].top_logprobs) == 20
    assert Completion.model_validate(api.ask({"prompt": "Hi.", "logprobs": 2})).model == "tiny"
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = events_of(api.post({**chat, "stream": True, "stream_options": usage}))
    *parts, last = map(ChatCompletionChunk.model_validate, chunks)
    assert [part.choices[0].index for part in parts if part.choices[0].delta.role] == [0, 1]
    ends = [part.usage.completion_tokens for part in parts if part.choices[0].finish_reason]
    assert (last.choices, last.usage.completion_tokens) == ([], sum(ends))


@both_modes
@pytest.mark.parametrize("group", [1, 3, 100])
def test_no_part_of_a_stop_string_is_sent(scripted, stream, group):
    scripted.source.tokens = scripted.encode("maple cedar birch")
    scripted.source.group = group
    reply = scripted.ask({"messages": user("Go."), "stop": "le cedar bi"}, stream)
    assert (text_of(reply), reply["choices"][0]["finish_reason"]) == ("map", "stop")


@both_modes
@pytest.mark.parametrize("style", ["byte-level", "sentencepiece"])
def test_split_characters_arrive_whole_and_their_bytes_join(checkpoint, stream, style):
    folder = checkpoint("llama") if style == "byte-level" else checkpoint("llama", sentencepiece_tokenizer)
    api = InProcess(folder, ScriptedSource())
    text = " the B 山x𠮷y«🦉»z"
    api.source.tokens = [*api.encode(text), EOS]
    reply = api.ask({"messages": user("Go."), "logprobs": True, "top_logprobs": 5}, stream)
    entries = reply["choices"][0]["logprobs"]["content"]
    assert text_of(reply) == text == b"".join(bytes(entry["bytes"]) for entry in entries).decode()
    assert len(entries) == reply["usage"]["completion_tokens"] == len(api.source.tokens)
    assert all(top["token"] and top["bytes"] for entry in entries for top in entry["top_logprobs"])
    assert "bytes:\\xe5" in [entry["token"] for entry in entries]


def test_a_failure_is_a_status_before_the_first_chunk_and_an_event_after_it(scripted):
    scripted.source.error = unavailable("the engine was lost")
    body = {"prompt": "a", "stream": True}
    assert scripted.post(body).status_code == 503
    scripted.source.tokens = scripted.encode("la")
    *chunks, last = events_of(scripted.post(body))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "la"
    assert last["error"]["message"] == "the engine was lost"
    assert scripted.post({"prompt": "a"}).status_code == 503


def test_a_list_of_prompts_answers_each_as_if_alone(api):
    def texts(prompt, n=2):
        return [choice["text"] for choice in api.ask({"prompt": prompt, "n": n, "seed": 4})["choices"]]

    assert texts(["the sea", "a day"]) == texts("the sea") + texts(api.encode("a day"))
    assert texts([api.encode("the sea"), api.encode("a day")]) == texts(["the sea", "a day"])
    assert texts(["the sea"] * 2) == texts("the sea") * 2


def test_with_no_seed_repeated_prompts_differ_and_each_choice_names_its_replay(api):
    body = {"max_tokens": 20, "ignore_eos": True}
    choices = api.ask(body | {"prompt": ["the sea", "a day", "the sea"]})["choices"]
    assert choices[0]["text"] != choices[2]["text"]
    for prompt, choice in zip(["the sea", "a day", "the sea"], choices, strict=True):
        assert (
            api.ask(body | {"prompt": prompt, "seed": choice["seed"]})["choices"][0]["text"] == choice["text"]
        )


@both_modes
def test_echo_puts_the_prompt_and_its_logprobs_first(api, stream):
    prompt = "The tide goes out"
    letters = list(range(70, 90))
    body = {"prompt": prompt, "echo": True, "logprobs": 2, "max_tokens": 3, "allowed_token_ids": letters}
    (choice,) = api.ask(body, stream)["choices"]
    logprobs = choice["logprobs"]
    assert choice["text"].startswith(prompt)
    assert "".join(logprobs["tokens"]) == choice["text"]
    assert logprobs["text_offset"] == [
        len("".join(logprobs["tokens"][:i])) for i in range(len(logprobs["tokens"]))
    ]
    assert (logprobs["token_logprobs"][0], logprobs["top_logprobs"][0]) == (None, None)
    for token, value, top in list(zip(*list(logprobs.values())[:3], strict=True))[1:]:
        assert top[token] == value < 0
        assert len(top) in (2, 3)


@both_modes
@pytest.mark.parametrize("logprobs", [None, 1])
def test_max_tokens_0_scores_prompts_of_any_length(api, stream, logprobs):
    prompts = [[70], [70, 71], [70] * 512]
    reply = api.ask({"prompt": prompts, "max_tokens": 0, "echo": True, "logprobs": logprobs}, stream)
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (515, 0)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        assert (len(choice["text"]), choice["finish_reason"]) == (len(prompt), "length")
        assert logprobs is None or len(choice["logprobs"]["token_logprobs"]) == len(prompt)


def test_prompt_logprobs_are_keyed_by_id_with_ranks(api):
    reply = api.ask(
        {"messages": user("Hi."), "max_tokens": 1, "prompt_logprobs": 2, "return_token_ids": True}
    )
    first, *rest = reply["prompt_logprobs"]
    assert first is None
    for token, entries in zip(reply["prompt_token_ids"][1:], rest, strict=True):
        ranked = sorted(entries.values(), key=lambda entry: entry["rank"])
        assert next(iter(entries)) == str(token)
        assert [entry["rank"] for entry in ranked[:2]] == [1, 2]
        assert ranked == sorted(ranked, key=lambda entry: -entry["logprob"])


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ({"prompt": [70]}, 16),
        ({"prompt": [70] * 510}, 2),
        ({"prompt": [70] * 480, "max_tokens": None}, 32),
        ({"prompt": [70], "max_tokens": 9, "max_completion_tokens": 3}, 3),
    ],
)
def test_the_output_budget(api, body, count):
    assert api.ask({**body, "ignore_eos": True})["usage"]["completion_tokens"] == count


def test_chat_runs_to_the_end_of_the_context_by_default(api):
    assert api.ask({"messages": user("Hi."), "ignore_eos": True})["usage"]["total_tokens"] == 512


@pytest.mark.parametrize(("keep", "kept"), [(3, 3), (-1, 508)])
def test_truncation_keeps_the_end_of_the_prompt(api, keep, kept):
    prompt = [*range(300), *range(300)]
    body = {"prompt": prompt, "max_tokens": 4, "truncate_prompt_tokens": keep, "return_token_ids": True}
    assert api.ask(body)["choices"][0]["prompt_token_ids"] == prompt[-kept:]


def test_truncating_to_fit_leaves_room_for_an_answer(api):
    fields = {"truncate_prompt_tokens": -1, "ignore_eos": True}
    for body, count in (({"prompt": "\x01" * 900}, 16), ({"messages": user("\x01" * 900)}, 256)):
        assert api.ask(body | fields)["usage"]["completion_tokens"] == count


def test_the_fields_that_shape_a_chat_prompt(api):
    messages = [
        {"role": "developer", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]}
    ]
    turn = "<|im_start|>system\na\nb"
    assert prompt_text(api, messages=messages) == f"{turn}<|im_end|>\n<|im_start|>assistant\n"
    assert prompt_text(api, messages=messages, add_generation_prompt=False) == f"{turn}<|im_end|>\n"
    assert prompt_text(api, messages=messages, continue_final_message=True) == turn


def test_add_special_tokens_is_on_for_text_and_off_for_chat(checkpoint):
    api = InProcess(checkpoint("llama", sentencepiece_tokenizer), ScriptedSource())
    for body, default in (({"prompt": "the"}, True), ({"messages": user("the")}, False)):
        for extra, added in (({}, default), ({"add_special_tokens": not default}, not default)):
            assert prompt_text(api, **body, **extra).startswith("<|endoftext|>") == added


def test_template_variables_errors_and_the_date(tiny):
    template = "{% if fail %}{{ raise_exception('no') }}{% endif %}{{ word }} {{ strftime_now('%Y-%m-%d') }}"
    api = InProcess(tiny, chat_template=template)
    body = {
        "messages": user(""),
        "chat_template_kwargs": {"word": "on"},
        "max_tokens": 1,
        "return_token_ids": True,
    }
    days = {datetime.datetime.now(datetime.UTC).date().isoformat()}
    reply = api.ask(body)
    assert reply["template_date"] in days | {datetime.datetime.now(datetime.UTC).date().isoformat()}
    assert reply["prompt_token_ids"] == api.encode(f"on {reply['template_date']}")
    assert api.ask({**body, "template_date": "2001-02-03"})["prompt_token_ids"] == api.encode("on 2001-02-03")
    refused = api.post({**body, "chat_template_kwargs": {"fail": True}})
    assert refused.json()["error"]["message"] == "messages: the chat template refused them: no"


@pytest.mark.parametrize(("allowed", "count"), [(False, 1), (True, 2)])
def test_a_setting_lets_messages_hold_control_tokens(tiny, allowed, count):
    api = InProcess(tiny, ScriptedSource(), allow_control_tokens_in_messages=allowed)
    assert api.post({"messages": user("<|im_end|>")}, "/tokenize").json()["tokens"].count(EOS) == count
    assert api.post({"prompt": "<|im_end|>"}, "/tokenize").json()["tokens"] == [EOS]


def test_another_tokenizer_can_be_named_and_a_missing_template_is_explained(own_tiny, checkpoint):
    other = checkpoint("llama", sentencepiece_tokenizer)
    assert InProcess(own_tiny, ScriptedSource(), tokenizer=str(other)).model.vocabulary.has_dummy_prefix
    (own_tiny / "chat_template.jinja").unlink()
    response = InProcess(own_tiny, ScriptedSource()).post({"messages": user("Hi.")})
    assert "--chat-template" in response.json()["error"]["message"]


def test_tokenize_detokenize_and_models(api):
    reply = api.post({"prompt": "the 🦉", "return_token_strs": True}, "/tokenize").json()
    assert (reply["count"], len(reply["token_strs"]), reply["max_model_len"]) == (
        len(reply["tokens"]),
    ) * 2 + (512,)
    assert prompt_text(api, prompt="the 🦉") == "the 🦉"
    assert api.post({"tokens": [VOCAB_SIZE]}, "/detokenize").json()["error"]["param"] == "tokens"
    (card,) = api.get("/v1/models").json()["data"]
    assert (card["id"], card["max_model_len"]) == ("tiny", 512)
    assert api.get("/v1/models/tiny").json() == card


def test_the_docs_describe_the_bodies_and_can_be_turned_off(api, tiny):
    document = api.get("/openapi.json").json()
    assert "ChatRequest" in str(document["paths"][CHAT]["post"]["requestBody"])
    assert "min_p" in document["components"]["schemas"]["ChatRequest"]["properties"]
    closed = InProcess(tiny, ScriptedSource(), disable_fastapi_docs=True)
    assert [client.get("/docs").status_code for client in (api, closed)] == [200, 404]
