"""The same-bytes matrix. A feature joins it with a line in REQUESTS, or in LAYOUTS if it is a setting.

Every request is sent in every way, under every layout, and has to give what it gave alone on a plain engine.
"""

import json
import random

from tests.support.client import user
from tests.support.dialects import DIAL, PING, tools
from tests.support.grammars import closed
from tests.support.pictures import input_showing, picture, showing
from tests.support.responses import essence_of

_draw = random.Random(0)
_LONG = [_draw.randrange(3, 360) for _ in range(270)]
_STORY = "The tide comes in and the tide goes out, twice in each day. " * 3
_CHAT = {"messages": user(_STORY), "logprobs": True, "top_logprobs": 3, "template_date": "2030-01-02"}
_TEXT = {"prompt": _STORY, "logprobs": 3}
_NUMBERS = closed(a={"type": "array", "items": {"enum": [1, 22, None]}, "minItems": 9, "maxItems": 9})
_WORD = closed(w={"type": "string", "minLength": 5, "maxLength": 12})
_SET = {"items": {"enum": ["a", "ab", "b", 1, 12, None]}, "uniqueItems": True, "minItems": 5}
_CALL = {
    "type": "tag",
    "begin": "<|im_start|>",
    "content": {"type": "json_schema", "json_schema": _WORD},
    "end": ".",
}
_COMMON = {"seed": 7, "max_tokens": 24, "return_token_ids": True}
_RESPONSE = {"seed": 7, "max_output_tokens": 24}
_GO = {**_CHAT, "messages": user("Go.")}

