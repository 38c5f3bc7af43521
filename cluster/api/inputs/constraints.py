"""The fields that constrain an answer, in OpenAI's spelling and in both of vLLM's."""

import json
from collections.abc import Iterator
from typing import Any

from seriatim.cluster.api.inputs.fields import ANY_OBJECT, GenerationRequest, ResponseFormat
from seriatim.cluster.api.inputs.parsing import check_json
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.grammar.constraint import Constraint, Kind
from seriatim.cluster.protocol.errors import bad_field

MAX_CONSTRAINT_CHARACTERS = 1 << 20
_KINDS: tuple[Kind, ...] = ("json", "regex", "choice", "grammar")


def has_fixed_whitespace(model: ServedModel, request: GenerationRequest) -> bool:
    asked = bool(request.structured_outputs and request.structured_outputs.disable_any_whitespace)
    return asked or model.settings.structured_outputs_config.disable_any_whitespace


def read_constraint(model: ServedModel, request: GenerationRequest) -> Constraint | None:
    options = request.structured_outputs
    fixed = has_fixed_whitespace(model, request)
    constraints = [
        Constraint(kind, source_of(kind, value, param), fixed, param)
        for param, kind, value in _given(request)
        if value is not None
    ]
    if (
        not constraints
        and options
        and options.model_extra
        and options.model_extra.keys() - options.bookkeeping
    ):
        raise bad_field(
            "structured_outputs", f"needs one of {', '.join(_KINDS)}, json_object or structural_tag"
        )
    if not constraints:
        return None
    first = constraints[0]
    if other := next((each for each in constraints if each != first), None):
        raise bad_field(other.param, f"cannot be combined with {first.param}; give one constraint")
    return first


def _given(request: GenerationRequest) -> Iterator[tuple[str, Kind, Any]]:
    if own := request.own_json_schema():
        param, schema = own
        yield param, "json", schema
    if request.response_format is not None:
        yield from _response_format(request.response_format)
    if (options := request.structured_outputs) is not None:
        values = (options.json_, options.regex, options.choice, options.grammar)
        yield from ((f"structured_outputs.{k}", k, value) for k, value in zip(_KINDS, values, strict=True))
        yield "structured_outputs.json_object", "json", ANY_OBJECT if options.json_object else None
        yield "structured_outputs.structural_tag", "structural_tag", options.structural_tag
    yield from ((f"guided_{kind}", kind, getattr(request, f"guided_{kind}")) for kind in _KINDS)
    yield "structural_tag", "structural_tag", request.structural_tag


def _response_format(given: ResponseFormat) -> Iterator[tuple[str, Kind, Any]]:
    has = {"json_schema": given.json_schema, "structural_tag": given.format or given.structures}
    if given.type in has and not has[given.type]:
        needed = "json_schema" if given.type == "json_schema" else "format"
        raise bad_field(f"response_format.{needed}", f"is required when the type is {given.type}")
    if given.model_extra and "schema" in given.model_extra:
        raise bad_field("response_format.schema", "belongs in json_schema, and the type is then json_schema")
    if stray := next((kind for kind, value in has.items() if value and kind != given.type), None):
        raise bad_field("response_format.type", f"is {given.type}, but the other fields are those of {stray}")
    if given.json_schema is not None:
        if given.json_schema.schema_ is None:  # Usually it is there, one level too high.
            raise bad_field("response_format.json_schema.schema", "is required")
        yield "response_format.json_schema.schema", "json", given.json_schema.schema_
    elif given.type == "json_object":
        yield "response_format", "json", ANY_OBJECT
    elif given.type == "structural_tag":
        names = ("format",) if given.format else ("structures", "triggers")
        yield "response_format", "structural_tag", {name: getattr(given, name) for name in names}


def source_of(kind: Kind, value: Any, param: str) -> str:
    if isinstance(value, str):
        check_size(value, param)
        if kind in ("regex", "grammar"):
            return value
    try:
        if isinstance(value, str):
            check_json(value := json.loads(value), (param,))
        return check_size(
            json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":")), param
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise bad_field(param, f"is not valid JSON: {error}") from None


def check_size(text: str, param: str) -> str:
    if len(text) > MAX_CONSTRAINT_CHARACTERS:
        raise bad_field(param, f"has {len(text)} characters, and the limit is {MAX_CONSTRAINT_CHARACTERS}")
    return text
