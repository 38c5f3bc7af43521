"""More dialects: the families whose calls are not JSON objects between tags, or whose tags are their own."""

import json

from tokenizers import AddedToken

from tests.support import checkpoints
from tests.support.dialects import Transcript, as_text, dial, written

# Each is special or not as in its own model.
_SPECIAL = "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] <|channel> <channel|> <|tool_call> <tool_call|>"
_SPECIAL += ' <|"|>'
_PLAIN = """
<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>
<function_calls> </function_calls> <|tool_call|> <|/tool_call|> <｜User｜>
<｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜>
<|tool_calls_section_begin|> <|tool_calls_section_end|>
<|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>
"""


def families_tokenizer():
    tokenizer = checkpoints.byte_level_tokenizer(size=330)
    tokenizer.add_tokens(_PLAIN.split())
    tokenizer.add_tokens([AddedToken(each, special=True) for each in _SPECIAL.split()])
    return tokenizer


_REASONING = {
    "qwen3_coder": "qwen3",
    "glm45": "glm45",
    "pythonic": "none",
    "olmo3": "olmo3",
    "gemma4": "gemma4",
    "mistral": "mistral",
    "phi4_mini_json": "none",
    "deepseek_v3": "deepseek_v3",
    "deepseek_v31": "deepseek_v3",
    "kimi_k2": "kimi_k2",
}
FAMILY_DIALECTS = {
    name: (families_tokenizer, {"reasoning_parser": reasoning, "tool_call_parser": name})
    for name, reasoning in _REASONING.items()
}
PING = ("ping", "{}")


def dial_with(**arguments):
    return "set_dial", json.dumps(arguments, ensure_ascii=False)


