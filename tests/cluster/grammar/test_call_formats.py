"""Every format's grammar and parser together: what the one allows, the other reads as a valid call."""

import json
import random
import re
from itertools import islice

import numpy as np
import pytest

from seriatim.cluster.grammar import jobs
from seriatim.cluster.grammar.constraint import Constraint, Refusal
from seriatim.cluster.grammar.reply_rules import ReplyRules, ToolRule
from seriatim.cluster.grammar.tool_input import ToolInput
from seriatim.cluster.text.parsers.config import ParserConfig, Syntax
from seriatim.cluster.text.parsers.formats import CALL_FORMATS
from seriatim.cluster.text.parsers.parser import FINISH, merged
from seriatim.cluster.text.parsers.selection import make_parser
from seriatim.workers.grammar.engines import Tables
from seriatim.workers.grammar.matcher import GrammarFailure
from seriatim.workers.protocol.grammar import Alphabet
from tests.support.grammars import closed, validate

TEXT = {"type": "string"}
SMALL = {"type": "integer", "minimum": 10, "maximum": 99}
TREE = {"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/tree"}}}}
# Each with arguments that it allows, and some that it does not.
SCHEMAS = {
    "scalars": (
        closed(a=TEXT, b=SMALL, c={"type": "boolean"}, d={"type": "null"}, e={"type": "number"}),
        [{"a": ' 5 "x"\\\n山\n', "b": 12, "c": True, "d": None, "e": -1.5}],
        [{"a": "", "b": 5, "c": True, "d": None, "e": 1}, {"a": ""}],
    ),
    "optional": (
        {"properties": {"a": SMALL, "ab": TEXT, "b-c": {"enum": ["7", "x y", "x"]}}, "required": ["ab"]},
        [{"ab": "12"}, {"a": 10, "ab": "", "b-c": "7"}, {"ab": "null", "b-c": "x"}],
        [{"a": 10}, {"ab": "", "b-c": "y"}, {"ab": "", "z": 1}],
    ),
    "strings": (
        closed(
            a={**TEXT, "pattern": r"^\d{2}/[a-c]+$|^x"},
            b={**TEXT, "minLength": 2, "maxLength": 3},
            c={**TEXT, "format": "date"},
            d={**TEXT, "format": "ipv4"},
        ),
        [{"a": "12/ab", "b": "山\n", "c": "2024-02-29", "d": "10.0.0.255"}],
        [{"a": "12/d", "b": "ab", "c": "2024-02-29", "d": "1.1.1.1"}],
    ),
    "unions": (
        closed(
            a={"anyOf": [TEXT, {"type": "null"}]},
            b={"anyOf": [TEXT, SMALL, {"type": "array", "items": SMALL, "minItems": 1, "maxItems": 2}]},
            c={"enum": [1, None, "x", [2]]},
        ),
        [{"a": None, "b": 10, "c": [2]}, {"a": "5", "b": [10, 11], "c": None}, {"a": "", "b": "x", "c": "x"}],
        [{"a": None, "b": 5, "c": 1}, {"a": None, "b": [10, 11, 12], "c": 1}],
    ),
    "references": (
        {"$ref": "#/$defs/tree", "$defs": {"tree": TREE}},
        [{}, {"kids": [{}, {"kids": []}]}],
        [{"kids": [1]}],
    ),
    "sets and tuples": (
        closed(
            a={"type": "array", "items": {"enum": [1, 2, 3]}, "uniqueItems": True},
            b={"type": "array", "prefixItems": [TEXT, SMALL], "items": False},
            c={"allOf": [{"type": "object", "required": ["k"]}, {"additionalProperties": SMALL}]},
        ),
        [{"a": [2, 1], "b": ["x", 10], "c": {"k": 10}}],
        [{"a": [1, 1], "b": [], "c": {"k": 10}}, {"a": [], "b": [], "c": {}}],
    ),
    "free keys": (
        {"properties": {"a": TEXT}, "additionalProperties": SMALL},
        [{"a": "1", "b": 10, "c": 11}],
        [{"b": "x"}],
    ),
    "anything": ({}, [{}, {"a": "x", "b": [1, {"c": None}], "d": 1.5}], []),
}
NOTATIONS = ["qwen3_coder", "glm45", "glm47", "pythonic", "olmo3", "gemma4"]
PATCH = r"""start: "*** Begin Patch" LF hunk+ "*** End Patch" LF?
hunk: "*** Add File: " name LF line+  // A comment.
    | "*** Delete File: " name LF -> deletion
name: /(.+)/
line: "+" /(.*)/ LF
%import common.LF
"""
LISTS = r"""?start: item
item: "(" [item ("," item)~0..3] ")" | "\"" INSIDE "\"" | "nil"i | "a".."c"
INSIDE: /[^"<\n]+/
"""
WORDS = """start: (WORD | QUOTED)+ ";"
%import common.WORD
%import common.ESCAPED_STRING -> QUOTED
%import common.WS
%ignore WS
"""
INPUTS = {
    "patch": (
        ("lark", PATCH),
        ['*** Begin Patch\n*** Add File: a"b\n+say("\\n")\t山\n+\n*** Delete File: c\n*** End Patch\n'],
        ["*** Begin Patch\n*** Add File: a\nb\n*** End Patch"],
    ),
    "notation": (
        ("lark", 'start: ["\\x41\\/"] sign "" _d{2,3} /\\.[^\\n]/i?\nsign: "-" |\n_d: "0".."9"\n'),
        ["A/-12", '123."'],
        ["A/1", "12."],
    ),
    "any text": (("lark", "start: SOURCE\nSOURCE: /[\\s\\S]+/"), ['a\n"b"\\'], [""]),
    "regex": (("regex", r'^\d+\s"[^a-z\d]."$|(?s:x.)'), ['12\n"\\\t"', "x\n"], ['1 "A\n"', "x"]),
    "recursion": (("lark", LISTS), ['(("a\\b\t",NIL),b)'], ["((a)", '"a"b"']),
    "ignored spaces": (("lark", WORDS), ['say \n\n "a b"\tnow;'], ["say 1;"]),
}


