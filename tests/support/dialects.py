"""Models that mark reasoning and calls, and what they might say."""

import json
from dataclasses import dataclass, field

from tokenizers import AddedToken

from seriatim.cluster.text.parsers.config import HARMONY_MARKERS
from tests.support import checkpoints
from tests.support.grammars import closed

DIAL = {
    "name": "set_dial",
    "description": "Turn the dial.",
    "parameters": closed(level={"type": "integer", "minimum": 0, "maximum": 9}),
}
PING = {"name": "ping", "parameters": closed()}
FUNCTIONS = [DIAL, PING]


def tools(*functions, flat=False, **extra):
    """As chat takes them, or `flat` as Responses does."""
    given = [each | extra for each in functions or FUNCTIONS]
    return [{"type": "function", **(each if flat else {"function": each})} for each in given]


def tagged_tokenizer():
    """With every format's markers, each special or not as in its own model."""
    tokenizer = checkpoints.byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_tokens([AddedToken(each, special=True) for each in ("<|tool_call|>", "<|python_tag|>")])
    return tokenizer


def harmony_tokenizer():
    tokenizer = checkpoints.byte_level_tokenizer()
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in HARMONY_MARKERS])
    return tokenizer


# Each one's tokenizer and settings.
DIALECTS = {
    "harmony": (harmony_tokenizer, {}),
    "qwen3": (tagged_tokenizer, {"reasoning_parser": "qwen3", "tool_call_parser": "hermes"}),
    "qwen3, spelt out": (
        checkpoints.byte_level_tokenizer,
        {"reasoning_parser": "qwen3", "tool_call_parser": "hermes"},
    ),
    "r1": (tagged_tokenizer, {"reasoning_parser": "deepseek_r1", "tool_call_parser": "hermes"}),
    "llama": (tagged_tokenizer, {"reasoning_parser": "none", "tool_call_parser": "llama3_json"}),
    "granite": (tagged_tokenizer, {"reasoning_parser": "none", "tool_call_parser": "granite"}),
}


@dataclass
class Transcript:
    """What a model says, and what a client should get."""

    said: str
    content: str = ""
    reasoning: str = ""
    calls: list = field(default_factory=list)
    finish: str | None = None

    def __post_init__(self):
        self.finish = self.finish or ("tool_calls" if self.calls else "stop")


def dial(level):
    return "set_dial", f'{{"level": {level}}}'