REQUESTS = {
    name: {**(_RESPONSE if "input" in body else _COMMON), **body}
    for name, body in {
        "greedy chat": {**_CHAT, "temperature": 0},
        "seeded chat": {**_CHAT, "seed": -(2**63)},
        "choices": {**_CHAT, "n": 3, "stop": ["e"]},
        "cut-offs": {**_TEXT, "temperature": 1.3, "top_k": 40, "top_p": 0.8, "min_p": 0.01},
        "penalties": {**_TEXT, "repetition_penalty": 1.4, "frequency_penalty": 0.6, "presence_penalty": -0.4},
        "stop tokens": {**_TEXT, "logit_bias": {"2": 4, "70": 4}, "stop_token_ids": [70], "min_tokens": 9},
        "masks": {**_TEXT, "allowed_token_ids": list(range(66, 76)), "bad_words": ["b", "cd", "ef"]},
        "long greedy": {
            "prompt": _LONG,
            "logprobs": 1,
            "temperature": 0,
            "ignore_eos": True,
            "max_tokens": 40,
        },
        "long output": {"prompt": [5], "logprobs": 1, "ignore_eos": True, "max_tokens": 150},
        "two tokens": {**_TEXT, "allowed_token_ids": [66, 67], "max_tokens": 40},  # Drafts are often right.
        "shared prefix": {"prompt": [_LONG[:200], [*_LONG[:130], 9], _LONG[:128]], "logprobs": 0},
        "scored prompt": {"prompt": _LONG[:140], "echo": True, "logprobs": 2, "prompt_logprobs": 1},
        "score only": {"prompt": _LONG[:50], "echo": True, "logprobs": 1, "max_tokens": 0},
        "stop before a dead end": {**_TEXT, "allowed_token_ids": [60], "bad_words": ["ZZZZ"], "stop": "ZZZ"},
        "shaped text": {
            **_TEXT,
            "truncate_prompt_tokens": 20,
            "add_special_tokens": False,
            "logit_bias": {"1": 4},
            "skip_special_tokens": False,
            "stop": "e",
            "include_stop_str_in_output": True,
            "return_tokens_as_token_ids": True,
        },
        "continued chat": {
            **_CHAT,
            "messages": [*user("Say <|im_end|>."), {"role": "assistant", "content": "The tide"}],
            "continue_final_message": True,
            "chat_template_kwargs": {"enable_thinking": False},
            "max_completion_tokens": 12,
        },
        "json object": {**_CHAT, "response_format": {"type": "json_object"}, "n": 2, "max_tokens": 40},
        "schema": {**_CHAT, "guided_json": _NUMBERS, "n": 2, "max_tokens": 90},
        "schema for llguidance": {**_TEXT, "guided_json": _WORD, "max_tokens": 60, "bad_words": ["e"]},
        "set": {**_TEXT, "guided_json": _SET, "n": 2, "max_tokens": 70},
        "regex": {**_TEXT, "structured_outputs": {"regex": "[a-f]{3,9}(, [0-9]+)?"}, "min_tokens": 6},
        "choice": {**_CHAT, "guided_choice": ["maple", "map", "山"], "n": 4},
        "grammar": {**_TEXT, "guided_grammar": 'root ::= "(" root* ")" | "la"', "ignore_eos": True},
        "structural tag": {**_TEXT, "structural_tag": {"format": _CALL}, "max_tokens": 60},
        "lark": {**_TEXT, "guided_grammar": 'start: "(" start* ")" | /[a-c]{2}/'},
        "tag for xgrammar, on one line": {
            **_TEXT,
            "structured_outputs": {
                "structural_tag": {
                    "structures": [{"begin": "<f>", "schema": _NUMBERS, "end": "."}],
                    "triggers": ["<"],
                },
                "disable_any_whitespace": True,
            },
            "logit_bias": {"30": 9},
        },
        "required call": {**_GO, "tools": tools(PING), "tool_choice": "required", "max_tokens": 45},
        "response": {"input": _STORY, "top_logprobs": 2, "template_date": "2030-01-02"},
        "truncated response": {
            "input": [*user(_STORY), {"role": "assistant", "content": _STORY}] * 3 + user("Go."),
            "truncation": "auto",
            "template_date": "2030-01-02",
        },
        "named logprobs": {**_TEXT, "logprob_token_ids": [5, 300, 70], "n": 2, "max_tokens": 6},
        "repeated prompt": {**_TEXT, "prompt": ["Once upon", "Once upon"], "max_tokens": 6},
        "salted": {**_TEXT, "cache_salt": "pepper"},
        "scored choices": {"prompt": [_LONG[:70], [7]], "echo": True, "logprobs": 1, "n": 2, "max_tokens": 5},
        "score only, twice": {"prompt": _LONG[:20], "echo": True, "logprobs": 0, "n": 2, "max_tokens": 0},
    }.items()
}
_ROLLOUT = {"seed": 7, "n": 3, "max_tokens": 12, "logprobs": 2, "prompt_logprobs": 0, "stop": "e"}
REQUESTS["tokens in, tokens out"] = {"token_ids": _LONG[:50], "sampling_params": _ROLLOUT}
_SEE = {**_COMMON, **_CHAT, "max_tokens": 12}
# For vision models. "other image" and "other options" begin with the same tokens as "image".
IMAGE_REQUESTS = {
    "long greedy": REQUESTS["long greedy"],
    "two tokens": REQUESTS["two tokens"],
    "image": {**_SEE, "messages": showing(picture(0), _STORY), "n": 3},
    "other image": {**_SEE, "messages": showing(picture(1), _STORY)},
    "other options": {
        **_SEE,
        "messages": showing(picture(0), _STORY),
        "mm_processor_kwargs": {"size": {"longest_edge": 16}},
    },
    "three images, scored": {
        **_SEE,
        "messages": showing("Look.", picture(0), picture(2, 20, 50), "And again:", picture(0)),
        "prompt_logprobs": 1,
        "n": 2,
    },
    "image and schema": {**_SEE, "messages": showing(picture(2, 20, 50)), "guided_json": _NUMBERS},
    "image, long output": {**_SEE, "messages": showing(picture(3)), "ignore_eos": True, "max_tokens": 100},
    "image in a response": {**REQUESTS["response"], "input": input_showing(picture(1), "Go.")},
}
# For each family, a few that meet every path of the model.
FAMILY_REQUESTS = {
    name: REQUESTS[name]
    for name in ("choices", "long greedy", "long output", "two tokens", "shared prefix", "scored choices")
}
# For a server that has the adapters "a", "b" and "c". The same prompts meet in the cache under each.
ADAPTER_REQUESTS = FAMILY_REQUESTS | {
    f"{name}, {adapter}": {**REQUESTS[name], "model": adapter}
    for name in ("choices", "long greedy", "scored choices", "response")
    for adapter in "abc"
}
# For models that have parsers.
PARSED_REQUESTS = [
    *(
        {**_COMMON, **_GO, "n": 3, "max_tokens": 90, **body}
        for body in [
            {"tools": tools(DIAL), "reasoning_effort": "low"},
            {"tools": tools(DIAL), "tool_choice": "required"},
            {"tools": tools(DIAL, strict=True), "parallel_tool_calls": False},
            {"guided_json": _WORD},
            {"include_reasoning": False, "max_tokens": 30},
        ]
    ),
    {
        **REQUESTS["response"],
        "tools": tools(DIAL, flat=True),
        "tool_choice": "required",
        "max_output_tokens": 90,
    },
]
CROWD = [
    {
        "prompt": _LONG[start : start + _draw.randint(1, 90)],
        "max_tokens": _draw.randint(1, 60),
        "ignore_eos": True,
    }
    for start in range(20)
]

