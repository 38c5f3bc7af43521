"""A function's schema as the TypeScript that gpt-oss reads, with the same oddities as in its training."""

import json
from collections.abc import Iterator
from typing import Any

from seriatim.cluster.text.messages import Function

_SCALARS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean"}


def declaration(function: Function) -> str:
    lines = (function.description or "").split("\n")
    comments = "".join(f"// {line.removesuffix(chr(13))}\n" for line in (lines if lines[-1] else lines[:-1]))
    parameter = "" if function.parameters is None else f"_: {_type(function.parameters, '')}"
    return f"{comments}type {function.name} = ({parameter}) => any;"


def _get(schema: Any, key: str, kind: type) -> Any:
    """A schema is shown as far as it makes sense, and is never refused here."""
    value = schema.get(key) if isinstance(schema, dict) else None
    return value if isinstance(value, kind) else None


def _strings(schema: Any, key: str) -> list[str]:
    return [each for each in _get(schema, key, list) or () if isinstance(each, str)]


def _type(schema: Any, indent: str) -> str:
    if (variants := _get(schema, "oneOf", list)) is not None:
        return "".join(f"\n{indent} | {_variant(each, indent, True, in_property=False)}" for each in variants)
    if several := _strings(schema, "type"):
        return " | ".join("number" if name == "integer" else name for name in several)
    name = _get(schema, "type", str)
    if name == "object":
        return _object(schema, indent)
    if name == "array":
        return f"{_type(schema['items'], indent)}[]" if "items" in schema else "Array<any>"
    if name == "string" and (values := _strings(schema, "enum")):
        return " | ".join(f'"{value}"' for value in values)
    return _SCALARS.get(name, "any")


def _nullable(schema: Any, indent: str) -> str:
    written = _type(schema, indent)
    return f"{written} | null" if _get(schema, "nullable", bool) and "null" not in written else written


def _default(schema: Any, bare_enums: bool = True) -> list[str]:
    if not isinstance(schema, dict) or "default" not in schema:
        return []
    value = schema["default"]
    is_enum = bool(_get(schema, "enum", list))
    if isinstance(value, str) and (bare_enums or not is_enum):
        return [f"default: {value}" if is_enum else f'default: "{value}"']
    return [f"default: {json.dumps(value, ensure_ascii=False, separators=(',', ':'))}"]


def _variant(schema: Any, indent: str, described: bool, in_property: bool) -> str:
    description = _get(schema, "description", str) if described else None
    notes = ([] if description is None else [description]) + _default(schema, in_property)
    return _nullable(schema, indent + "   ") + (f" // {' '.join(notes)}" if notes else "")


def _object(schema: dict[str, Any], indent: str) -> str:
    description = _get(schema, "description", str)
    required = set(_strings(schema, "required"))
    lines = [
        f"{indent}{line}\n"
        for name, each in (_get(schema, "properties", dict) or {}).items()
        for line in _property(name if name in required else f"{name}?", each, indent)
    ]
    return ("" if description is None else f"{indent}// {description}\n") + f"{{\n{''.join(lines)}{indent}}}"


def _property(label: str, schema: Any, indent: str) -> Iterator[str]:
    description = _get(schema, "description", str)
    is_union = isinstance(schema, dict) and "oneOf" in schema
    if (title := _get(schema, "title", str)) is not None:
        yield from (f"// {title}", "//")
    if description is not None and not is_union:
        yield f"// {description}"
    if _get(schema, "examples", list):
        yield from ("// Examples:", *(f'// - "{each}"' for each in _strings(schema, "examples")))
    if (variants := _get(schema, "oneOf", list)) is None:
        default = "".join(f" // {note}" for note in ([] if is_union else _default(schema)))
        yield f"{label}: {_nullable(schema, indent + '    ')},{default}"
        return
    own = [_get(each, "description", str) for each in variants]
    leads = description is not None and own[:1] != [description]
    yield from (f"// {note}" for note in ([description] if leads else []) + _default(schema))
    yield f"{label}:"
    for index, each in enumerate(variants):
        described = own[index] != description and not (leads and index == 0)
        yield f" | {_variant(each, indent, described, in_property=True)}"
    yield ","
