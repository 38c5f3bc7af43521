"""A simplified schema as a grammar, in the notation of the engine that enforces all of it."""

import json
import re
from bisect import bisect_left
from typing import Any

import llguidance
import xgrammar

from seriatim.cluster.grammar.constraint import Refusal, refuse
from seriatim.cluster.grammar.one_of import Simple
from seriatim.cluster.grammar.simplify import Simplified
from seriatim.workers.grammar.engines import LLGUIDANCE_LIMITS

# What may stand between two of JSON's tokens.
_GAPS = [
    "",
    " ",
    *("\n" + " " * count for count in range(25)),
    *("\n" + "\t" * count for count in range(1, 7)),
]
_MOST_SMALL_NODES = 100
MOST_SMALL_VALUES = 200
# Otherwise llguidance allows only one spelling of text that is certain, which bad_words could then rule out.
NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
_SEPARATORS = (", ", ": ")
_FIXED = {"whitespace_flexible": False, "item_separator": _SEPARATORS[0], "key_separator": _SEPARATORS[1]}
_INTEGER_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_PLAIN_KEYWORDS = {"type", "enum", "anyOf", "items", "minItems", "maxItems"}
_PLAIN_KEYWORDS |= {"properties", "required", "additionalProperties"}
_SHORT_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
_HEX = "[0-9A-Fa-f]"
# Half a surrogate pair is JSON by the letter, and most parsers refuse it.
_ESCAPE = (
    rf'["\\/bfnrt] | "u" ([0-9A-CEFa-cef] {_HEX} | [Dd] [0-7]) {_HEX} {_HEX}'
    rf' | "u" [Dd] [89ABab] {_HEX} {_HEX} "\\u" [Dd] [C-Fc-f] {_HEX} {_HEX}'
)


def is_plain(*schemas: Simplified) -> bool:
    """Only what xgrammar is known to enforce, since it compiles the rest too and enforces that in part."""
    return all(not simple.sets and all(map(_is_plain, simple.nodes)) for simple in schemas)


def is_small(*schemas: Simplified) -> bool:
    """xgrammar's time to compile grows with the schema times the vocabulary, and llguidance's does not."""
    nodes = [node for simple in schemas for node in simple.nodes]
    return len(nodes) <= _MOST_SMALL_NODES and sum(len(n.get("enum", ())) for n in nodes) <= MOST_SMALL_VALUES


def _is_exact(value: Any) -> bool:
    return value is None or isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**53)


def _is_plain(node: Simple) -> bool:
    bounds = node.keys() & _INTEGER_BOUNDS if node.get("type") == "integer" else set()
    properties = node.get("properties", {})
    return (
        node.keys() - bounds <= _PLAIN_KEYWORDS
        and ("type" in node or node.keys() <= {"enum"} or node.keys() == {"anyOf"})
        and node.get("enum") != []
        and node.get("items") is not False
        and all(map(_is_exact, [*node.get("enum", ()), *(node[bound] for bound in bounds)]))
        and properties.keys() >= set(node.get("required", ()))
        and (
            not properties or (node.get("additionalProperties") is False and False not in properties.values())
        )
    )


def as_ebnf(simple: Simplified, fixed_whitespace: bool) -> str:
    """xgrammar's own grammar for the schema, with its whitespace bounded.

    Its `max_whitespace_cnt` gives each gap a counted rule of its own, and masks then take ten times as long.
    """
    layout = {"any_whitespace": False, "separators": _SEPARATORS} if fixed_whitespace else {}
    document = json.dumps(simple.document, ensure_ascii=False)
    ebnf = str(xgrammar.Grammar.from_json_schema(document, strict_mode=False, **layout))
    # It prints é as \xe9, and would read that back together with any hex digit that follows.
    ebnf = re.sub(r"\\(x(?=[0-9a-f]{2})|\\)", lambda found: r"\u00" if found[1] == "x" else found[0], ebnf)
    ebnf = re.sub(r"(?m)^basic_escape ::= .*", lambda _: f"basic_escape ::= {_ESCAPE}", ebnf)
    ebnf = re.sub(r"(?<!\(=\()\[ \\n\\r\\t\]\*", "json_gap", ebnf)  # A lookahead need not be bounded.
    return f"{ebnf}\njson_gap ::= {' | '.join(map(json.dumps, _GAPS))}\n"


def as_lark(simple: Simplified, fixed_whitespace: bool) -> str:
    """The body of a Lark rule. If llguidance refuses the schema, this finds the keyword to blame."""
    rule = _lark(simple, fixed_whitespace)
    if not (problem := _problem(rule)):
        return rule

    sites = sorted(simple.sites, key=lambda site: site.keyword != "required")  # It only shows others' faults.

    def fails_with(count: int) -> bool:
        removed = [(site, site.holder.pop(site.keyword, site)) for site in sites[count:]]
        try:
            return bool(_problem(_lark(simple, fixed_whitespace)))
        finally:
            for site, value in removed:
                site.holder.update({} if value is site else {site.keyword: value})

    if not (count := bisect_left(range(len(sites)), True, key=fails_with)) and fails_with(0):
        raise Refusal(f"the schema cannot be enforced: {problem}")
    site = sites[count - 1]
    raise refuse(site.name, site.path, f"cannot be enforced: {problem}")


def _lark(simple: Simplified, fixed_whitespace: bool) -> str:
    options = _FIXED if fixed_whitespace else {"whitespace_pattern": "|".join(filter(None, _GAPS))}
    return _json_rule(simple, simple.document, options)


def item_in_lark(simple: Simplified, item: Simple) -> str:
    """A part of the schema on its own, in the same spellings as it has within the whole."""
    return _json_rule(simple, item, {"whitespace_flexible": False})


def part_in_lark(simple: Simplified, part: Simple) -> str:
    """A part of the schema as one value among arguments that are not JSON."""
    definitions = {"$defs": simple.definitions} if '"$ref"' in json.dumps(part) else {}
    return _json_rule(simple, part | definitions, _FIXED)


def _json_rule(simple: Simplified, body: Simple, options: dict[str, Any]) -> str:
    # With \u, a key could be written a second time in another spelling, and take a value of any type.
    escapes = {} if "\\u00" in json.dumps(simple.document, ensure_ascii=False) else _SHORT_ESCAPES
    return "%json " + json.dumps(body | {"x-guidance": options | escapes}, ensure_ascii=False)


def _problem(rule: str) -> str:
    return llguidance_problem(f"start: {rule}").removeprefix("failed to compile JSON schema: ")


def llguidance_problem(lark: str) -> str:
    """Why llguidance refuses a grammar, if it does, without the copy of our text that it appends."""
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(lark, limits=LLGUIDANCE_LIMITS)
    problem = re.split(r"\n +\d+ \| ", messages[0])[0] if failed else ""
    return " ".join(re.sub(r"^at \d+\(\d+\): (?=failed to compile JSON)", "", problem).split())[:500]