SHARED = {"max_model_len": 320}
PLAIN = {
    "async_scheduling": False,
    "enable_prefix_caching": False,
    "max_decode_steps": 1,
    "max_num_seqs": 1,
    "threads_per_worker": 1,
}
_TIGHT = {"num_gpu_blocks_override": 20}
# Seeded weights seldom repeat themselves, so one token makes a match. Long drafts leave room in a crowd.
DRAFTS = {"speculative_config": {"num_speculative_tokens": 24, "prompt_lookup_min": 1}}
LAYOUTS = {
    "defaults": {},
    "drafts": DRAFTS,
    "drafts, blocks of 5, preemption": {**DRAFTS, "block_size": 5, "num_gpu_blocks_override": 64},
    "synchronous": {"async_scheduling": False},
    "one step a plan": {"max_decode_steps": 1},
    "requests logged": {"enable_log_requests": True},
    "one thread": {"threads_per_worker": 1},
    "no prefix cache": {"enable_prefix_caching": False},
    "chunks of 1": {"max_num_batched_tokens": 1},
    "chunks of 37, blocks of 5": {"max_num_batched_tokens": 37, "block_size": 5},
    "blocks of 1": {"block_size": 1},
    "blocks of 32, three sequences": {"block_size": 32, "max_num_seqs": 3},
    "preemption": _TIGHT,
    "preemption with no cache": {**_TIGHT, "enable_prefix_caching": False, "max_num_batched_tokens": 16},
}
# On a simulated GPU: queued work, results that come a plan late, and padded batches replayed from graphs.
GPU = {"device": "cuda", "gpu_memory_utilization": 0.006, "max_num_seqs": 12}
GPU_LAYOUTS = {
    "graphs": GPU,
    "eager, synchronous": {**GPU, "enforce_eager": True, "async_scheduling": False},
    "graphs, small chunks, drafts, preemption": {**GPU, **DRAFTS, **_TIGHT, "max_num_batched_tokens": 29},
}
RAY_LAYOUTS = {
    "1 rank, synchronous": {"async_scheduling": False, "threads_per_worker": 2, "max_stream_delay_s": 0},
    "2 ranks, preemption": {"tensor_parallel_size": 2, **_TIGHT},
    "3 ranks, small chunks": {
        **DRAFTS,
        "tensor_parallel_size": 3,
        "max_num_batched_tokens": 50,
        "block_size": 8,
    },
}
# A model with sliding windows takes blocks for two tables from the one pool.
WINDOW_LAYOUTS = {
    "defaults": {},
    "preemption, small chunks": {"num_gpu_blocks_override": 30, "max_num_batched_tokens": 29},
    "blocks of 5, one thread, drafts": {**DRAFTS, "block_size": 5, "threads_per_worker": 1},
}
ADAPTER_LAYOUTS = {
    "one slot, preemption": {"max_loras": 1, "max_num_batched_tokens": 37, **_TIGHT},
    "graphs, two slots, room for rank 64, drafts": {**GPU, **DRAFTS, "max_loras": 2, "max_lora_rank": 64},
}
EXPERT_LAYOUTS = {
    f"{ranks} ranks, experts {'spread' if spread else 'split'}": {
        "tensor_parallel_size": ranks,
        "enable_expert_parallel": spread,
    }
    for ranks in (2, 4)
    for spread in (False, True)
}


def essence(reply):
    """All of a reply but its id, time and cache count. Floats compare as text, which keeps every bit."""
    if reply.get("object") == "response":
        return json.dumps(essence_of(reply), sort_keys=True, indent=0)
    counts = {key: value for key, value in reply["usage"].items() if key != "prompt_tokens_details"}
    kept = {key: value for key, value in reply.items() if key not in ("id", "request_id", "created")}
    for choice in kept["choices"]:
        if choice["logprobs"] == {"content": []}:  # A stream has no chunk in which to say that.
            choice["logprobs"] = None
    return json.dumps({**kept, "usage": counts}, sort_keys=True, indent=0)


def alone(client, requests=REQUESTS):
    return {name: essence(client.ask(body)) for name, body in requests.items()}


def check(client, expected, settings, requests=REQUESTS):
    def crowded(stream):
        tagged = [*requests.items(), *((None, body) for body in CROWD)]
        random.Random(stream).shuffle(tagged)
        replies = client.ask_together([body for _, body in tagged], stream)
        return {name: essence(reply) for (name, _), reply in zip(tagged, replies, strict=True) if name}

    ways = {
        "cold, in a crowd, streamed": lambda: crowded(stream=True),
        "warm, alone": lambda: alone(client, requests),
        "warm, in a crowd": lambda: crowded(stream=False),
    }
    for way, send in ways.items():
        for name, got in send().items():
            assert got == expected[name], f"{name!r} changed when sent {way}"

    # The conditions have to have come about, or the comparison proves nothing.
    _, again = (client.ask(REQUESTS["long greedy"]) for _ in range(2))
    cached = again["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= 256 if settings.get("enable_prefix_caching", True) else cached == 0
    if "num_gpu_blocks_override" in settings:
        assert client.num_preemptions() > 0
    elif "max_num_seqs" not in settings:  # With few places, fair shares may preempt for one.
        assert client.num_preemptions() == 0
    if "speculative_config" in settings:
        assert 0 < client.drafts().num_accepted < client.drafts().num_drafted
