"""Arrays with `uniqueItems`: which can be enforced, and what a worker needs to do that.

The grammar has them as plain arrays. `workers/grammar/unique.py` rules out the repeats.
"""

import math
from collections.abc import Iterator
from itertools import permutations, product
from typing import Any

from seriatim.cluster.grammar.constraint import Refusal, refuse
from seriatim.cluster.grammar.json_grammar import NO_FORCING, item_in_lark, llguidance_problem
from seriatim.cluster.grammar.one_of import Simple
from seriatim.cluster.grammar.simplify import Simplified
from seriatim.workers.grammar.engines import byte_matcher
from seriatim.workers.grammar.set_items import ItemGrammar
from seriatim.workers.protocol.grammar import SET_NAME, SetRule

_CONTAINERS = frozenset({"object", "array"})
_ALL_TYPES = _CONTAINERS | {"string", "number", "integer", "boolean", "null"}
_TYPE_OF = {dict: "object", list: "array", str: "string", int: "integer", float: "number", bool: "boolean"}
_ABOUT_ITEMS = {"items", "prefixItems", "minItems", "maxItems"}


class Sets:
    """The `uniqueItems` arrays of all the schemas in one constraint."""

    def __init__(self) -> None:
        self.rules: dict[SetRule, int] = {}  # With their numbers.

    def mark(self, simple: Simplified) -> None:
        """Turn a schema into its part of the probe, where a set also takes an object that names it."""
        if not simple.sets:
            return
        _refuse_merged(simple)
        rules = [_rule(simple, node, path) for node, path in simple.sets]
        for (node, _), rule in zip(simple.sets, rules, strict=True):
            name = f"{SET_NAME}{self.rules.setdefault(rule, len(self.rules))}"
            mark = {"type": "object", "properties": {name: {"type": "null"}}, "additionalProperties": False}
            node["items"] = {"anyOf": [node["items"], mark]}


def _cannot(path: str, why: str) -> Refusal:
    return refuse("uniqueItems", path, f"cannot be enforced {why}")


def _rule(simple: Simplified, node: Simple, path: str) -> SetRule:
    if "prefixItems" in node:
        raise _cannot(path, "on a tuple")
    items = node.get("items", {})
    if (types := _types(simple, items, {})) & _CONTAINERS:
        raise _cannot(path, "unless 'items' beside it allows only strings, numbers, booleans and null")
    reached = {id(each): each for each in _joined(simple, items)}
    definitions = {name: body for name, body in simple.definitions.items() if id(body) in reached}
    lark = f"start: {item_in_lark(simple, items | {'$defs': definitions})}{NO_FORCING}"
    if problem := llguidance_problem(lark):
        raise _cannot(path, f"over these items: {problem}")
    is_free = all(each.keys() <= {"type", "anyOf", "$ref", "minLength"} for each in reached.values())
    rule = SetRule(lark, node.get("maxItems", math.inf), "number" in types, is_free)
    least = node.get("minItems", 0)
    if least > 1 and not ItemGrammar(rule, byte_matcher(lark)).has_values(least):
        raise _cannot(path, f"with a 'minItems' of {least}: its items have too few different values")
    return rule


def _target(simple: Simplified, node: Simple) -> list[Simple]:
    return [simple.definitions[node["$ref"].rpartition("/")[2]]] if "$ref" in node else []


def _types(simple: Simplified, node: Simple, known: dict[int, frozenset[str]]) -> frozenset[str]:
    """Those that a value may have. With "number" comes "integer"."""
    if id(node) not in known:
        named = node.get("type", _ALL_TYPES)
        if "enum" in node:
            named = [_TYPE_OF.get(type(value), "null") for value in node["enum"]]
        types = frozenset([named] if isinstance(named, str) else named)
        types |= {"integer"} if "number" in types else set()
        for each in (*node.get("allOf", ()), *_target(simple, node)):
            types &= _types(simple, each, known)
        if "anyOf" in node:
            types &= {kind for each in node["anyOf"] for kind in _types(simple, each, known)}
        known[id(node)] = types
    return known[id(node)]


def _joined(simple: Simplified, node: Simple) -> list[Simple]:
    """It, and all the schemas that it brings to bear on the same value."""
    found = {}
    pending = [node]
    while pending:
        if id(node := pending.pop()) not in found:
            found[id(node)] = node
            pending += (*node.get("anyOf", ()), *node.get("allOf", ()), *_target(simple, node))
    return list(found.values())


def _refuse_merged(simple: Simplified) -> None:
    """A set's own keywords must be all that there is to know of it, or what is left to write is unknown."""
    paths = {id(node): path for node, path in simple.sets}
    pending: list[tuple[list[Simple], list[Simple]]] = []
    for node in simple.nodes:
        pending += permutations([[node], *(_joined(simple, each) for each in node.get("allOf", ()))], 2)
        patterned = [_joined(simple, each) for each in _schemas(node, "patternProperties")]
        listed = [_joined(simple, each) for each in _schemas(node, "properties")] if patterned else []
        pending += (*permutations(patterned, 2), *product(patterned, listed), *product(listed, patterned))
    seen = set()
    while pending:
        for ours, theirs in product(*pending.pop()):
            if ours is theirs or (id(ours), id(theirs)) in seen:
                continue
            seen.add((id(ours), id(theirs)))
            if id(ours) in paths and theirs.keys() & {"enum", *_ABOUT_ITEMS}:
                raise _cannot(paths[id(ours)], "where another schema describes the same array, as by 'allOf'")
            pending += ((_joined(simple, a), _joined(simple, b)) for a, b in _members(ours, theirs))


def _schemas(node: Simple, *keywords: str) -> list[Simple]:
    found: list[Any] = []
    for keyword in keywords:
        if (value := node.get(keyword)) and keyword in ("properties", "patternProperties"):
            found += value.values()
        else:
            found += value if isinstance(value, list) else [value]
    return [each for each in found if each]


def _members(ours: Simple, theirs: Simple) -> Iterator[tuple[Simple, Simple]]:
    """The pairs of their subschemas that may apply to one property or item."""
    unnamed = ("patternProperties", "additionalProperties")
    items = ("prefixItems", "items")
    if "enum" in theirs:
        yield from product(_schemas(ours, "properties", *unnamed, *items), [theirs])
    named = theirs.get("properties", {})
    for name, member in ours.get("properties", {}).items():
        others = [named[name], *_schemas(theirs, unnamed[0])] if name in named else _schemas(theirs, *unnamed)
        yield from ((member, other) for other in others if member and other)
    yield from product(_schemas(ours, *unnamed), _schemas(theirs, "properties", *unnamed))
    yield from product(_schemas(ours, *items), _schemas(theirs, *items))
