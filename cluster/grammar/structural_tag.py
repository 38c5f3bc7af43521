"""Structural tags, which are xgrammar's way to describe text with constrained parts in it.

Their schemas are held to the same rules as any other. If one needs llguidance, the whole tag goes there.
"""

import json
from collections.abc import Iterator
from typing import Any

import xgrammar
from pydantic import ValidationError

from seriatim.cluster.grammar.constraint import Refusal, refuse, step
from seriatim.cluster.grammar.json_grammar import as_ebnf, as_lark, is_plain
from seriatim.cluster.grammar.notation import in_lark, in_xgrammar, literal
from seriatim.cluster.grammar.schema import Schema
from seriatim.cluster.grammar.simplify import Simplified

Format = dict[str, Any]
_REPEATS = {"optional": "?", "star": "*", "plus": "+"}


class StructuralTag:
    """One structural tag, checked and ready for either engine."""

    def __init__(self, source: str, fixed_whitespace: bool) -> None:
        self._fixed_whitespace = fixed_whitespace
        given = json.loads(source)
        self._format = _validated(given)
        self._paths: dict[int, str] = {}
        self._schemas: dict[int, Simplified] = {}
        self._rules: list[str] = []
        self._parts = list(self._walk(self._format, "#/format"))
        for index, part in enumerate(part for part in self._parts if part["type"] == "json_schema"):
            path = self._paths[id(part)]
            for keyword, usual in (("style", "json"), ("excludes", [])):
                if part.get(keyword, usual) != usual:
                    raise refuse(keyword, path, "is not supported")
            path = step(path, "json_schema") if "format" in given else f"#/structures/{index}/schema"
            self._schemas[id(part)] = simple = Simplified(Schema(part["json_schema"], path))
            if simple.sets:  # A tag's other parts may read the same text, and hide that it is a set.
                raise refuse("uniqueItems", simple.sets[0][1], "cannot be enforced in a structural tag")

    def _walk(self, value: Any, path: str) -> Iterator[Format]:
        if isinstance(value, dict):
            self._paths[id(value)] = path
            if value["type"] == "qwen_xml_parameter":
                raise refuse(value["type"], path, "is not supported")
            yield value
        if isinstance(value, dict | list):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from self._walk(item, step(path, key)) if key != "json_schema" else ()

    @property
    def token_ids(self) -> set[int]:
        """Those that it names by number."""
        return {part["token"] for part in self._parts if isinstance(part.get("token"), int)} | {
            token
            for part in self._parts
            for token in (*part.get("trigger_tokens", ()), *(rule[0] for rule in part.get("rules", ())))
            if isinstance(token, int)
        }

    @property
    def schemas(self) -> list[Simplified]:
        return list(self._schemas.values())

    def for_xgrammar(self) -> str:
        def rewrite(value: Any) -> Any:
            if id(value) in self._schemas:
                return {
                    "type": "grammar",
                    "grammar": as_ebnf(self._schemas[id(value)], self._fixed_whitespace),
                }
            if isinstance(value, dict) and value["type"] == "regex":
                return {"type": "regex", "pattern": in_xgrammar(value["pattern"])}
            if isinstance(value, dict):
                return {key: rewrite(item) for key, item in value.items()}
            return list(map(rewrite, value)) if isinstance(value, list) else value

        return json.dumps({"type": "structural_tag", "format": rewrite(self._format)}, ensure_ascii=False)

    def as_lark(self) -> str:
        start = self._lark(self._format, last=True)
        return "\n".join([f"start: {start}", *self._rules, "TEXT: /(?s:.*)/"])

    def _rule(self, body: str, options: str = "") -> str:
        self._rules.append(f"r{len(self._rules)}{options}: {body}")
        return f"r{len(self._rules) - 1}"

    def _lark(self, part: Format, last: bool = False) -> str:
        """Free text or a regex would swallow what follows it, so it has to be `last` or fill a tag."""
        kind = part["type"]
        if kind == "const_string":
            return literal(part["value"])
        if kind == "regex" and last:
            return in_lark(part["pattern"])
        if kind == "json_schema":
            return self._rule(as_lark(self._schemas[id(part)], self._fixed_whitespace))
        if kind in ("sequence", "or"):
            count = len(part["elements"])
            inner = [
                self._lark(each, last and (kind == "or" or index == count))
                for index, each in enumerate(part["elements"], 1)
            ]
            return f"({(' ' if kind == 'sequence' else ' | ').join(inner)})"
        if kind in _REPEATS:
            return f"({self._lark(part['content'], last and kind == 'optional')}){_REPEATS[kind]}"
        if kind == "repeat":
            return (
                f"({self._lark(part['content'])}){{{part['min']},{'' if part['max'] < 0 else part['max']}}}"
            )
        if kind == "tag":
            return self._tag(part)
        if kind == "tags_with_separator":
            tags = self._rule(" | ".join(map(self._tag, part["tags"])))
            more = "" if part["stop_after_first"] else f"({literal(part['separator'])} {tags})*"
            return f"({tags} {more}){'' if part['at_least_one'] else '?'}"
        if last and _is_free(part):
            return "TEXT" if kind == "any_text" else self._triggered(part)
        raise self._cannot_mix(part)

    def _cannot_mix(self, part: Format) -> Refusal:
        path = next((self._paths[key] for key, simple in self._schemas.items() if not is_plain(simple)), "#")
        problem = f"needs xgrammar, and the schema at {path} needs llguidance; see docs/structured-output.md"
        return refuse(part["type"], self._paths[id(part)], problem)

    def _tag(self, tag: Format, trigger: str = "") -> str:
        """All of it that follows the trigger."""
        ends = tag["end"] if isinstance(tag["end"], list) else [tag["end"]]
        if not all(isinstance(marker, str) for marker in (tag["begin"], *ends)):
            raise self._cannot_mix(tag)
        begin = literal(tag["begin"][len(trigger) :])
        end = f"({' | '.join(map(literal, ends))})"
        if tag["content"]["type"] == "any_text" and _is_free(tag["content"]) and all(ends):
            return f"({begin} {self._rule(f'TEXT {end}', '[lazy]')})"
        if tag["content"]["type"] == "regex" and all(ends):
            inside = in_lark(tag["content"]["pattern"])
            return f"({begin} {self._rule(f'{inside} {end}', '[lazy]')})"
        return f"({begin} {self._lark(tag['content'])} {end})"

    def _triggered(self, part: Format) -> str:
        opening = []
        later = []
        for tag in part["tags"]:
            begin = tag["begin"] if isinstance(tag["begin"], str) else ""
            if len(triggers := [each for each in part["triggers"] if each and begin.startswith(each)]) != 1:
                raise refuse("begin", self._paths[id(tag)], "must start with exactly one of the triggers")
            trigger = literal(triggers[0])
            rest = self._rule(self._tag(tag, triggers[0]))
            opening.append(f"{trigger} {rest}")
            later.append(f"{self._rule(f'TEXT {trigger}', '[lazy]')} {rest}")
        first = f"({' | '.join(opening)})"
        more = f"({' | '.join(later)})"
        if part["stop_after_first"]:
            return first if part["at_least_one"] else f"({more} | TEXT)"
        return f"({first if part['at_least_one'] else ''} {more}* TEXT)"


def _is_free(part: Format) -> bool:
    limited = part.get("excludes") or part.keys() & {"max_tokens", "max_chars"}
    return part["type"] in ("any_text", "triggered_tags") and not limited


def _validated(given: Any) -> Format:
    """The format, with its defaults filled in. The older form lists `structures` and `triggers`."""
    try:
        if isinstance(given, dict) and "format" not in given and "structures" in given:
            tags = [xgrammar.StructuralTagItem.model_validate(each) for each in given["structures"]]
            tag = xgrammar.StructuralTag.from_legacy_structural_tag(tags, given.get("triggers", []))
        else:
            tag = xgrammar.StructuralTag.model_validate(given)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise Refusal(f"{'.'.join(map(str, error['loc'])) or 'the tag'}: {error['msg'][:300]}") from None
    except (TypeError, ValueError) as error:
        raise Refusal(f"`structures` must list objects, each with a JSON schema ({error})") from None
    described: Format = tag.format.model_dump(mode="json", exclude_none=True)
    return described
