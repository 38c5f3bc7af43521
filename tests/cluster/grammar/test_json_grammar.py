"""Whatever a schema's grammar can write, jsonschema accepts."""

import datetime
import enum
import http.server
import json
import threading
import uuid
from collections import Counter
from typing import Annotated, Literal

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seriatim.cluster.grammar import jobs
from seriatim.cluster.grammar.constraint import Constraint, Refusal
from tests.support.grammars import Compiled, byte_tables, closed, shared_data, validate

TEXT = {"type": "string"}
INTEGER = {"type": "integer"}
FLAG = {"type": "boolean"}
DRAFT4, DRAFT7 = (f"http://json-schema.org/draft-0{number}/schema#" for number in (4, 7))
AWKWARD = [
    "éa",
    "\x01a",
    '"\\',
    "山\x00b",
    "🦉",
    r"\xe9a",
    r"[ \n\r\t]*",
    "[ \n\r\t]*",
    "a\nbasic_escape ::= b",
    "",
]
LIST = {"type": "array", "items": {"$ref": "#/$defs/node"}}
NODE = closed(k={**TEXT, "pattern": r"^(<[\w\-]+>)|([\w\-]+)$"}, sub={"$ref": "#/$defs/list"})

# A schema, its engine, and a text that the grammar must take.
ENFORCED = {
    "any object": ({"type": "object"}, "xgrammar", '{"a": [1.5e3, "\\ud83e\\udd89\\u00e9"],\n  "b": null}'),
    "any value": (True, "xgrammar", "[]"),
    "awkward values": ({"enum": AWKWARD}, "xgrammar", '"éa"'),
    "awkward names": (closed(**dict.fromkeys(AWKWARD, FLAG)), "xgrammar", None),
    "values held to their type": (
        {**TEXT, "enum": [1, "ab", "c"], "not": {"const": "c"}},
        "xgrammar",
        '"ab"',
    ),
    "exact numbers": ({"enum": [2**53, 0.1, {"a": [1]}]}, "llguidance", "0.1"),
    "optional": ({"properties": {"a": FLAG, "b": {"type": ["string", "null"]}}}, "xgrammar", '{"b":null}'),
    "a map": ({"type": "object", "additionalProperties": INTEGER}, "xgrammar", '{"x":1}'),
    "properties and more": ({**closed(a=FLAG), "additionalProperties": INTEGER}, "llguidance", None),
    "required alone": ({"type": "object", "required": ["a", "b"]}, "llguidance", '{"a":1,"b":[]}'),
    "required and unlisted": ({"properties": {"a": FLAG}, "required": ["b"]}, "xgrammar", '{"b":1}'),
    "a property that cannot be": ({"properties": {"a": False, "b": FLAG}}, "llguidance", '{"b":true}'),
    "keywords as names": (closed(**{"not": FLAG, "$ref": FLAG, "uniqueItems": FLAG}), "xgrammar", None),
    "length": ({**TEXT, "minLength": 2, "maxLength": 4}, "llguidance", '"a\\n\\""'),
    "pattern and length": ({**TEXT, "pattern": "^a+$", "maxLength": 3}, "llguidance", '"aaa"'),
    "a quote in a pattern": ({**TEXT, "pattern": '^a"b\\\\.$'}, "llguidance", '"a\\"b\\\\c"'),
    "allOf": ({"allOf": [closed(a=INTEGER), {"properties": {"a": {"minimum": 7}}}]}, "llguidance", '{"a":7}'),
    "anyOf and more": ({**INTEGER, "anyOf": [{"maximum": -5}, {"multipleOf": 7}]}, "llguidance", "14"),
    "integer bounds": ({**INTEGER, "minimum": -13, "exclusiveMaximum": 120}, "xgrammar", "119"),
    "int64": ({**INTEGER, "minimum": -(2**63), "maximum": 2**63 - 1}, "llguidance", "-12345678901234567"),
    "number bounds": ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e-7}, "llguidance", "0.00000005"),
    "below zero": ({"minimum": -0.5, "exclusiveMaximum": 0}, "llguidance", "-0.001"),
    "draft 4": ({"$schema": DRAFT4, **INTEGER, "minimum": 0, "exclusiveMinimum": True}, "xgrammar", "1"),
    "a tuple": (
        {"$schema": DRAFT7, "items": [FLAG, TEXT], "additionalItems": False},
        "llguidance",
        '[true,""]',
    ),
    "prefixItems": ({"prefixItems": [FLAG], "items": INTEGER, "minItems": 2}, "llguidance", "[true,1]"),
    "nothing to be unique": ({"items": FLAG, "maxItems": 1, "uniqueItems": True}, "xgrammar", "[true]"),
    "unevaluated": ({"properties": {"a": FLAG}, "unevaluatedProperties": False}, "xgrammar", "{}"),
    "names by pattern": ({"propertyNames": {"pattern": "^x[0-9]$"}}, "llguidance", '{"x1":2}'),
    "unknown formats": (
        closed(a={**INTEGER, "format": "int32"}, b={**TEXT, "format": "x"}),
        "xgrammar",
        None,
    ),
    "engine options": ({**closed(a=FLAG), "x-guidance": {"lenient": True}}, "xgrammar", None),
    "recursion": ({**LIST, "$defs": {"list": LIST, "node": NODE}}, "llguidance", '[{"k":"<a>","sub":[]}]'),
    "the root again": ({"properties": {"next": {"$ref": "#"}}}, "xgrammar", '{"next":{"next":{}}}'),
    "by id": (
        {"$id": "urn:a", "$ref": "urn:b", "$defs": {"b": {"$id": "urn:b", **FLAG}}},
        "xgrammar",
        "true",
    ),
    "many values": ({"enum": [f"label {number}" for number in range(5000)]}, "llguidance", '"label 4999"'),
    "no properties listed": ({"type": "object", "properties": {}}, "xgrammar", '{"a":1}'),
    "keys by pattern": (
        {"patternProperties": {r"^\w+$": INTEGER}, "required": ["-"]},
        "llguidance",
        '{"-":[],"a":1}',
    ),
    "names by length": ({"propertyNames": {"minLength": 2}, "minProperties": 1}, "llguidance", '{"ab":1}'),
    "a type implied by allOf": ({"allOf": [{"required": ["a"]}, {"required": ["b"]}]}, "llguidance", None),
    "zod's optional": ({"anyOf": [{"not": {}}, FLAG]}, "llguidance", "true"),
    "zod's email": ({"format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[a-c.]+@d$"}, "llguidance", '"a.b@d"'),
    "a decimal": ({"pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"}, "llguidance", '"-.5"'),
    "a pattern beside a format": ({"format": "time", "pattern": r"^{\d\d}[a[]$"}, "llguidance", '"{12}["'),
    "harmless faults": (
        {"$schema": DRAFT4, "items": {"description": None, "required": [], "properties": {"a": FLAG}}},
        "xgrammar",
        "[{}]",
    ),
    "oneOf by range": ({**INTEGER, "oneOf": [{"exclusiveMaximum": 3}, {"minimum": 3}]}, "llguidance", "3"),
    "oneOf by item": (
        {"oneOf": [{"type": "array", "items": i, "minItems": 1} for i in (FLAG, TEXT)]},
        "xgrammar",
        None,
    ),
    "oneOf of references": (
        {
            "type": "object",
            "oneOf": [{"$ref": f"#/$defs/{name}"} for name in "ab"],
            "$defs": {name: {"properties": {name: FLAG}, "required": [name]} for name in "ab"},
        },
        "llguidance",
        '{"a":true}',
    ),
    "oneOf by type": ({"oneOf": [TEXT, INTEGER]}, "xgrammar", "5"),
    "oneOf by property": ({"oneOf": [closed(a=FLAG), closed(b=FLAG)]}, "xgrammar", '{"b":true}'),
    "oneOf by what is required": (
        {"type": "object", "properties": {"a": FLAG, "b": FLAG}, "oneOf": [{"required": [n]} for n in "ab"]},
        "llguidance",
        '{"b":true}',
    ),
}