def xml(name, **arguments):
    parameters = "".join(f"<parameter={key}>\n{each}\n</parameter>\n" for key, each in arguments.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def _deepseek(*calls):
    inner = "".join(f"<｜tool▁call▁begin｜>{each}<｜tool▁call▁end｜>" for each in calls)
    return f"<｜tool▁calls▁begin｜>{inner}<｜tool▁calls▁end｜>"


def _kimi(*calls):
    inner = "".join(
        f"<|tool_call_begin|>functions.{name}:{index}<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
        for index, (name, arguments) in enumerate(calls, 9)
    )
    return f"<|tool_calls_section_begin|>{inner}<|tool_calls_section_end|>"


_CODE = '  if a < b:\n\tsay("\\ </p> 山")\n'
# The first of each is well formed, and so is taken by the grammar too.
FAMILY_TRANSCRIPTS = {
    "qwen3_coder": [
        Transcript(
            f"<think>\nHm.\n</think>\n\nOn it.\n\n{xml('set_dial', level=3)}\n{xml('ping')}",
            "On it.",
            "Hm.",
            [dial(3), PING],
        ),
        Transcript(xml("set_dial", note=_CODE, n="[1, {}]"), calls=[dial_with(note=_CODE, n=[1, {}])]),
        Transcript(xml("set_dial", level="high", note=""), calls=[dial_with(level="high", note="")]),
        Transcript(
            xml("set_dial", level=1, n=2).replace("</parameter>\n", ""), calls=[dial_with(level=1, n=2)]
        ),
        Transcript("<tool_call><function=set_dial><parameter=level>4</parameter>", calls=[dial(4)]),
        Transcript(f"<think>Turn it.\n{xml('set_dial', level=7)}", "", "Turn it.", [dial(7)]),
        as_text(xml("launch", at="noon")),
    ],
    "glm45": [
        Transcript(
            "\n<think>Hm.</think>\nOn it.\n<tool_call>set_dial\n<arg_key>level</arg_key>\n"
            "<arg_value>3</arg_value>\n</tool_call>\n<tool_call>ping\n</tool_call>",
            "On it.",
            "Hm.",
            [dial(3), PING],
        ),
        Transcript(
            f"<tool_call>set_dial<arg_key>note</arg_key><arg_value>\n{_CODE}</arg_value></tool_call>",
            calls=[dial_with(note=f"\n{_CODE}")],
        ),
        as_text("<tool_call>ping me later</tool_call>"),
    ],
    "pythonic": [
        Transcript("[set_dial(level=3), ping()]", calls=[dial(3), PING]),
        Transcript(
            """ [set_dial(a = 'it\\'s "x"\\n\\d\\x41', b=[True, None, (1.5,), -.5], c={'k': {}},)] done""",
            "done",
            calls=[dial_with(a='it\'s "x"\n\\dA', b=[True, None, [1.5], -0.5], c={"k": {}})],
        ),
        Transcript(
            '[set_dial(a="""x\n"y" 山""", b="", c=high)]', calls=[dial_with(a='x\n"y" 山', b="", c="high")]
        ),
        Transcript("[set_dial(level=", calls=[("set_dial", '{"level": ')], finish="length"),
        *map(as_text, ["[set_dial(3)]", "[1, 2]", "ping() is a function.", "Write [ping()] to call."]),
    ],
    "olmo3": [
        Transcript(
            "<think>Hm.</think>\n\nOn it.<function_calls>set_dial(level=3)\nping()</function_calls>",
            "On it.",
            "Hm.",
            [dial(3), PING],
        ),
        Transcript(
            '<function_calls>set_dial(a={"b": [true, null]})</function_calls>',
            calls=[dial_with(a={"b": [True, None]})],
        ),
    ],
    "gemma4": [
        Transcript(
            "<|channel>thought\nHm.\n<channel|>On it.<|tool_call>call:set_dial{level:3}<tool_call|>"
            "<|tool_call>call:ping{}<tool_call|>",
            "On it.",
            "Hm.",
            [dial(3), PING],
        ),
        Transcript(
            f'<|tool_call>call:set_dial{{a:<|"|>{_CODE}}},<|"|>,b:[{{c d:true}},<|"|><|"|>]}}<tool_call|>',
            calls=[dial_with(a=_CODE + "},", b=[{"c d": True}, ""])],
        ),
        Transcript("<|channel>thought\n<channel|>Yes.", "Yes."),
    ],
    "mistral": [
        Transcript(
            '[THINK]Hm.[/THINK]On it.[TOOL_CALLS]set_dial[ARGS]{"level": 3}[TOOL_CALLS]ping[ARGS]{}',
            "On it.",
            "Hm.",
            [dial(3), PING],
        ),
        Transcript("[TOOL_CALLS]ping[CALL_ID]a1b2c3d4e[ARGS]{}", calls=[PING]),
        Transcript("[TOOL_CALLS]launch[ARGS]{}", "launch{}"),
    ],
    "phi4_mini_json": [
        Transcript(
            f"On it. functools[{written(*dial(3))}, {written(*PING)}]", "On it.", calls=[dial(3), PING]
        ),
        Transcript(f"<|tool_call|>[{written(*dial(1))}]<|/tool_call|>", calls=[dial(1)]),
        as_text("import functools\nfunctools[0]"),
    ],
    "deepseek_v3": [
        Transcript(
            "On it."
            + _deepseek(
                'function<｜tool▁sep｜>set_dial\n```json\n{"level": 3}\n```',
                "function<｜tool▁sep｜>ping\n```json\n{}\n```",
            ).replace("end｜><｜tool▁call▁", "end｜>\n<｜tool▁call▁"),
            "On it.",
            calls=[dial(3), PING],
        ),
    ],
    "deepseek_v31": [
        Transcript(
            "<think>Hm.</think>" + _deepseek('set_dial<｜tool▁sep｜>{"level": 3}', "ping<｜tool▁sep｜>{}"),
            "",
            "Hm.",
            [dial(3), PING],
        ),
    ],
    "kimi_k2": [
        Transcript(f"<think>Hm.</think>On it.{_kimi(dial(3), PING)}", "On it.", "Hm.", [dial(3), PING]),
        Transcript(_kimi(dial(1)).replace("|>", "|> "), calls=[dial(1)]),
        Transcript(f"<think>Turn it.{_kimi(dial(7))}", "", "Turn it.", [dial(7)]),
        as_text(_kimi(("launch", "{}"))),
    ],
}
