"""Rewrites a schema of any draft into the few keywords that a grammar can enforce.

Whatever matches the result, and repeats no item in its `sets`, is valid by the original. The result may be
narrower: an object that lists its properties gets no others, and a schema with no type gets the one that its
keywords are about.
"""

import re
from typing import Any, NamedTuple

import regex

from seriatim.cluster.grammar.constraint import Refusal, refuse
from seriatim.cluster.grammar.notation import in_rust, without_lookaheads
from seriatim.cluster.grammar.one_of import Simple, keep_apart
from seriatim.cluster.grammar.schema import Part, Schema

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_FARTHEST_BOUND = 10**18  # llguidance refuses the limits of an int64, which many schemas give.
_NEAR_ZERO = 1e-15
BY_TYPE = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
    "array": (
        *("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
        *("uniqueItems", "contains", "unevaluatedItems"),
    ),
    "string": ("minLength", "maxLength", "pattern"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
}
_COUNTS = ("minProperties", "maxProperties", "minItems", "maxItems", "minLength", "maxLength")
_JOINS = ("$ref", "allOf", "anyOf", "oneOf")
# What no engine enforces, with the values that ask for nothing.
_UNENFORCED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), ({},)),
    **dict.fromkeys(("unevaluatedProperties", "unevaluatedItems", "propertyNames"), (True, {})),
    **dict.fromkeys(("contains", "if", "$dynamicRef", "$recursiveRef"), ()),
    "not": (False,),
}
_TYPED = {keyword for keywords in BY_TYPE.values() for keyword in keywords}
_KEYWORDS = {"type", "enum", "const", "format", *_TYPED, *_JOINS, *_UNENFORCED}

_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DATE = (
    "(([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-"
    f"((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
)
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
# Any other format is only a note to the reader. llguidance's own dates have a 29 February in every year.
_FORMATS: dict[str, Simple] = {
    "date": {"pattern": f"^{_DATE}$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^{_DATE}T{_TIME}$"},
    "uuid": {"pattern": "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"},
    **{name: {"format": name} for name in ("duration", "email", "hostname", "ipv4", "ipv6", "uri")},
}


class Site(NamedTuple):
    """A keyword of the result that an engine may refuse, and how the user's schema had it."""

    holder: Simple
    keyword: str
    name: str
    path: str


