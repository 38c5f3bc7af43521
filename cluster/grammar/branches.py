"""A simplified schema as a list of alternatives, each of one type or a list of values."""

from seriatim.cluster.grammar.one_of import Simple
from seriatim.cluster.grammar.simplify import BY_TYPE, Simplified
from seriatim.cluster.text.parsers.argument_types import type_of

_TYPES = ("string", "number", "boolean", "null", "array", "object")
_MOST_BRANCHES = 256


class Entangled(Exception):
    """Several schemas describe one value in ways that only an engine can combine."""


def branches_of(simple: Simplified, node: Simple) -> list[Simple]:
    """A string's `allOf` has only patterns and formats, and no other branch has one, or any other join."""
    if "enum" in node:
        return [{"enum": node["enum"]}] if node["enum"] else []
    joined = node.get("allOf", [])
    of_text = [each for each in joined if each and each.keys() <= {"pattern", "format"}]
    own = node | ({"uniqueItems": True} if any(node is each for each, _ in simple.sets) else {})
    types = node.get("type", _TYPES)
    found = [
        {"type": kind}
        | {keyword: own[keyword] for keyword in BY_TYPE.get(kind, ()) if keyword in own}
        | ({"allOf": of_text} if kind == "string" and of_text else {})
        for kind in ([types] if isinstance(types, str) else types)
    ]
    others = [branches_of(simple, each) for each in joined if each not in of_text]
    if "$ref" in node:
        others.append(branches_of(simple, simple.definitions[node["$ref"].rpartition("/")[2]]))
    if "anyOf" in node:
        others.append([branch for each in node["anyOf"] for branch in branches_of(simple, each)])
    for theirs in others:
        found = [both for other in theirs for ours in found if (both := _intersection(ours, other))]
        if len(found) > _MOST_BRANCHES:
            raise Entangled
    return found


def _intersection(first: Simple, second: Simple) -> Simple | None:
    if "enum" in second:
        first, second = second, first
    if "enum" in first:
        if "enum" in second:
            raise Entangled
        values = [each for each in first["enum"] if second["type"] in _with_wider(type_of(each))]
        if values and len(second) > 1:
            raise Entangled
        return {"enum": values} if values else None
    if first["type"] not in _with_wider(second["type"]):
        first, second = second, first
    if first["type"] not in _with_wider(second["type"]):
        return None
    are_containers = first["type"] in ("object", "array") and len(first) > 1 and len(second) > 1
    if are_containers or first.keys() & second.keys() != {"type"}:
        raise Entangled
    return first | second


def _with_wider(kind: str) -> tuple[str, ...]:
    return (kind, "number") if kind == "integer" else (kind,)
