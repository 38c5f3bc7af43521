"""`uniqueItems`: no repeat and no dead end, whatever the tokens, with jsonschema as the judge."""

import enum
import functools
import itertools
import json
import random
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from seriatim.cluster.grammar import jobs
from seriatim.cluster.grammar.constraint import Constraint, Refusal
from seriatim.cluster.grammar.reply_rules import ReplyRules, ToolRule
from seriatim.cluster.text.parsers.config import HARMONY_MARKERS, ParserConfig
from seriatim.workers.grammar.engines import Tables
from seriatim.workers.grammar.masks import mask_words
from seriatim.workers.grammar.matcher import GrammarFailure
from seriatim.workers.protocol.grammar import Alphabet
from tests.support.grammars import Compiled, closed, validate

TEXT, INTEGER, NUMBER, FLAG = ({"type": name} for name in ("string", "integer", "number", "boolean"))
# Tokens that end, hold or open several items at once.
_LONG = (
    '", "," ",\n a" a", a"," a","a b","a" ","a", ","b"] ab "a "a" "a", "a","a" ["a","a" ["a", "", \\n \\", '
    '"] "],["a","a ], ],[ [1,1] [1,1 [1, [1,2, [true,true 1, 1,1 1,1] 2,1, ,1 ,1] ,2, 10 00 000 .0 .0, .0] '
    'e0 e0, e0] e1] 0e 0e0 .0e1] -0 -0] true true, ,true false, ,false null, ,null :[1,1] ":["a","a" é é",'
)
PIECES = [bytes([byte]) for byte in range(256)] + [each.encode() for each in _LONG.split(" ")]
PIECES += [b", ", b'", "', b'a", "a', b'", "b", ', b", 1", b"1, 1", b"[1, 1", b"true, t", b"0" * 9, b"9" * 9]
_PLAIN = set(b'"\\abnu[]{},:-.e012')


def set_of(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True, **more}


def list_of(items, **more):
    return {"type": "array", "items": items, **more}


@functools.cache
def tables():
    return Tables(Alphabet.of(PIECES, ()))


def start_of(schema, fixed_whitespace=False):
    constraint = Constraint("json", json.dumps(schema), fixed_whitespace)
    return tables().load(jobs.compile_constraint(tables(), constraint)).start


def allowed_by(matcher):
    mask = np.full(mask_words(len(PIECES)), -1, np.int32)
    matcher.narrow(mask)
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def after(start, tokens):
    """A matcher that has taken them, if one does."""
    matcher = start()
    try:
        for token in tokens:
            matcher.advance(token)
    except GrammarFailure:
        return None
    return matcher


def write(start, draw, longest=80):
    """Each text so far, with its mask, by a writer that likes to repeat itself. Last, a complete one."""
    matcher = start()
    text = b""
    for _ in range(longest):
        if matcher.is_complete():
            yield text, None
            return
        allowed = allowed_by(matcher)
        assert allowed, f"a dead end after {text}"
        yield text, allowed
        liked = [token for token in allowed if token > 255 or token in _PLAIN]
        going_on = [token for token in liked if b"]" not in PIECES[token]]
        token = draw.choice(draw.choice([going_on] * 6 + [liked] * 3 + [allowed]) or allowed)
        matcher.advance(token)
        text += PIECES[token]


def tagged(first, second):
    """Which of the two an array is shows only after it."""
    return {"anyOf": [closed(a=first, b={"const": 1}), closed(a=second, b={"const": 2})]}


SETS = {
    "strings": set_of(TEXT),
    "short strings": set_of({**TEXT, "maxLength": 1}, minItems=3),
    "a pattern": set_of({**TEXT, "pattern": "^[ab]{0,2}$"}, minItems=6),
    "escapes": set_of({"anyOf": [{"const": "\x01"}, {**TEXT, "pattern": '^[\\n"\\\\]{1,2}$'}]}, minItems=13),
    "integers": set_of(INTEGER, maxItems=6),
    "few integers": set_of({**INTEGER, "minimum": -2, "maximum": 12}, minItems=15),
    "multiples": set_of({**NUMBER, "minimum": 0, "maximum": 2, "multipleOf": 0.5}, minItems=4),
    "numbers": set_of(NUMBER),
    "a range of numbers": set_of({**NUMBER, "minimum": 0, "maximum": 1}, minItems=3),
    "one number": set_of({"anyOf": [{**NUMBER, "minimum": 1, "maximum": 1}, FLAG]}),
    "all types": set_of({"type": ["string", "number", "boolean", "null"]}),
    "a map of sets": {"type": "object", "additionalProperties": set_of(FLAG), "maxProperties": 1},
    "a list of sets": list_of(set_of({"enum": ["a", "b", 1, 2]}), maxItems=3),
    "recursion": {"properties": {"a": set_of(FLAG), "b": {"$ref": "#"}}},
    "a set or a longer list": tagged(set_of(FLAG), list_of({"type": ["boolean", "null"]}, minItems=4)),
    "a set or anything": tagged(set_of({"enum": [1, 2]}), {}),
    "two sets": tagged(set_of({"enum": [1, 2, 10]}, maxItems=2), set_of({"enum": [1, 2, "a"]}, minItems=3)),
    "a set or sets": {"anyOf": [set_of(FLAG), list_of(set_of(FLAG), maxItems=2)]},
    "inherited": {"allOf": [{"properties": {"b": FLAG}, "maxProperties": 2}, closed(a=set_of(FLAG))]},
}