class Simplified:
    """A schema after simplification."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self.sites: list[Site] = []
        self.nodes: list[Simple] = []
        self.sets: list[tuple[Simple, str]] = []  # Arrays with `uniqueItems`, and their paths.
        self.definitions: dict[str, Simple] = {}
        self._references: dict[tuple[int, bool], str] = {}
        self._pending: list[tuple[Simple, Part, bool]] = []
        self._choices: list[tuple[Simple, Part]] = []
        self._loopless: set[int] = set()
        root = self._simplify(schema.root, joined=False)
        while self._pending:  # Not by recursion, since references can chain for longer than a stack.
            definition, part, joined = self._pending.pop()
            schema.check_part(part)
            self._simplify(part, joined, definition)
        for node, part in self._choices:
            keep_apart(schema, self.definitions, node, part)
        self.root = root

    @property
    def document(self) -> Simple:
        return self.root | ({"$defs": self.definitions} if self.definitions else {})

    def _simplify(self, part: Part, joined: bool, node: Simple | None = None) -> Simple:
        """`joined` says that other schemas apply to the same value, so nothing may be narrowed."""
        node = {} if node is None else node
        self.nodes.append(node)
        if isinstance(part.body, bool) or part.body.get("not") in (True, {}):
            node.update({} if part.body is True else {"enum": []})
            return node
        self._check_for_loop(part, ())
        given = self._in_force(part.body)
        if "enum" in given or "const" in given:
            values = self._values(part, given)
            name = "const" if "const" in given else "enum"
            if _is_rounded(values):
                raise refuse(name, self._schema.path(part), "has an integer past 2^53; give it as a string")
            self._put(node, "enum", values, part, name)
            return node

        joins = [keyword for keyword in _JOINS if keyword in given]
        types = given.get("type") or ([] if joined else _implied_types(given))
        joined |= bool(joins) and (len(given.keys() - {"type"}) > 1 or len(given.get("allOf", ())) > 1)
        if types := [types] if isinstance(types, str) else types:
            node["type"] = types[0] if len(types) == 1 else types
            idle = _TYPED.difference(*(BY_TYPE.get(kind, ()) for kind in types))
            given = {keyword: value for keyword, value in given.items() if keyword not in idle}
        self._object(node, part, given, joined)
        self._array(node, part, given, joined)
        self._scalars(node, part, given)
        self._join(node, part, given, joined)
        for keyword, harmless in _UNENFORCED.items():
            if keyword in given and given[keyword] not in harmless:
                raise refuse(keyword, self._schema.path(part), "cannot be enforced while generating")
        return node

    def _in_force(self, body: dict[str, Any]) -> dict[str, Any]:
        if "$ref" in body and self._schema.refs_stand_alone:
            return {"$ref": body["$ref"]}
        given = {keyword: value for keyword, value in body.items() if keyword in _KEYWORDS}
        for keyword in {"prefixItems", "additionalItems"} - self._schema.keywords:
            given.pop(keyword, None)
        if "then" not in body and "else" not in body:
            given.pop("if", None)
        if "pattern" in given or not isinstance(given.get("format"), str) or given["format"] not in _FORMATS:
            given.pop("format", None)  # A pattern is the stricter word, and the two may not agree.
        return given

    def _check_for_loop(self, part: Part, above: tuple[int, ...]) -> None:
        if not isinstance(part.body, dict) or id(part.body) in self._loopless:
            return
        if id(part.body) in above:
            raise refuse("$ref", self._schema.path(part), "leads back here with nothing in between")
        inner = [self._schema.target(part)] if "$ref" in part.body else []
        for keyword in _JOINS[1:]:
            if isinstance(branches := part.body.get(keyword), list):
                inner += (self._schema.child(part, body) for body in branches)
        for each in inner:
            self._check_for_loop(each, (*above, id(part.body)))
        self._loopless.add(id(part.body))

    def _put(self, node: Simple, keyword: str, value: Any, part: Part, name: str | None = None) -> None:
        node[keyword] = value
        self.sites.append(Site(node, keyword, name or keyword, self._schema.path(part)))

    def _inner(self, part: Part, body: Any, joined: bool) -> Simple:
        return self._simplify(self._schema.child(part, body), joined)

    def _values(self, part: Part, given: dict[str, Any]) -> list[Any]:
        """A list of values can be held to every other keyword here and now."""
        if "const" in given:
            return [given["const"]] if self._schema.accepts(part, given["const"]) else []
        others = part._replace(body={key: value for key, value in part.body.items() if key != "enum"})
        return [value for value in given["enum"] if self._schema.accepts(others, value)]

    def _object(self, node: Simple, part: Part, given: dict[str, Any], joined: bool) -> None:
        if not joined and "unevaluatedProperties" in given:
            given.setdefault("additionalProperties", given.pop("unevaluatedProperties"))
        if not joined and not given.keys() & {"properties", "patternProperties"}:
            self._list_names(part, given)
        properties = dict(given.get("properties", {}))
        required = [*dict.fromkeys(given.get("required", ()))]
        rest = given.get("additionalProperties", True)
        patterns = given.get("patternProperties", {})
        for pattern in patterns:
            self._check_pattern(re, pattern, part, "patternProperties")
        least = given.get("minProperties", 0)
        if (
            (patterns or len(properties) >= max(least, 1))
            and not joined
            and "additionalProperties" not in given
        ):
            rest = False
            properties |= {name: True for name in required if name not in properties}
        if least > max(1, len(required)) and (patterns or rest is not False):
            problem = "cannot be enforced above 1 where keys are free, since one could be written twice"
            raise refuse("minProperties", self._schema.path(part), problem)

        if properties:
            node["properties"] = {
                name: self._inner(part, body, joined or any(re.search(each, name) for each in patterns))
                for name, body in properties.items()
            }
        if required:
            self._put(node, "required", required, part)
        if patterns:
            inner = {in_rust(pattern): self._inner(part, body, True) for pattern, body in patterns.items()}
            self._put(node, "patternProperties", inner, part)
        if rest is not True:
            node["additionalProperties"] = False if rest is False else self._inner(part, rest, joined)

    def _list_names(self, part: Part, given: dict[str, Any]) -> None:
        """Turn the usual kinds of `propertyNames`, a list or a pattern, into keywords that engines have."""
        names = self._schema.child(part, given.get("propertyNames"))
        if isinstance(names.body, dict) and names.body.keys() == {"$ref"}:
            names = self._schema.target(names)
        if not isinstance(names.body, dict) or names.body.get("type", "string") != "string":
            return
        rules = self._in_force(names.body)
        values = given.get("additionalProperties", True)
        rules.pop("type", None)
        if "enum" in rules or "const" in rules:
            given["properties"] = {n: values for n in self._values(names, rules) if isinstance(n, str)}
        elif pattern := _as_pattern(rules):
            given["patternProperties"] = {pattern: values}
        elif rules:
            return
        if rules:
            given["additionalProperties"] = False
        del given["propertyNames"]

    def _array(self, node: Simple, part: Part, given: dict[str, Any], joined: bool) -> None:
        unevaluated = True if joined else given.pop("unevaluatedItems", True)
        leading = given.get("prefixItems", [])
        rest = given.get("items", unevaluated)
        if isinstance(rest, list):
            leading = rest
            rest = given.get("additionalItems", unevaluated)
        if leading:
            node["prefixItems"] = [self._inner(part, body, joined) for body in leading]
        if rest is not True:
            node["items"] = False if rest is False else self._inner(part, rest, joined)
        most = min(given.get("maxItems", 2), len(leading) if rest is False else 2)
        if given.get("uniqueItems") and most > 1:
            self.sets.append((node, self._schema.path(part)))

    def _scalars(self, node: Simple, part: Part, given: dict[str, Any]) -> None:
        for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if isinstance(given.get(exclusive), bool) and given.pop(exclusive) and bound in given:  # Draft 4.
                given[exclusive] = given.pop(bound)
        for keyword in _COUNTS:
            if keyword in given and (given[keyword] or keyword.startswith("max")):
                self._put(node, keyword, int(given[keyword]), part)
        for keyword in given.keys() & {"minimum", "exclusiveMinimum"}:
            given[keyword] = max(given[keyword], -_FARTHEST_BOUND)
        for keyword in given.keys() & {"maximum", "exclusiveMaximum"}:
            given[keyword] = min(given[keyword], _FARTHEST_BOUND)
        # llguidance lets 0 or -0 through an exclusive bound of 0, if the other bound is near.
        if node.get("type") != "integer":
            if given.get("exclusiveMinimum") == 0:
                given["exclusiveMinimum"] = _NEAR_ZERO
            if given.get("exclusiveMaximum") == 0:
                given["exclusiveMaximum"] = -_NEAR_ZERO
        for keyword in _BOUNDS:
            if keyword in given:
                self._put(node, keyword, given[keyword], part)
        if "pattern" in given:
            self._check_pattern(regex, given["pattern"], part, "pattern")
            patterns = [{"pattern": in_rust(each)} for each in without_lookaheads(given["pattern"])]
            self._put(node, "allOf", patterns, part, "pattern")
        if "format" in given and "string" in node.get("type", "string"):
            self._put(node, "allOf", [_format(given)], part, "format")

    def _check_pattern(self, library: Any, pattern: str, part: Part, keyword: str) -> None:
        try:
            library.compile(pattern)
            in_rust(pattern)
        except (library.error, OverflowError, Refusal) as error:
            raise refuse(keyword, self._schema.path(part), f"is not a valid regex: {error}") from None

    def _join(self, node: Simple, part: Part, given: dict[str, Any], joined: bool) -> None:
        together: list[Simple] = []
        for keyword in _JOINS:
            if keyword == "$ref" and keyword in given:
                together.append({"$ref": self._define(self._schema.target(part), joined)})
            elif keyword == "allOf":
                together += (self._inner(part, body, joined) for body in given.get(keyword, ()))
            elif keyword in given:
                together.append({"anyOf": [self._inner(part, body, joined) for body in given[keyword]]})
                if keyword == "oneOf":
                    self._choices.append(({**node, **together[-1]}, part))
        if len(together) == 1 and not node:
            node["anyOf"] = together[0]["anyOf"] if together[0].keys() == {"anyOf"} else together
        elif together:
            name = next(keyword for keyword in _JOINS if keyword in given)
            self._put(node, "allOf", [*node.get("allOf", ()), *together], part, name)

    def _define(self, part: Part, joined: bool) -> str:
        if (key := (id(part.body), joined)) not in self._references:
            self._references[key] = name = f"d{len(self._references)}"
            self.definitions[name] = {}
            self._pending.append((self.definitions[name], part, joined))
        return f"#/$defs/{self._references[key]}"


def _format(given: dict[str, Any]) -> Simple:
    return _FORMATS[given["format"]]


def _as_pattern(rules: dict[str, Any]) -> str | None:
    if rules and rules.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    rules = _format(rules) if rules.keys() == {"format"} else rules
    return rules["pattern"] if rules.keys() == {"pattern"} else None


def _implied_types(given: dict[str, Any]) -> list[str]:
    joined = [body for name in _JOINS[1:] for body in given.get(name, ()) if isinstance(body, dict)]
    if "$ref" in given or any(body.keys() & {"type", "enum", "const", "$ref"} for body in joined):
        return []
    used = set(given).union(*(body for body in given.get("allOf", ()) if isinstance(body, dict)))
    kinds = [kind for kind, keywords in BY_TYPE.items() if kind != "integer" and used.intersection(keywords)]
    return kinds or (["string"] if "format" in given else [])


def _is_rounded(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_rounded, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53