@pytest.mark.parametrize("name", ENFORCED)
def test_what_the_grammar_writes_is_valid(name):
    schema, engine, example = ENFORCED[name]
    grammar = Compiled(schema)
    assert grammar.engine == engine
    assert example is None or grammar.accepts(example)
    texts = grammar.samples(25)
    assert texts
    for text in texts:
        validate(text, schema)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        (closed(a={"items": closed(), "uniqueItems": True}), "'uniqueItems' at #/properties/a "),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "'oneOf' at # "),
        ({"items": {"oneOf": [closed(a=INTEGER), {"required": ["a"]}]}}, "'oneOf' at #/items "),
        ({"$ref": "#/$defs/a~1b", "$defs": {"a/b": {"not": TEXT}}}, "'not' at #/$defs/a~1b "),
        ({"if": TEXT, "then": {"maxLength": 1}}, "'if' at # "),
        ({"anyOf": [FLAG, {"contains": FLAG}]}, "'contains' at #/anyOf/1 "),
        ({"dependentRequired": {"a": ["b"]}}, "'dependentRequired' at # "),
        ({"dependencies": {"a": ["b"]}}, "'dependencies' at # "),
        ({"propertyNames": {"maxLength": 2, "pattern": "a"}}, "'propertyNames' at # "),
        (
            closed(a={"pattern": "a"}, b={"pattern": "(?=a)"}, c={"maxLength": 1}),
            "'pattern' at #/properties/b ",
        ),
        (closed(a={"pattern": "(a"}), "'pattern' at #/properties/a is not a valid regex"),
        ({**INTEGER, "minimum": 5, "maximum": 4}, "'maximum' at # "),
        ({"type": "array", "minItems": 5, "maxItems": 4}, "'maxItems' at # "),
        ({"enum": []}, "'enum' at # "),
        (closed(a={"enum": []}), "'enum' at #/properties/a "),
        (closed(a={"const": [1234567890123456789]}), "'const' at #/properties/a has an integer past 2^53"),
        ({"minProperties": 2}, "'minProperties' at # "),
        ({"items": {"type": "str"}}, "'type' at #/items is not valid: 'str' is not one of"),
        (closed(a={"minLength": -1}), "'minLength' at #/properties/a is not valid"),
        ({"$ref": "#/x", "x": {"required": 5}}, "'required' at #/x is not valid"),
        ({"$ref": "#"}, "'$ref' at # leads back"),
        ({"anyOf": [FLAG, {"$ref": "#"}]}, "'$ref' at # leads back"),
        (closed(a={"$ref": "#/$defs/gone"}), "'$ref' at #/properties/a names '#/$defs/gone'"),
        ({"anyOf": [{}] * 20_000}, "more than 20000"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_keyword_and_path(schema, named):
    with pytest.raises(Refusal) as refusal:
        Compiled(schema)
    assert named in str(refusal.value)


def test_a_reference_is_never_fetched(tmp_path):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    asked = []
    (tmp_path / "flag.json").write_text(json.dumps(FLAG))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/flag.json"
        for schema in [
            {"$ref": url},
            {"$id": url, "$ref": "other.json"},
            {"$ref": (tmp_path / "flag.json").as_uri()},
            {"enum": [{"a": 1}], "properties": {"a": {"$ref": url}}},  # Only the validator meets this one.
        ]:
            with pytest.raises(Refusal, match="nothing is fetched"):
                Compiled(schema)
        assert Compiled({"$schema": url, **FLAG}).accepts("true")
        server.shutdown()
    assert asked == []


@pytest.mark.parametrize("value", [FLAG, {"allOf": [FLAG, {}]}], ids=["xgrammar", "llguidance"])
def test_whitespace_is_bounded_and_can_be_fixed(value):
    schema = closed(a=value, b={"items": FLAG})
    free = Compiled(schema)
    fixed = Compiled(schema, fixed_whitespace=True)
    answer = {"a": True, "b": [True, False]}
    for layout in ({}, {"separators": (",", ":")}, {"indent": 12}, {"indent": "\t"}):
        assert free.accepts(json.dumps(answer, **layout))
        assert fixed.accepts(json.dumps(answer, **layout)) == (not layout)
    text = json.dumps(answer)
    for endless in (json.dumps(answer, indent=13), text.replace(" ", "\n\n"), text + "\n", " " + text):
        assert not free.accepts(endless)


def test_a_key_cannot_be_written_again_in_another_spelling():
    grammar = Compiled({**closed(a=INTEGER), "additionalProperties": True})
    assert [grammar.accepts(f'{{"a":1,"{key}":"x"}}') for key in ("b", "a", "\\u0061")] == [
        True,
        False,
        False,
    ]


def test_half_a_surrogate_pair_is_never_written():
    assert not any(map(Compiled(TEXT).accepts, ['"\\ud83e"', '"\\udd89"', '"\\ud83e\\u0041"']))


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    days: list[datetime.date] = pydantic.Field(min_length=4, max_length=4)
    built: datetime.datetime
    key: uuid.UUID
    rooms: dict[Colour, tuple[int, bool]]
    share: float = pydantic.Field(gt=0, lt=1)


def test_a_pydantic_model_reads_whatever_its_schema_writes():
    grammar = Compiled(Home.model_json_schema())
    assert {Home.model_validate_json(text).pet.kind for text in grammar.samples(40)} == {"cat", "dog"}
    date = Compiled({"format": "date"})
    days = ["2024-02-29", "2000-02-29", "1900-02-29", "2023-02-29", "2023-04-31", "0000-01-01"]
    assert [date.accepts(f'"{day}"') for day in days] == [True, True, False, False, False, False]


def _schemas(inner):
    names = st.sampled_from("abc")
    branches = st.lists(inner, min_size=1, max_size=3)
    keywords = {
        "type": st.sampled_from(["object", "array", ["object", "null"]]),
        "properties": st.dictionaries(names, inner, max_size=2),
        "required": st.lists(names, unique=True, max_size=2),
        "additionalProperties": inner,
        "patternProperties": st.dictionaries(st.sampled_from(["^a", "b"]), inner, max_size=1),
        "unevaluatedProperties": inner,
        "items": inner,
        "prefixItems": branches,
        **dict.fromkeys(("minItems", "maxItems", "minProperties"), st.integers(0, 2)),
        "uniqueItems": st.just(True),
        "$ref": st.just("#/$defs/leaf"),
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), branches),
    }
    chosen = st.lists(st.sampled_from(sorted(keywords)), min_size=1, max_size=4, unique=True)
    return chosen.flatmap(lambda some: st.fixed_dictionaries({name: keywords[name] for name in some}))