@pytest.mark.parametrize("name", SETS)
def test_what_is_written_has_no_repeat_and_meets_no_dead_end(name):
    start = start_of(SETS[name])
    draw = random.Random(name)
    texts = [text for _ in range(12) for text, allowed in write(start, draw) if allowed is None]
    assert any(b"," in text for text in texts)
    for text in texts:
        validate(text.decode(), SETS[name])


@pytest.mark.parametrize("name", ["strings", "a pattern", "escapes", "numbers", "a list of sets", "two sets"])
def test_a_mask_allows_just_the_tokens_whose_bytes_are_allowed_one_by_one(name):
    start = start_of(SETS[name])
    draw = random.Random(name)
    for text, allowed in itertools.chain(*(write(start, draw, 5) for _ in range(2))):
        if allowed:
            long = range(256, len(PIECES))
            assert [t for t in long if t in allowed] == [t for t in long if after(start, text + PIECES[t])]


@pytest.mark.parametrize("seed", range(8))
def test_a_mask_is_exactly_what_leads_to_a_valid_answer(seed):
    draw = random.Random(seed)
    values = draw.sample(["a", "ab", "b", "", "1", "é", 'a",', 1, 10, 2, -1, 0.5, True, False, None], 4)
    schema = set_of({"enum": values}, minItems=draw.randint(0, 3), maxItems=draw.randint(3, 5))
    lists = (list(each) for length in range(6) for each in itertools.product(values, repeat=length))
    valid = filter(jsonschema.Draft202012Validator(schema).is_valid, lists)
    texts = [json.dumps(each, ensure_ascii=False).encode() for each in valid]
    starts = {text[:length] for text in texts for length in range(len(text) + 1)}
    start = start_of(schema, fixed_whitespace=True)
    for text, allowed in itertools.chain(*(write(start, draw) for _ in range(10))):
        assert (allowed or []) == [token for token, piece in enumerate(PIECES) if text + piece in starts]


@pytest.mark.parametrize(
    ("items", "first", "same", "others"),
    [
        (NUMBER, "1", ["1", "1.0", "1e0", "10E-1", "0.1e+1", "0.99999999999999999"], ["10", "1.01", "1e1"]),
        (NUMBER, "0", ["-0", "0.0", "-0.00", "0e5", "1e-999"], ["0.001", "-0.5"]),
        (NUMBER, "2.50", ["2.5", "25e-1", "2.5000000000000000001"], ["2.0", "2.505", "2.5000000000000004"]),
        (NUMBER, "1e23", ["1" + "0" * 23], ["1e22"]),
        (INTEGER, "0", ["-0"], ["-1"]),
        (INTEGER, str(2**60), [str(2**60)], [str(2**60 + 1)]),
        (TEXT, '"a"', ['"a"', '"\\u0061"'], ['"A"', '"aa"', '""', '"a\\""']),
        ({"anyOf": [TEXT, {"const": "\x01"}]}, '"\\n"', ['"\\u000a"', '"\\u000A"'], ['"\\u000b"', '"\\\\n"']),
        ({"type": ["string", "integer", "boolean"]}, "1", ["1"], ['"1"', "true"]),
    ],
)
def test_items_are_compared_by_value(items, first, same, others):
    grammar = Compiled(set_of(items))
    assert [each for each in same + others if grammar.accepts(f"[{first}, {each}]")] == others


@pytest.mark.parametrize(
    "text", [b"[20,2", b"[1,0", b"[0,0", b"[0,1e-", b"[0.1,0.10000000000", b"[1,0.99999999999"]
)
def test_a_new_number_cannot_become_a_used_one_within_a_token(text):
    start = start_of(set_of(NUMBER))
    long = range(256, len(PIECES))
    allowed = allowed_by(after(start, text))
    assert [t for t in long if t in allowed] == [t for t in long if after(start, text + PIECES[t])]


