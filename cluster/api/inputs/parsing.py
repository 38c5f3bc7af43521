"""Parses a request's body into its typed model, or raises an error that names the field."""

import difflib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from seriatim.cluster.api.inputs.fields import Fields
from seriatim.cluster.protocol.errors import RequestError, bad_field

MAX_BODY_BYTES = 32 << 20
MAX_VALUES = 500_000
_MAX_DEPTH = 64
_HEAVY = 1 << 16
_Request = TypeVar("_Request", bound=Fields)


def decode_json(body: bytes, charset: str | None = None) -> Any:
    try:
        text = body.decode(charset or json.detect_encoding(body), "surrogatepass")
        if len(text) > MAX_VALUES and _has_too_many_values(text):
            raise RequestError(f"the body has more than {MAX_VALUES} strings, lists and objects", status=413)
        return json.loads(text)
    except RecursionError:
        raise RequestError(f"the body is nested more than {_MAX_DEPTH} levels deep") from None
    except (ValueError, LookupError) as error:
        raise RequestError(f"the body is not valid JSON: {error}", code="invalid_json") from None


def _has_too_many_values(text: str) -> bool:
    """No stream moves while a body is decoded, and millions of small lists would take many seconds."""
    if text.count('"') + text.count("[") + text.count("{") <= MAX_VALUES:
        return False
    text = text.replace("\\\\", "").replace('\\"', "")
    if (num_strings := text.count('"') // 2) > MAX_VALUES:
        return True
    outside = "".join(text.split('"')[::2])
    return num_strings + outside.count("[") + outside.count("{") > MAX_VALUES


def is_heavy(body: Any) -> bool:
    """Whether it weighs as much as 64k characters. It looks no further than it must."""
    weight = 0
    values = [body]
    while values and weight < _HEAVY:
        value = values.pop()
        value = vars(value) if isinstance(value, BaseModel) else value
        if isinstance(value, str):
            weight += len(value)
        elif isinstance(value, dict | list | tuple) and (weight := weight + 8 * len(value)) < _HEAVY:
            values += value.values() if isinstance(value, dict) else value
    return weight >= _HEAVY


def parse(kind: type[_Request], body: Any) -> tuple[_Request, list[str]]:
    """The request, and the paths of the fields in it that we do not know."""
    if isinstance(body, BaseModel):  # It may have been changed, even in place, since it was validated.
        named = body.model_dump(exclude_unset=True, warnings=False)
        body = named | body.model_dump(exclude_defaults=True, warnings=False)
    if not isinstance(body, Mapping):
        raise RequestError("the body must be a JSON object")
    check_json(body)
    try:
        request = kind.model_validate(body)
    except ValidationError as invalid:
        raise _explain(invalid, body) from None
    return request, list(_unknown_fields(request, ()))


def _path(steps: Sequence[str | int]) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
    return path[:200].encode(errors="backslashreplace").decode()


def check_json(value: Any, steps: tuple[str | int, ...] = ()) -> None:
    """Refuse deep nesting, and half of a surrogate pair, which JSON can spell and nothing can encode."""
    if len(steps) > _MAX_DEPTH:
        raise bad_field(_path(steps[:1]), f"is nested more than {_MAX_DEPTH} levels deep")
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise bad_field(_path(steps), "holds an unpaired surrogate, which is not valid Unicode") from None
    elif isinstance(value, Mapping):
        for key, item in value.items():
            check_json(key, (*steps, str(key)))
            check_json(item, (*steps, str(key)))
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            if type(item) is not int:
                check_json(item, (*steps, index))


def _explain(invalid: ValidationError, body: Any) -> RequestError:
    """Where a field may take several forms, speak of the one that the value came closest to."""
    problems = []
    errors = invalid.errors(include_url=False, include_input=False)
    for error in (error for error in errors if error["loc"][:1] == errors[0]["loc"][:1]):
        value = body
        steps = []
        for step in error["loc"]:  # It also holds the names of union members, which are not in the body.
            in_list = isinstance(value, list | tuple) and isinstance(step, int)
            if in_list or (isinstance(value, Mapping) and step in value):
                value = value[step]
                steps.append(step)
        if error["type"] == "missing" and steps[-1:] != [error["loc"][-1]]:
            steps.append(error["loc"][-1])
        closeness = (len(steps), not error["type"].endswith("_type"))
        problems.append((closeness, _path(steps), _wording(error["msg"]), _code(error["type"])))
    best, path, _, code = max(problems, key=lambda problem: problem[0])
    messages = dict.fromkeys(
        message for closeness, at, message, _ in problems if (closeness, at) == (best, path)
    )
    return bad_field(path, ", or ".join(message[0].lower() + message[1:] for message in messages), code)


def _code(kind: str) -> str:
    """OpenAI's code for that kind of pydantic's errors."""
    if kind == "missing":
        return "missing_required_parameter"
    return "invalid_type" if kind.endswith(("_type", "_parsing")) else "invalid_value"


def _wording(message: str) -> str:
    return message.removeprefix("Value error, ").replace(" after validation", "")


def _unknown_fields(fields: Fields, steps: tuple[str | int, ...], strict: bool = False) -> Iterator[str]:
    """Raises for a field that we know would change the output, and do not honour."""
    strict |= fields.is_strict
    for name, value in (fields.model_extra or {}).items():
        if name in fields.misplaced:
            raise bad_field(_path((*steps, name)), f"belongs in {fields.misplaced[name]}")
        if name in fields.unsupported:
            if value not in fields.unsupported[name]:
                problem = "is not supported, and ignoring it would change the output"
                raise bad_field(_path((*steps, name)), problem, "unsupported_parameter")
        elif name not in fields.bookkeeping:
            if strict:
                close = difflib.get_close_matches(name[:200], list(type(fields).model_fields), n=1)
                problem = "is not a field that this server knows" + (
                    f"; did you mean {close[0]}?" if close else ""
                )
                raise bad_field(_path((*steps, name)), problem, "unknown_parameter")
            yield _path((*steps, name))
    for name in type(fields).model_fields:
        value = getattr(fields, name)
        if isinstance(value, Fields):
            yield from _unknown_fields(value, (*steps, name), strict)
        elif isinstance(value, list) and value and isinstance(value[0], Fields):
            for index, item in enumerate(value):
                yield from _unknown_fields(item, (*steps, name, index), strict)