class Format:
    """Over single bytes, and a token for each marker unless they are spelt out."""

    def __init__(self, name, schema, is_spelt=False, input_grammar=None, must_call=True):
        markers = [] if is_spelt else list(dict.fromkeys(CALL_FORMATS[name].markers))
        markers = [each for each in markers if each not in ("</parameter>", "</function>")]  # As in Qwen.
        self.parsers = ParserConfig(None, name, {marker: 256 + i for i, marker in enumerate(markers)})
        self.schema = schema | {"type": "object"}
        self.pieces = [*(bytes([byte]) for byte in range(256)), *map(str.encode, markers)]
        tools = [ToolRule(each, json.dumps(self.schema), "p", input_grammar) for each in ("f", "f.g")]
        rules = ReplyRules(self.parsers, "answer", None, tuple(tools), must_call, parallel=True)
        tables = Tables(Alphabet.of(self.pieces, ()))
        self.start = tables.load(jobs.compile_constraint(tables, Constraint("reply", rules.to_json()))).start

    def encode(self, text):
        markers = self.parsers.markers
        pieces = self.parsers.split(text)
        return [token for each in pieces for token in ([markers[each]] if each in markers else each.encode())]

    def allowed(self, matcher):
        matcher.narrow(mask := np.full(9, -1, np.int32))
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    def accepts(self, text):
        matcher = self.start()
        for token in self.encode(text):
            try:
                if token not in self.allowed(matcher):
                    return False
                matcher.advance(token)
            except GrammarFailure:
                return False
        return matcher.is_complete()

    def calls_in(self, text):
        schemas = dict.fromkeys(("f", "f.g"), self.schema)
        parser = make_parser(Syntax(self.parsers, "answer", frozenset(schemas), schemas=schemas), frozenset())
        pieces = self.parsers.split(text)
        symbols = [each for piece in pieces for each in ([piece] if piece in self.parsers.markers else piece)]
        parts = merged(parser.feed([*symbols, FINISH]))
        assert parser.num_whole_calls == len(parts), (text, parts)
        return [(part.name, part.text) for part in parts]

    def samples(self, count):
        """From a writer that favours awkward bytes, and now and then tries to close what is open."""
        draw = random.Random(0)
        form = self.parsers.calls
        closers = [*form.value_ends[:1], *form.markers, "\n</parameter>", "\n*** End Patch", *"\"'}]);"]
        for _ in range(count):
            matcher = self.start()
            written = []
            plan = []
            while len(written) < 600 and not matcher.is_complete():
                allowed = self.allowed(matcher)
                assert allowed, f"a dead end after {bytes(each % 256 for each in written)}"
                if not plan or plan[0] not in allowed:
                    plans = [each for each in map(self.encode, closers) if each[0] in allowed]
                    awkward = [each for each in allowed if each < 128 and each in b'"\\\n <1-[{,n']
                    plain = [each for each in allowed if each < 128] if draw.random() < 0.9 else []
                    plan = [draw.choice((draw.random() < 0.4 and awkward) or plain or allowed)]
                    plan = draw.choice(plans) if plans and draw.random() < 0.35 else plan
                written.append(plan.pop(0))
                matcher.advance(written[-1])
            if matcher.is_complete():
                yield b"".join(self.pieces[token] for token in written).decode()