def test_an_array_that_is_no_set_may_still_repeat():
    kinds = [closed(kind={"const": kind}, a=each(INTEGER)) for kind, each in enumerate((set_of, list_of))]
    grammar = Compiled(closed(note=TEXT, pick={"anyOf": kinds}))
    texts = [json.dumps({"note": "[1, 1]", "pick": {"kind": kind, "a": [1, 1]}}) for kind in (0, 1)]
    assert list(map(grammar.accepts, texts)) == [False, True]
    assert Compiled({"anyOf": [set_of(INTEGER), list_of(TEXT)]}).accepts('["a", "a"]')
    assert not Compiled(list_of(INTEGER, uniqueItems=False)).compiled.sets


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Sets(pydantic.BaseModel):
    tags: set[str] | None
    ids: set[int]
    sizes: frozenset[Literal["s", "m", "l"]] = pydantic.Field(min_length=3)
    colours: set[Colour]
    groups: list[set[bool]] = pydantic.Field(max_length=2)


def test_pydantics_sets_are_enforced():
    schema = Sets.model_json_schema()
    texts = Compiled(schema).samples(30)
    assert any(len(Sets.model_validate_json(text).colours) == 2 for text in texts)
    for text in texts:
        validate(text, schema)


_MARKED = {"<think>": 256, "</think>": 257, "<tool_call>": 258, "</tool_call>": 259}
_CALL = '<think>[1, 1]</think>\n\n[1, 1]<tool_call>\n{"name": "NAME", "arguments": ARGUMENTS}\n</tool_call>'


@pytest.mark.parametrize(
    ("parsers", "said"),
    [
        (ParserConfig("qwen3", "hermes"), _CALL),
        (ParserConfig("qwen3", "hermes", _MARKED), _CALL),
        (ParserConfig(None, "granite"), '[{"name": "NAME", "arguments": ARGUMENTS}]'),
        (
            ParserConfig("openai_gptoss", "openai", dict(zip(HARMONY_MARKERS, itertools.count(256)))),
            "<|channel|>analysis<|message|>[1, 1]<|end|><|start|>assistant"
            "<|channel|>commentary to=functions.NAME json<|message|>ARGUMENTS<|call|>",
        ),
    ],
    ids=["spelt out", "markers", "bare", "harmony"],
)
def test_in_a_reply_only_the_tool_that_has_a_set_is_held_to_it(parsers, said):
    def takes(name, items):
        text = said.replace("NAME", name).replace("ARGUMENTS", json.dumps({"a": items}))
        for marker, token in parsers.markers.items():
            text = text.replace(marker, chr(token))
        return (matcher := after(start, map(ord, text))) is not None and matcher.is_complete()

    tools = [ToolRule(each.__name__, json.dumps(closed(a=each(INTEGER))), "") for each in (set_of, list_of)]
    opening = "undecided" if parsers.reasoning else "answer"
    rules = ReplyRules(parsers, opening, None, tuple(tools), must_call=False, parallel=True)
    own = Tables(Alphabet.of([*PIECES[:256], *map(str.encode, parsers.markers)], ()))
    start = own.load(jobs.compile_constraint(own, Constraint("reply", rules.to_json()))).start
    assert [takes("set_of", [1, 2]), takes("set_of", [1, 1]), takes("list_of", [1, 1])] == [True, False, True]


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        (set_of(closed(b=FLAG)), "unless 'items'"),
        (set_of({"anyOf": [TEXT, list_of(TEXT)]}), "unless 'items'"),
        (set_of({"enum": [1, [2]]}), "unless 'items'"),
        ({"type": "array", "uniqueItems": True}, "unless 'items'"),
        (set_of(TEXT, prefixItems=[TEXT]), "on a tuple"),
        (set_of(FLAG, minItems=3), "too few"),
        (set_of({"enum": [0, 1, 1.0]}, minItems=3), "too few"),
        (set_of({**NUMBER, "minimum": 1, "maximum": 1}, minItems=2), "too few"),
        (set_of({**INTEGER, "minimum": -2, "maximum": 12}, minItems=16), "too few"),
        (set_of({**TEXT, "pattern": "^[ab]{0,2}$"}, minItems=8), "too few"),
        (SETS["escapes"] | {"minItems": 14}, "too few"),
        (set_of(INTEGER, allOf=[{"items": {"enum": [1]}}]), "another schema"),
    ],
)
def test_a_set_that_cannot_be_enforced_is_refused_by_its_path(schema, why):
    with pytest.raises(Refusal, match=f"'uniqueItems' at #/properties/a cannot be enforced .*{why}"):
        Compiled(closed(a=schema))


def test_a_set_is_refused_where_it_could_go_unnoticed():
    for other in (
        closed(a=list_of(INTEGER)),
        {"additionalProperties": {"minItems": 3}},
        {"const": {"a": []}},
    ):
        with pytest.raises(Refusal, match="'uniqueItems' at #/allOf/0/properties/a "):
            Compiled({"allOf": [closed(a=set_of(INTEGER)), other]})
    with pytest.raises(Refusal, match=r"'uniqueItems' at #/format/json_schema .* structural tag"):
        Compiled({"format": {"type": "json_schema", "json_schema": set_of(TEXT)}}, "structural_tag")