LEAVES = st.sampled_from(
    [
        True,
        False,
        FLAG,
        INTEGER,
        {"const": 1},
        {"enum": [1, "a"]},
        {"maxLength": 1},
        {"minimum": 3},
        {"maximum": 3},
        closed(a=FLAG),
    ]
)


def test_any_mix_of_keywords_is_enforced_or_refused():
    """Refusing everything would not pass, and nor would grammars in which nothing can be written."""
    outcomes = Counter()

    @settings(max_examples=300)
    @given(_schemas(st.recursive(LEAVES, _schemas, max_leaves=5)), LEAVES)
    def check(schema, leaf):
        schema = {**schema, "$defs": {"leaf": leaf}}
        try:
            grammar = Compiled(schema)
        except Refusal as refusal:
            assert len(str(refusal).split()) > 2
            outcomes["refused"] += 1
            return
        texts = grammar.samples(4)
        outcomes["written" if texts else "endless"] += 1
        for text in texts:
            validate(text, schema)

    check()
    assert outcomes["written"] >= 150 and outcomes["endless"] <= 15, outcomes


def test_real_schemas_are_enforced_and_few_are_refused():
    schemas = [json.loads(line)["schema"] for line in shared_data("schemas.jsonl").splitlines()]
    refused = 0
    finished = 0
    for schema in schemas:
        try:
            texts = Compiled(schema).samples(2)
        except Refusal:
            refused += 1
            continue
        finished += bool(texts)
        for text in texts:
            validate(text, schema)
    assert refused <= len(schemas) / 10
    assert finished >= len(schemas) * 0.8


@pytest.mark.parametrize(
    ("schema", "text", "fault"),
    [
        (closed(a=FLAG), '{"a": 1}', "it breaks 'type' at $.a"),
        (closed(a=FLAG), 'x{"a": true}', "it is not JSON"),
        ({"type": "number"}, "NaN", "it is not JSON"),
        (
            {"items": {"$ref": "#"}, "pattern": r"^\p{L}$", "$schema": DRAFT7},
            '["é", "1"]',
            "'pattern' at $[1]",
        ),
        ({"multipleOf": 0.01}, "0.075", "'multipleOf'"),
        ({"multipleOf": 0.01}, "0.07", None),
        ({"pattern": r"^\W$"}, '"é"', None),
    ],
)
def test_the_final_check(schema, text, fault):
    found = jobs.find_fault(byte_tables(), Constraint("json", json.dumps(schema)), None, text, [])
    assert found is None if fault is None else fault in found
