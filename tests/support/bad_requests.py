"""Bodies that must get a 400, each with the field that it must name."""

from tests.support.checkpoints import VOCAB_SIZE
from tests.support.client import user

_EITHER = [
    ("temperature", -1),
    ("temperature", float("nan")),
    ("temperature", float("inf")),
    ("temperature", "warm"),
    ("temperature", 1e300),
    ("top_p", -1),
    ("top_p", 0),
    ("top_k", -2),
    ("top_k", 1.5),
    ("min_p", 2),
    ("n", 0),
    ("n", True),
    ("n", 10**9),
    ("seed", 2**63),
    ("seed", -(2**63) - 1),
    ("max_tokens", -1),
    ("max_tokens", 10**30),
    ("max_completion_tokens", 4096),
    ("min_tokens", 5000),
    ("presence_penalty", 3),
    ("frequency_penalty", -3),
    ("repetition_penalty", 0),
    ("logit_bias", {"11": 1e200}),
    ("logit_bias", {"11": -1e200}),
    ("logit_bias", {"eleven": 1}),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {str(VOCAB_SIZE): 1}),
    ("stop", ""),
    ("stop", ["a", 5]),
    ("stop", ["\ud800"]),
    ("stop_token_ids", [VOCAB_SIZE]),
    ("allowed_token_ids", []),
    ("allowed_token_ids", [VOCAB_SIZE]),
    ("allowed_token_ids", [VOCAB_SIZE - 1]),
    ("bad_words", [""]),
    ("bad_words", ["\x01" * 1000] * 20),
    ("max_tokens", int("9" * 4300)),
    ("prompt_logprobs", 21),
    ("truncate_prompt_tokens", 0),
    ("cache_salt", ""),
    ("best_of", 3),
    ("use_beam_search", True),
    ("response_format", {"type": "xml"}),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "json_schema", "json_schema": {"type": "object"}}),
    ("response_format", {"type": "json_object", "schema": {"type": "array"}}),
    ("response_format", {"json_schema": {"schema": {}}}),
    ("response_format", {"type": "structural_tag", "format": {"type": "poem"}}),
    *(
        ("guided_json", s)
        for s in ("", "{", "[1]", 5, False, '{"const": NaN}', '{"const": "\\ud800"}', "[" * 9999)
    ),
    *(
        ("guided_json", s)
        for s in ({"enum": []}, {"$ref": "#"}, {"type": "text"}, {"title": "a" * (1 << 20)})
    ),
    ("guided_regex", "(a"),
    ("guided_choice", []),
    ("guided_grammar", "root ::= missing"),
    ("guided_grammar", ""),
    ("guided_whitespace_pattern", " *"),
    ("structured_outputs", {"regex": "a", "choice": ["b"]}),
    ("structured_outputs", {"json_schema": {}}),
    ("structured_outputs", {"structural_tag": '{"structures": 5}'}),
    ("stream_options", {"include_usage": "often"}),
]
_COMPLETIONS = [
    *(
        ("prompt", p)
        for p in ("", [], [[]], [7, 4000000], [-5], [VOCAB_SIZE], [7] * 4096, ["a", 7], [True], [1.5])
    ),
    ("prompt", None),
    ("prompt", "a" * 1_100_000),
    ("prompt", {"text": "a"}),
    ("prompt", ["a"] * 1025),
    ("logprobs", 21),
    ("logprobs", -1),
    ("suffix", "end"),
]
_CHAT = [
    ("messages", []),
    ("messages", "Hi."),
    ("messages", [{"content": "Hi."}]),
    ("messages", [{"role": "user"}]),
    ("messages", [{"role": "narrator", "content": "Hi."}]),
    ("messages", user(5)),
    ("messages", user("\udc00")),
    ("messages", user("\x01" * 5000)),
    ("messages", user([{"type": "image_url", "image_url": {"url": "data:,"}}])),
    ("max_tokens", 0),
    ("top_logprobs", 3),
    ("functions", [{"name": "ping"}]),
    ("function_call", {"name": "ping"}),
    ("chat_template", "{{ 1 }}"),
    ("chat_template_kwargs", {"messages": []}),
    ("template_date", "02/01/2030"),
    ("template_date", 0),
]
BAD_REQUESTS = [
    *(({"prompt": "Hi.", field: value}, field) for field, value in _EITHER + _COMPLETIONS),
    *(({"messages": user("Hi."), field: value}, field) for field, value in _EITHER + _CHAT),
]