def spellings(names):
    return [
        pytest.param(name, is_spelt, id=name + " spelt" * is_spelt, marks=[pytest.mark.long] * is_spelt)
        for name in names
        for is_spelt in (False, True)
    ]


@pytest.mark.parametrize("must_call", [False, True])
@pytest.mark.parametrize("is_spelt", [False, True])
@pytest.mark.parametrize("name", CALL_FORMATS)
def test_calls_as_we_write_them_are_allowed_and_read_back(name, is_spelt, must_call):
    own = Format(name, closed(a=SMALL, b=TEXT), is_spelt, must_call=must_call)
    calls = [("f.g", {"a": 10, "b": "x"}), ("f", {"a": 11, "b": "12"})]
    assert own.accepts(text := own.parsers.calls.write(calls))
    assert [(name, json.loads(arguments)) for name, arguments in own.calls_in(text)] == calls
    assert not own.accepts(own.parsers.calls.write([("f", {"a": 1, "b": "x"})]))
    assert own.accepts("Some text.") != must_call


@pytest.mark.parametrize("case", SCHEMAS)
@pytest.mark.parametrize(("name", "is_spelt"), spellings(NOTATIONS))
def test_arguments_are_held_to_their_schema(name, is_spelt, case):
    schema, valid, invalid = SCHEMAS[case]
    own = Format(name, schema, is_spelt)
    for arguments in valid:
        text = own.parsers.calls.write([("f", arguments)])
        assert own.calls_in(text) == [("f", json.dumps(arguments, ensure_ascii=False))]
        is_in_json = name == "gemma4" and case == "sets and tuples"
        assert is_in_json or own.accepts(text), text
    assert not any(own.accepts(own.parsers.calls.write([("f", each)])) for each in invalid)


@pytest.mark.long
@pytest.mark.parametrize("case", SCHEMAS)
@pytest.mark.parametrize(("name", "is_spelt"), spellings(NOTATIONS))
def test_whatever_the_grammar_allows_is_read_as_valid_arguments(name, is_spelt, case):
    own = Format(name, SCHEMAS[case][0], is_spelt)
    calls = [call for text in own.samples(25) for call in own.calls_in(text)]
    assert len(calls) > 5
    for _, arguments in calls:
        validate(arguments, own.schema)


def with_input(name, is_spelt, syntax, definition):
    source = json.dumps({"syntax": syntax, "definition": definition})
    return Format(name, closed(input=TEXT), is_spelt, source), ToolInput(source)


@pytest.mark.parametrize("case", INPUTS)
@pytest.mark.parametrize(("name", "is_spelt"), spellings(["hermes", "qwen3_coder", "pythonic", "gemma4"]))
def test_a_custom_tools_input_is_held_to_its_grammar(name, is_spelt, case):
    given, valid, invalid = INPUTS[case]
    own, grammar = with_input(name, is_spelt, *given)
    for text in (*valid, *invalid):
        assert own.accepts(own.parsers.calls.write([("f", {"input": text})])) == (text in valid), text
        assert grammar.matches(text) == (text in valid)
    # A recursive grammar can allow the tag that should close it. The reply's last check catches that.
    texts = (text for text in own.samples(40) if grammar.is_regular or text.count("</parameter>") < 2)
    inputs = [json.loads(each)["input"] for text in islice(texts, 4) for _, each in own.calls_in(text)]
    assert inputs and all(map(grammar.matches, inputs))
    if given[0] == "regex":
        assert all(re.fullmatch(given[1], each, re.ASCII) for each in inputs)


@pytest.mark.parametrize(
    ("syntax", "definition", "why"),
    [
        ("lark", "start: missing", "missing"),
        ("lark", 'start: %json {"type": "object"}', "%json is not supported"),
        ("lark", 'start: a\na[lazy]: /.*/ "x"', "a has options"),
        ("lark", 'start: A\nA: ~"x"', "~ is not supported"),
        ("regex", "(?=a)b", "look-around"),
    ],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_by_its_path(syntax, definition, why):
    with pytest.raises(Refusal, match=f"the grammar at p cannot be enforced: .*{why}"):
        with_input("hermes", False, syntax, definition)


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"patternProperties": {"^a": TEXT}}, "'patternProperties' at p# cannot be enforced in this model's"),
        (closed(**{"a>b": TEXT}), "the property 'a>b' at p#"),
        (closed(a={"not": SMALL}), "'not' at p#/properties/a"),
    ],
)
def test_a_schema_that_tags_cannot_hold_is_refused(schema, why):
    with pytest.raises(Refusal, match=why):
        Format("qwen3_coder", schema)
