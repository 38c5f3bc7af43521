"""A user's JSON schema as its own draft reads it. This is the judge of what is valid."""

import json
from collections.abc import Iterator
from decimal import Decimal, localcontext
from typing import Any, NamedTuple

import jsonschema
import regex
from jsonschema import validators
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with

from seriatim.cluster.grammar.constraint import Refusal, refuse, step

MAX_PARTS = 20_000  # Objects and arrays.
_NOTES = ("title", "description", "examples", "$comment", "format")
# With no `$schema`, a schema is read by the first of these that it is valid in.
_DRAFTS: tuple[Any, ...] = (
    jsonschema.Draft202012Validator,
    jsonschema.Draft7Validator,
    jsonschema.Draft4Validator,
)


class Part(NamedTuple):
    """A subschema, with the `referencing` resolver of its references."""

    body: Any
    resolver: Any


class Schema:
    """One schema, with its validator."""

    def __init__(self, document: Any, path: str = "#") -> None:
        self._paths: dict[int, str] = {}
        self._index(document, path)
        draft = _draft(document, path)
        if isinstance(document, dict):
            document.pop("$schema", None)  # Or a reference to the root would leave our `pattern` behind.
        self.keywords = frozenset(draft.VALIDATORS)
        self.refs_stand_alone = "dependencies" in self.keywords  # Up to draft 7, siblings are ignored.
        self._specification = specification_with(draft.ID_OF(draft.META_SCHEMA))
        # Given a registry, and one with no way to retrieve, jsonschema fetches nothing.
        self._judge: Any = validators.extend(draft, {"pattern": _pattern})
        self._validator = self._judge(document, registry=Registry())
        resource = self._specification.create_resource(document)
        self.root = Part(document, Registry().resolver_with_root(resource))

    def _index(self, value: Any, path: str) -> None:
        if isinstance(value, dict | list):
            self._paths[id(value)] = path
            if len(self._paths) > MAX_PARTS:
                raise Refusal(f"the schema has more than {MAX_PARTS} objects and arrays")
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                self._index(item, step(path, key))

    def path(self, part: Part) -> str:
        return self._paths[id(part.body)]

    def child(self, parent: Part, body: Any) -> Part:
        if not isinstance(body, dict):
            return Part(body, parent.resolver)
        return Part(body, parent.resolver.in_subresource(self._specification.create_resource(body)))

    def target(self, part: Part) -> Part:
        """What the part's `$ref` names."""
        try:
            found = part.resolver.lookup(part.body["$ref"])
        except (Unresolvable, ValueError, TypeError, AttributeError):
            raise refuse("$ref", self.path(part), _missing(part.body["$ref"])) from None
        if not isinstance(found.contents, dict | bool):
            raise refuse("$ref", self.path(part), "names something that is not a schema")
        return Part(found.contents, found.resolver)

    def check_part(self, part: Part) -> None:
        """A reference may lead under an unknown keyword, where the first check did not look."""
        if isinstance(part.body, dict) and (error := _first_fault(self._judge, part.body)):
            raise _invalid(error, self.path(part))

    def accepts(self, part: Part, value: Any) -> bool:
        try:
            return next(self._validator.descend(value, part.body, resolver=part.resolver), None) is None
        except Unresolvable as error:
            raise Refusal(f"a '$ref' {_missing(error.ref)}") from None

    def fault(self, text: str) -> str | None:
        """Why a text is not a valid instance, if it is not."""
        try:
            instance = json.loads(text, parse_constant=_not_json)
        except ValueError as error:
            return f"it is not JSON ({error})"
        try:
            if self._validator.is_valid(instance):
                return None
        except OverflowError:
            pass
        # In binary, 0.07 is no multiple of 0.01, and a long number can round onto an exclusive bound.
        exact = self._judge(json.loads(json.dumps(self.root.body), parse_float=Decimal), registry=Registry())
        with localcontext(prec=10_000):
            fault = next(exact.iter_errors(json.loads(text, parse_float=Decimal)), None)
        return fault and f"it breaks {fault.validator!r} at {fault.json_path[:200]}"


def _missing(reference: Any) -> str:
    return f"names {str(reference)[:200]!r}, which is not in the schema; nothing is fetched"


def _not_json(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def _pattern(validator: Any, pattern: str, instance: Any, schema: Any) -> Iterator[Exception]:
    """JSON Schema's `\\w` and `\\d` are ASCII, and its `\\s` is not. Python has each reading only for all."""
    if isinstance(instance, str) and not any(regex.search(pattern, instance, f) for f in (0, regex.ASCII)):
        yield jsonschema.ValidationError("no match")


def _first_fault(draft: Any, document: Any) -> Any:
    checker = validators.validator_for(draft.META_SCHEMA)(draft.META_SCHEMA, registry=Registry())
    return next(filter(None, map(_cause, checker.iter_errors(document))), None)


def _cause(error: Any) -> Any:
    """The deepest fault behind an error, or None if it is harmless, like a description that is null."""
    last = error.absolute_path[-1] if error.absolute_path else None
    if last in _NOTES and error.validator == "type" and error.validator_value in ("string", "array"):
        return None
    if last == "required" and error.validator in ("minItems", "uniqueItems"):
        return None
    by_branch: dict[int, Any] = {}
    for inner in error.context:
        by_branch[inner.schema_path[0]] = by_branch.get(inner.schema_path[0]) or _cause(inner)
    if not all(by_branch.values()):
        return None
    return max(by_branch.values(), key=lambda cause: len(cause.absolute_path), default=error)


def _invalid(error: Any, path: str) -> Refusal:
    steps = list(error.absolute_path)
    for key in steps[:-1]:
        path = step(path, key)
    return refuse(str(steps[-1]) if steps else "the root", path, f"is not valid: {error.message[:300]}")


def _draft(document: Any, path: str) -> Any:
    if not isinstance(document, dict | bool):
        raise Refusal(f"the schema at {path} must be a JSON object")
    named = isinstance(document, dict) and isinstance(document.get("$schema"), str)
    declared = validators.validator_for(document, default=None) if named else None  # type: ignore[arg-type]
    if declared is jsonschema.Draft3Validator:
        raise refuse("$schema", path, "names draft 3; drafts 4 to 2020-12 are supported")
    faults = []
    for draft in [declared] if declared else _DRAFTS:
        if (fault := _first_fault(draft, document)) is None:
            return draft
        faults.append(fault)
    raise _invalid(faults[0], path)
