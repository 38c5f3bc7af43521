"""Regexes, choices, grammars and structural tags."""

import re

import pytest

from seriatim.cluster.grammar import jobs
from seriatim.cluster.grammar.constraint import Refusal
from tests.support.grammars import Compiled, byte_tables, closed

PLAIN = closed(a={"enum": ["é1"]})
COUNTED = closed(a={"type": "string", "maxLength": 2})
GOOD = '{"a": "é1"}'
BAD = '{"a": "é12"}'


@pytest.mark.parametrize(
    "pattern",
    [
        ".{3}",
        r"[^a]\s\S\w\W\d",
        "^a|b$",
        "(?i)ab",
        "a/b\\/c",
        "(?P<n>[é-ü]山)+?",
        "a\nb",
        "",
        r"\Aa\Z",
        r'{"a": \d{,2}}',
        r"[a[b]]\<",
        "[a&&b]",
    ],
)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_regex_means_what_it_means_in_python(pattern):
    texts = Compiled(pattern, "regex").samples(40)
    assert texts
    assert [text for text in texts if not re.fullmatch(pattern, text, re.ASCII)] == []


def test_choices_are_text_and_never_syntax():
    choices = ["", "a|b", '"', "\\", "éa", "\x00", "\n", "🦉", "[a-z]*"]
    assert set(Compiled(choices, "choice").samples(200)) == set(choices)
    many = Compiled([*choices, *map(str, range(5000))], "choice")
    assert (many.engine, all(map(many.accepts, choices)), many.accepts("5000")) == ("llguidance", True, False)


@pytest.mark.parametrize(
    "source",
    [
        "sum: N ('+' N)* // It's a sum.\nN: /[0-9']+/",
        '# Sums.\nroot ::= n ("+" n)*\nn ::= [0-9]+',
        '?start: N ("+" N)*\nN: /[0-9]+/',
        'start: N ("+" N)* // a ::= b\nN: /\\d+/',
    ],
)
def test_a_grammar_is_ebnf_or_lark(source):
    grammar = Compiled(source, "grammar")
    assert [grammar.accepts(text) for text in ("1+22", "1+", "a")] == [True, False, False]


@pytest.mark.parametrize(
    ("kind", "source", "message"),
    [
        ("regex", "(?=a)a", "look-around"),
        ("regex", "a{1,2}+", "possessive"),
        ("grammar", "start: <|end|>", "write it in quotes"),
        ("structural_tag", {"format": {"type": "regex", "pattern": "a^b"}}, "not supported there"),
        ("regex", "a^b", "not supported"),
        ("grammar", "root ::= missing", "missing"),
        ("grammar", "root ::= root", "matches no text"),
        ("grammar", "start: missing", "missing"),
        ("structural_tag", {"format": {"type": "tag"}}, "begin: Field required"),
        (
            "structural_tag",
            {"format": {"type": "json_schema", "json_schema": {}, "style": "qwen_xml"}},
            "'style'",
        ),
        (
            "structural_tag",
            {"structures": [{"begin": "<", "schema": {"not": PLAIN}, "end": ">"}], "triggers": ["<"]},
            "'not' at #/structures/0/schema ",
        ),
        (
            "structural_tag",
            {
                "format": {
                    "type": "sequence",
                    "elements": [{"type": "any_text"}, {"type": "json_schema", "json_schema": COUNTED}],
                }
            },
            "'any_text' at #/format/elements/0 needs xgrammar, and the schema at #/format/elements/1",
        ),
    ],
)
def test_a_bad_one_is_refused_with_its_cause(kind, source, message):
    with pytest.raises(Refusal, match=message):
        Compiled(source, kind)


def formats(schema):
    """Each with texts that it takes and texts that it does not, where @ is an answer to the schema."""
    body = {"type": "json_schema", "json_schema": schema}
    f, g = ({"type": "tag", "begin": f"<f={name}>", "content": body, "end": ["</f>", "."]} for name in "fg")
    thought = {"type": "tag", "begin": "(", "content": {"type": "any_text"}, "end": ")"}
    line = {"type": "regex", "pattern": ".+"}
    triggered = {"type": "triggered_tags", "triggers": ["<f="], "tags": [f, g]}
    listed = {"type": "tags_with_separator", "tags": [f, g], "separator": ","}
    word = {
        "type": "or",
        "elements": [{"type": "const_string", "value": '"é'}, {"type": "const_string", "value": "1"}],
    }
    return [
        (triggered, ["", "a < b", "x<f=f>@</f>y<f=g>@.z"], ["<f=h>", "x<f=f>@", "<f="]),
        ({**triggered, "at_least_one": True}, ["<f=f>@.x<f=g>@."], ["", "x<f=f>@."]),
        ({**triggered, "stop_after_first": True}, ["x", "x<f=f>@."], ["<f=f>@.x"]),
        (listed, ["", "<f=f>@.,<f=g>@."], ["x", "<f=f>@.,"]),
        ({**listed, "at_least_one": True, "stop_after_first": True}, ["<f=g>@."], ["", "<f=f>@.,<f=g>@."]),
        (
            {"type": "sequence", "elements": [{"type": "optional", "content": thought}, body]},
            ["(a\n)@", "@"],
            ["(a))@"],
        ),
        ({"type": "sequence", "elements": [{"type": "plus", "content": word}, body]}, ['1"é@'], ["@"]),
        (
            {"type": "sequence", "elements": [{**thought, "content": line}, body, line]},
            ["(a)@b"],
            ["(\n)@b", "(a)@"],
        ),
        ({"type": "repeat", "min": 2, "max": 3, "content": f}, ["<f=f>@." * 3], ["<f=f>@.", "<f=f>@." * 4]),
    ]


@pytest.mark.parametrize(("schema", "engine"), [(PLAIN, "xgrammar"), (COUNTED, "llguidance")])
def test_a_structural_tag_means_the_same_in_both_engines(schema, engine):
    for described, taken, refused in formats(schema):
        grammar = Compiled({"type": "structural_tag", "format": described}, "structural_tag")
        assert grammar.engine == engine
        assert [text for text in taken if not grammar.accepts(text.replace("@", GOOD))] == []
        wrong = [*refused, *(text.replace("@", BAD) for text in taken if "@" in text)]
        assert [text for text in wrong if grammar.accepts(text.replace("@", GOOD))] == []


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("regex", "a+b"),
        ("regex", r"a+\x{62}"),
        ("choice", ["aab"]),
        ("grammar", 'root ::= "a"+ "b"'),
        ("structural_tag", {"format": {"type": "const_string", "value": "aab"}}),
    ],
)
def test_the_final_check(kind, source):
    grammar = Compiled(source, kind)
    faults = [
        jobs.find_fault(byte_tables(), grammar.constraint, grammar.compiled, text, [*text.encode(), 0])
        for text in ("aab", "aa", "b")
    ]
    assert [fault is None for fault in faults] == [True, False, False]