def written(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


def hermes(*calls):
    return "\n".join(f"<tool_call>\n{written(*call)}\n</tool_call>" for call in calls)


def as_text(said):
    return Transcript(said, said)


ANALYSIS = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
TO_DIAL = "<|channel|>commentary to=functions.set_dial <|constrain|>json<|message|>"
TRICKY = ("set_dial", json.dumps({"note": 'a } ] \\" </tool_call> 山🦉', "n": [{}]}, ensure_ascii=False))
THREE = [dial(1), dial(2), dial(3)]
_QWEN = [
    Transcript("<think>\nIs 2 <3?\n\n<tag> 山\n</think>\n\nYes.\n", "Yes.\n", "Is 2 <3?\n\n<tag> 山"),
    Transcript("<think>\n\n</think>\n\nNo </think> <think> here.", "No </think> <think> here."),
    Transcript(
        "<think>Use <tool_call> tags.</think>" + hermes(dial(7)), "", "Use <tool_call> tags.", [dial(7)]
    ),
    Transcript("<think>It never closes", "", "It never closes"),
    Transcript(f"Sure.\n{hermes(dial(3))}\ndone", "Sure.\ndone", calls=[dial(3)]),
    Transcript(hermes(*THREE) + "\n", calls=THREE),
    Transcript(hermes(TRICKY, ("ping", "{}")), calls=[TRICKY, ("ping", "{}")]),
    Transcript('<tool_call>{"name":"ping"}</tool_call>', calls=[("ping", "{}")]),
    Transcript('<tool_call>{"arguments": {"level": 1}, "name": "set_dial"}', calls=[dial(1)]),
    Transcript(hermes(("set_dial", json.dumps(dial(2)[1]))), calls=[dial(2)]),
    Transcript('<tool_call>{"name": "set_dial", "arguments": {"level": 4}\n</tool_call>', calls=[dial(4)]),
    Transcript(
        '<tool_call>{"name": "set_dial", "arguments": {"level": ',
        calls=[("set_dial", '{"level": ')],
        finish="length",
    ),
    Transcript('<tool_call>{"name": "ping", "arguments": {}, "id": "1"}</tool_call>', calls=[("ping", "{}")]),
    Transcript(
        hermes(("set_dial", '{"note": "5" nail"}'), dial(1)),
        calls=[("set_dial", '{"note": "5" nail"}}'), dial(1)],
        finish="length",
    ),
    Transcript(f"<think>I will turn it.\n{hermes(dial(7))}", "", "I will turn it.", [dial(7)]),
    Transcript("<think>One.</think><think>Two.</think>Yes.", "Yes.", "One.Two."),
    as_text(" \n<thin <tool <tool_call> is a tag. </tool_call> "),
    as_text(hermes(("launch", "{}"))),
    as_text('<tool_call>\n{"name": "set_dial", "args": {"level": 1}}\n</tool_call>'),
    as_text('<tool_call>{"name": "ping\\ud800", "arguments": 5}</tool_call>'),
    Transcript(
        "<tool_call>{name}</tool_call> " + hermes(dial(5)), "<tool_call>{name}</tool_call>", calls=[dial(5)]
    ),
]
TRANSCRIPTS = {
    "harmony": [
        Transcript(f"{ANALYSIS}2 <3 山🦉{NEXT}{FINAL}Yes.\n<|return|>", "Yes.\n", "2 <3 山🦉"),
        Transcript(f"{ANALYSIS}Turn it.{NEXT}{TO_DIAL}{TRICKY[1]}<|call|>", "", "Turn it.", [TRICKY]),
        Transcript(
            f"<|channel|>commentary<|message|>On it.{NEXT}"
            " to=functions.ping<|channel|>commentary json<|message|>{}<|call|>",
            "On it.",
            calls=[("ping", "{}")],
        ),
        Transcript(
            f"{ANALYSIS}One.{NEXT}{ANALYSIS}Two.{NEXT}"
            "<|channel|>final <|constrain|>JSON<|message|>{}<|return|>",
            "{}",
            "One.\nTwo.",
        ),
        Transcript(NEXT.join(TO_DIAL + each for _, each in THREE) + "<|call|>", calls=THREE),
        Transcript(f"{TO_DIAL}{dial(3)[1]}{NEXT}{FINAL}done<|return|>", "done", calls=[dial(3)]),
        # The rest are malformed: a doubled marker, missing ones, and unknown names.
        Transcript(
            "<|channel|>commentary to=functions.ping<|channel|>commentary<|message|><|call|>",
            calls=[("ping", "{}")],
        ),
        Transcript(f"{ANALYSIS}Hm.{FINAL}Yes.<|return|>", "Yes.", "Hm."),
        Transcript(f"{ANALYSIS}Hm.<|end|>Yes.<|return|>", "Yes.", "Hm."),
        Transcript("<|channel|>final Yes, it is.<|return|>", "final Yes, it is."),
        Transcript("<|channel|><|channel|>final<|message|>Yes.<|return|>", "finalYes."),
        Transcript("<|channel|>musing<|message|>Yes.<|message|> No.<|return|>", "", "musingYes. No."),
        Transcript("<|channel|>analysis to=python<|message|>1 + 1<|call|>", "", "1 + 1"),
        Transcript(
            f"{ANALYSIS}Hm.{NEXT}<|channel|>commentary to=functions.launch<|message|>{{}}<|call|>",
            "",
            "Hm.\n{}",
        ),
        Transcript(
            f"<|channel|>analysis to=browser.search code<|message|>cats{NEXT}{FINAL}No.", "No.", "cats"
        ),
        Transcript(f"{FINAL}Hi.<|end|><|start|>user<|message|>Bye.<|return|>", "Hi.\nuserBye."),
        Transcript(
            f'{TO_DIAL}{{"le{FINAL}No.<|return|>', "No.", calls=[("set_dial", '{"le')], finish="length"
        ),
        as_text("a plain answer"),
    ],
    "qwen3": _QWEN,
    "qwen3, spelt out": _QWEN,
    "r1": [
        Transcript("Hm, 2 <3.\n</think>\n\nYes.", "Yes.", "Hm, 2 <3."),
        Transcript(f"<think>\nHm.\n</think>\n\n{hermes(dial(1))}", "", "Hm.", [dial(1)]),
    ],
    "llama": [
        Transcript(written(*TRICKY, "parameters"), calls=[TRICKY]),
        Transcript("<|python_tag|>" + "; ".join(written(*each, "parameters") for each in THREE), calls=THREE),
        Transcript(
            '{"type": "function", "name": "ping", "parameters": {}} done', "done", calls=[("ping", "{}")]
        ),
        Transcript('<|python_tag|>search.call(query="x")', 'search.call(query="x")'),
        as_text('{"name": "Ada", "age": 36}'),
        as_text(f"Write {written(*dial(1))} to call."),
    ],
    "granite": [
        Transcript(f"<|tool_call|>[{', '.join(written(*each) for each in THREE)}]", calls=THREE),
        Transcript(
            '<tool_call>[\n {"arguments": {"level": 2}, "name": "set_dial"}\n]\ndone', "done", calls=[dial(2)]
        ),
        Transcript(f"[{written(*TRICKY)}]", calls=[TRICKY]),
        Transcript("<|tool_call|>[set_dial(3)]", "[set_dial(3)]"),
        as_text('[{"a": 1}, 2]'),
    ],
}


def said_in(reply, index=0):
    """A chat reply's content, reasoning, calls and finish."""
    message = reply["choices"][index]["message"]
    finish = reply["choices"][index]["finish_reason"]
    assert message.get("reasoning") == message.get("reasoning_content")
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())
    ]
    return message["content"] or "", message.get("reasoning", ""), calls, finish


def script(api, said):
    """Have a scripted model say this, and end."""
    ends = [] if said.endswith(("<|return|>", "<|call|>")) else [checkpoints.EOS]
    api.source.tokens = [*api.encode(said), *ends]
    return api.source.tokens
