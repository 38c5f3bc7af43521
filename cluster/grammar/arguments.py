"""A tool's schema as a grammar for its arguments, in a notation that is not JSON."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import llguidance

from seriatim.cluster.grammar import regexes
from seriatim.cluster.grammar.branches import Entangled, branches_of
from seriatim.cluster.grammar.constraint import Refusal, refuse
from seriatim.cluster.grammar.json_grammar import part_in_lark
from seriatim.cluster.grammar.lark_writer import ANY_TEXT, LarkWriter, either
from seriatim.cluster.grammar.notation import literal
from seriatim.cluster.grammar.one_of import Simple
from seriatim.cluster.grammar.simplify import Simplified
from seriatim.cluster.grammar.tool_input import ToolInput
from seriatim.cluster.text.messages import INPUT_KEY
from seriatim.cluster.text.parsers.argument_types import type_of
from seriatim.cluster.text.parsers.notations import BARE_KEY, PYTHON_WORDS, Literals, Parameters, as_json
from seriatim.cluster.text.parsers.parameter_calls import LONGEST_KEY

_ANY_VALUE: Simple = {}
_WALKED = {"type", "properties", "required", "additionalProperties"}
_CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
_NOT_HERE = "cannot be enforced in this model's format of calls"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_GROUP = "[0-9A-Fa-f]{1,4}"
_CLOCK = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
# The engine knows these only inside JSON's quotes. Each has the usual spellings, and none that is wrong.
_FORMATS = {
    "duration": f"P([0-9]+W|{_CLOCK}|([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK})?)",
    "email": rf"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": f"{_GROUP}(:{_GROUP}){{7}}|({_GROUP}(:{_GROUP}){{0,3}})?::({_GROUP}(:{_GROUP}){{0,2}})?",
    "uri": r"[A-Za-z][A-Za-z0-9+.-]*:PART*(#PART*)?".replace(
        "PART", r"([A-Za-z0-9._~!$&'()*+,;=:@\/?-]|%[0-9A-Fa-f]{2})"
    ),
}
# How a text begins that the parser may take for a value of each type.
_BEGINNINGS = {"number": "[-0-9]", "integer": "[-0-9]", "array": r"\[", "object": r"\{"}
_BEGINNINGS |= {"boolean": "([Tt]rue|[Ff]alse)", "null": "(null|None)"}
_SINGLE_QUOTED = r"""/'([^'\\\x00-\x1f]|\\['"\\nrt])*'/"""


def input_in_quotes(writer: LarkWriter, grammar: ToolInput) -> str:
    """A custom tool's input as a JSON string."""
    quote = literal('"')
    if grammar.is_regular:
        return writer.terminal(f"{quote} {grammar.as_terminal(writer, is_escaped=True)} {quote}")
    return f"{quote} {grammar.as_rule(writer, is_escaped=True)} {quote}"


def _unescaped_input(writer: LarkWriter, grammar: ToolInput, closer: str, ends: Sequence[str]) -> str:
    if grammar.is_regular:
        return writer.closed_by(grammar.as_terminal(writer, is_escaped=False), closer, ends)
    return f"{grammar.as_rule(writer, is_escaped=False)} {writer.framing(closer)}"


def _text(branch: Simple) -> str:
    """A terminal's body, for a string with no quotes and no escapes."""
    patterns = [f"(?s:.{{{branch.get('minLength', 0)},{branch.get('maxLength', '')}}})"]
    for each in branch.get("allOf", ()):
        if "format" in each:
            patterns.append(_FORMATS[each["format"]])
        else:
            patterns.append(
                regexes.without_anchors(llguidance.regex_to_lark(each["pattern"], "dw"), "(?s:.*)")
            )
    return " & ".join(f"/{pattern}/" for pattern in patterns)


def _spellings(value: Any) -> list[str]:
    """Of a value that is no string."""
    return [as_json(value), *(word for word, same in PYTHON_WORDS.items() if same == as_json(value))]


def _values(branch: Simple) -> list[Any]:
    """All that it allows, if it lists them or its type does."""
    return list(branch.get("enum") or _CONSTANTS.get(branch["type"], ()))


class ArgumentGrammar(ABC):
    """Writes the rules of one tool's arguments. `path` is that of its schema."""

    def __init__(self, writer: LarkWriter, simple: Simplified, path: str) -> None:
        self._writer = writer
        self._simple = simple
        self._path = path

    def as_rule(self) -> str:
        try:
            branches = branches_of(self._simple, self._simple.root)
        except Entangled:
            raise Refusal(f"the schemas that are joined at {self._path} {_NOT_HERE}") from None
        for keyword in (keyword for branch in branches for keyword in branch.keys() - _WALKED):
            raise refuse(keyword, self._path, _NOT_HERE)
        return self._writer.rule(either(map(self._arguments, branches)))

    @abstractmethod
    def of_input(self, grammar: ToolInput) -> str:
        """The one argument of a custom tool."""

    @abstractmethod
    def _arguments(self, branch: Simple) -> str:
        """The members of the outermost object."""

    def _members(
        self,
        branch: Simple,
        keys: Callable[[dict[str, Any]], list[str]],
        member: Callable[[str, Simple], str],
        unlisted: Callable[[list[str], Simple], str],
        comma: str,
    ) -> str:
        """An object's listed members, in the order that `keys` gives, and then any others that it allows."""
        rule = self._writer.rule
        others = branch.get("additionalProperties", _ANY_VALUE)
        required = branch.get("required", ())
        listed = dict(branch.get("properties", {}))
        listed |= {key: others or _ANY_VALUE for key in required if key not in listed}
        # From the last member back: what may be written with nothing before it, and with something.
        first = later = '""'
        if others is not False and others.get("enum") != []:
            other = rule(unlisted(list(listed), others))
            later = rule(f"({comma} {other})*")
            first = rule(f"({other} {later})?")
        for key in reversed(keys(listed)):
            if listed[key].get("enum") == []:
                continue
            own = rule(member(key, listed[key]))
            first = rule(f"{own} {later}" + ("" if key in required else f" | {first}"))
            later = rule(f"({comma} {own}){'' if key in required else '?'} {later}")
        return first

    def _in_json(self, node: Simple) -> str:
        plain = {keyword: value for keyword, value in node.items() if keyword != "uniqueItems"}
        return self._writer.rule(part_in_lark(self._simple, plain))


class ParameterGrammar(ArgumentGrammar):
    """For `Parameters`. No string is allowed that the parser would read as a value that is not."""

    def __init__(
        self, writer: LarkWriter, simple: Simplified, path: str, tags: Parameters, ends: Sequence[str]
    ) -> None:
        super().__init__(writer, simple, path)
        self._tags = tags
        self._ends = ends

    def of_input(self, grammar: ToolInput) -> str:
        value = _unescaped_input(self._writer, grammar, self._tags.after_value, self._ends)
        return f"{self._key(INPUT_KEY)} {value}"

    def _arguments(self, branch: Simple) -> str:
        def member(key: str, node: Simple) -> str:
            return f"{self._key(key)} {self._value(key, node)}"

        return self._members(branch, list, member, self._unlisted, "")

    def _key(self, key: str) -> str:
        if key != key.strip() or len(key) > LONGEST_KEY or set(key) & set("<>\n"):
            raise Refusal(f"the property {key[:200]!r} at {self._path} {_NOT_HERE}")
        return self._writer.framing(self._tags.before_key + key + self._tags.before_value)

    def _unlisted(self, listed: list[str], node: Simple) -> str:
        names = rf"/[^\s<>]{{1,{LONGEST_KEY}}}/" + "".join(f" & ~{literal(key)}" for key in listed)
        key = self._writer.closed_by(names, self._tags.before_value, ())
        return f"{self._writer.framing(self._tags.before_key)} {key} {self._value('*', node)}"

    def _value(self, key: str, node: Simple) -> str:
        try:
            branches = branches_of(self._simple, node)
        except Entangled:
            return self._entangled(key, node)
        writer = self._writer
        closer = self._tags.after_value
        texts = [_text(branch) for branch in branches if branch.get("type") == "string"]
        others = [branch for branch in branches if branch.get("type") != "string"]
        if {"type": "string"} in branches:  # Any text will do, so only a value with rules needs its own.
            others = [branch for branch in others if branch.keys() != {"type"}]
        ruled = {branch["type"] for branch in others if "type" in branch and len(branch) > 1}
        ruled |= {type_of(value) for branch in others for value in branch.get("enum", ())} - {"string"}
        apart = "".join(rf" & ~/\s*{_BEGINNINGS[kind]}(?s:.*)/" for kind in sorted(ruled))
        texts = [text + apart for text in texts]
        for value in (value for branch in others for value in _values(branch)):
            texts += map(literal, [value] if isinstance(value, str) else _spellings(value))
        options = [f"{self._in_json(each)} {writer.framing(closer)}" for each in others if not _values(each)]
        if texts:
            options.append(writer.closed_by(either(f"({text})" for text in texts), closer, self._ends))
        if not options:
            raise Refusal(f"the property {key[:200]!r} at {self._path} allows no value")
        return either(options)

    def _entangled(self, key: str, node: Simple) -> str:
        """The engine can combine the schemas of whatever is written as JSON, which a string is not."""
        types = node.get("type", ("object", "array", "number", "boolean", "null"))
        if not (
            kept := [kind for kind in ([types] if isinstance(types, str) else types) if kind != "string"]
        ):
            raise Refusal(f"the schemas that are joined for {key[:200]!r} at {self._path} {_NOT_HERE}")
        return f"{self._in_json(node | {'type': kept})} {self._writer.framing(self._tags.after_value)}"


class LiteralGrammar(ArgumentGrammar):
    """For `Literals`. A value whose schema cannot be followed part by part is written as JSON."""

    _COMMA = "/, ?/"

    def __init__(self, writer: LarkWriter, simple: Simplified, path: str, style: Literals) -> None:
        super().__init__(writer, simple, path)
        self._style = style
        self._rules: dict[int, str] = {}

    def of_input(self, grammar: ToolInput) -> str:
        key = literal(self._style.key(INPUT_KEY, is_nested=False))
        if not (quote := self._style.quote):
            return f"{key} {input_in_quotes(self._writer, grammar)}"
        return (
            f"{key} {self._writer.framing(quote)} {_unescaped_input(self._writer, grammar, quote, [quote])}"
        )

    def _arguments(self, branch: Simple, is_nested: bool = False) -> str:
        style = self._style

        def member(key: str, node: Simple) -> str:
            return f"{literal(style.key(key, is_nested))} {self._value(node)}"

        def unlisted(listed: list[str], node: Simple) -> str:
            is_quoted = is_nested and not style.quote
            key = r'/"[^"\\\x00-\x1f]*": /' if is_quoted else f"/{BARE_KEY}{style.assign}/"
            key += "".join(f" & ~{literal(style.key(each, is_nested))}" for each in listed)
            return f"{self._writer.terminal(key)} {self._value(node)}"

        return self._members(branch, style.in_order, member, unlisted, self._COMMA)

    def _value(self, node: Simple) -> str:
        node = node or _ANY_VALUE
        if id(node) not in self._rules:
            self._rules[id(node)] = name = self._writer.new_name()
            try:
                options = [self._branch(branch) for branch in branches_of(self._simple, node)]
            except Entangled:
                options = []
            self._writer.lines.append(f"{name}: {' | '.join(options) or self._in_json(node)}")
        return self._rules[id(node)]

    def _branch(self, branch: Simple) -> str:
        if values := _values(branch):
            return either(map(self._constant, values))
        if branch["type"] == "string":
            return self._string(branch)
        if branch["type"] == "object" and branch.keys() <= _WALKED:
            return f'"{{" {self._arguments(branch, is_nested=True)} "}}"'
        is_list = branch["type"] == "array" and branch.keys() <= {"type", "items", "minItems", "maxItems"}
        items = branch.get("items", _ANY_VALUE)
        if not is_list or items is False or items.get("enum") == [] or branch.get("maxItems") == 0:
            return self._in_json(branch)
        item = self._value(items)
        least = branch.get("minItems", 0)
        most = branch["maxItems"] - 1 if "maxItems" in branch else ""
        more = f"({self._COMMA} {item}){{{max(0, least - 1)},{most}}}" if most != 0 else ""
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _constant(self, value: Any) -> str:
        if not isinstance(value, str):
            return either(map(literal, _spellings(value)))
        if quote := self._style.quote:
            return self._quoted(literal(value), quote)
        return literal(as_json(value))

    def _string(self, branch: Simple) -> str:
        is_free = len(branch) == 1
        if quote := self._style.quote:
            return self._quoted(ANY_TEXT if is_free else _text(branch), quote)
        return either([self._in_json(branch), *([_SINGLE_QUOTED] if is_free else [])])

    def _quoted(self, text: str, quote: str) -> str:
        return f"{self._writer.framing(quote)} {self._writer.closed_by(text, quote, [quote])}"
