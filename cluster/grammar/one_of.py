"""`oneOf` as a plain choice, which is right only if what one branch writes is valid in no other."""

import math
from itertools import permutations
from typing import Any

from seriatim.cluster.grammar.constraint import refuse
from seriatim.cluster.grammar.schema import Part, Schema

Simple = dict[str, Any]  # A schema that `simplify` made.

_DEPTH = 12  # Of the search for a difference.
_ALL_TYPES = frozenset({"object", "array", "string", "number", "boolean", "null"})
_RANGES = {
    "number": ("minimum", "maximum"),
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
}
_TYPE_OF = {dict: "object", list: "array", str: "string", int: "number", float: "number", bool: "boolean"}


def keep_apart(schema: Schema, definitions: dict[str, Simple], node: Simple, part: Part) -> None:
    """`node` has the simplified branches as its `anyOf`, beside the keywords that stood with them."""
    branches = node["anyOf"]
    proof = _Proof(schema, definitions)
    others = [schema.child(part, body) for body in part.body["oneOf"]]
    types = _types(node, _ALL_TYPES)
    for ours, theirs in permutations(range(len(branches)), 2):
        branch = branches[ours]
        other = others[theirs]
        if proof.excludes(branch, other, types, _DEPTH):
            continue
        # An object stays out of the other branch by leaving out a property that only that one requires.
        needed = {*node.get("required", ()), *branch.get("required", ())}
        spare = [name for name in proof.body(other).get("required", ()) if name not in needed]
        if not spare or _types(branch, types) != {"object"} or branch.keys() & {"anyOf", "allOf", "enum"}:
            problem = f"cannot be enforced: what is written for branch {ours} might match branch {theirs} too"
            raise refuse("oneOf", schema.path(part), problem)
        branch.setdefault("properties", {})[spare[0]] = False


def _types(body: dict[str, Any], among: frozenset[str]) -> frozenset[str]:
    """Integers count as numbers, since a number may turn out whole."""
    named = body.get("type", among)
    listed = [named] if isinstance(named, str) else named
    return among & {"number" if kind == "integer" else kind for kind in listed}


class _Proof:
    def __init__(self, schema: Schema, definitions: dict[str, Simple]) -> None:
        self._schema = schema
        self._definitions = definitions

    def body(self, part: Part) -> dict[str, Any]:
        """The keywords that its draft takes notice of."""
        if not isinstance(part.body, dict):
            return {}
        known = {"$ref"} if "$ref" in part.body and self._schema.refs_stand_alone else self._schema.keywords
        return {keyword: value for keyword, value in part.body.items() if keyword in known}

    def excludes(self, ours: Simple | bool, other: Part, types: frozenset[str], depth: int) -> bool:
        """Whether no value of these types that matches `ours` can be valid in `other`. It errs towards no."""
        if ours is False or other.body is False:
            return True
        if isinstance(ours, bool) or not depth:
            return False
        if "enum" in ours:
            return not any(self._schema.accepts(other, value) for value in ours["enum"])
        if "$ref" in ours:
            return self.excludes(self._definitions[ours["$ref"].rpartition("/")[2]], other, types, depth - 1)
        types = _types(ours, types)
        if "anyOf" in ours:
            return all(self.excludes(branch, other, types, depth) for branch in ours["anyOf"])
        if any(self.excludes(each, other, types, depth - 1) for each in ours.get("allOf", ())):
            return True

        theirs = self.body(other)
        shared = _types(theirs, types)
        if "enum" in theirs or "const" in theirs:
            shared &= {
                _TYPE_OF.get(type(value), "null") for value in theirs.get("enum", [theirs.get("const")])
            }
        if all(self._differ(kind, ours, other, depth - 1) for kind in shared):
            return True

        def apart(body: Any) -> bool:
            return self.excludes(ours, self._schema.child(other, body), shared, depth - 1)

        return (
            ("$ref" in theirs and self.excludes(ours, self._schema.target(other), shared, depth - 1))
            or any(map(apart, theirs.get("allOf", ())))
            or any(all(map(apart, theirs[keyword])) for keyword in ("anyOf", "oneOf") if keyword in theirs)
        )

    def _differ(self, kind: str, ours: Simple, other: Part, depth: int) -> bool:
        theirs = self.body(other)
        if kind in _RANGES:
            low, high = _range(kind, ours)
            other_low, other_high = _range(kind, theirs)
            if high < other_low or other_high < low:
                return True
        pairs = []
        if kind == "object":
            names = (*ours.get("required", ()), *theirs.get("required", ()))
            pairs = [(_of(ours, name), _of(theirs, name)) for name in names]
        elif kind == "array" and "prefixItems" not in ours | theirs and ours.get("minItems"):
            pairs = [(ours.get("items", {}), theirs.get("items", {}))]
        return any(self.excludes(a, self._schema.child(other, b), _ALL_TYPES, depth) for a, b in pairs)


def _range(kind: str, body: dict[str, Any]) -> tuple[float, float]:
    low, high = (body.get(name, end) for name, end in zip(_RANGES[kind], (-math.inf, math.inf), strict=True))
    if kind == "number" and type(body.get("exclusiveMinimum")) in (int, float):
        low = max(low, math.nextafter(body["exclusiveMinimum"], math.inf))
    if kind == "number" and type(body.get("exclusiveMaximum")) in (int, float):
        high = min(high, math.nextafter(body["exclusiveMaximum"], -math.inf))
    return low, high


def _of(body: dict[str, Any], name: str) -> Any:
    """A schema that the property has to match."""
    rest = {} if "patternProperties" in body else body.get("additionalProperties", {})
    return body.get("properties", {}).get(name, rest)
