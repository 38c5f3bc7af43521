"""The grammar of a custom tool's input, rewritten to stand inside a call.

llguidance's lexer never gives back a byte. A terminal that can go on with one of JSON's escapes thus takes
the backslash of any other, and free text takes the tag that should close it. So a grammar with no recursion
becomes a single terminal, which has no such borders.
"""

import graphlib
import json
import re
from collections.abc import Iterator

from seriatim.cluster.grammar import notation, regexes
from seriatim.cluster.grammar.constraint import Refusal
from seriatim.cluster.grammar.json_grammar import NO_FORCING, llguidance_problem
from seriatim.cluster.grammar.lark_writer import LarkWriter
from seriatim.cluster.text.parsers.config import ParserConfig
from seriatim.workers.grammar.engines import FIRST_BYTE_SLOT, byte_matcher

_STRING = r'"(?:\\.|[^"\\])*"'
_NAME = r"[A-Za-z_](?:\w|-(?!>))*"
_TOKEN = re.compile(
    rf"(?://|#).*|{_STRING} *\.\. *{_STRING}|{_STRING}i?|/(?:\\.|[^/\\])+/[imslux]*|-> *{_NAME}"
    rf"|~ *\d+(?: *\.\. *\d+)?|\{{[\d, ]+\}}|%?{_NAME}|\S|\n"
)
_PLAIN = r"/[^\\]*/"
_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = "[eE][-+]?[0-9]+"
_FLOAT = f"(?:[0-9]+{_EXPONENT}|{_DECIMAL}(?:{_EXPONENT})?)"
# What `%import common.NAME` brings.
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9A-Fa-f]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[-+]?[0-9]+",
    "DECIMAL": _DECIMAL,
    "_EXP": _EXPONENT,
    "FLOAT": _FLOAT,
    "SIGNED_FLOAT": f"[-+]?{_FLOAT}",
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[-+]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": r"--[^\n]*",
}


class ToolInput:
    """One tool's grammar, from the JSON of its `syntax` and `definition`.

    A definition is kept as its tokens, with every literal as a regex between slashes.
    """

    def __init__(self, source: str) -> None:
        given = json.loads(source)
        text = given["definition"]
        is_regex = given["syntax"] == "regex"
        self._lark = f"start: {notation.in_lark(text)}" if is_regex else notation.lark_with_start(text)
        if problem := llguidance_problem(self._lark):
            raise Refusal(problem)
        self._definitions: dict[str, list[str]] = {}
        self._ignored: list[list[str]] = []
        for statement in _statements(self._lark):
            self._read(statement)
        uses = {name: self._definitions.keys() & set(body) for name, body in self._definitions.items()}
        try:
            graphlib.TopologicalSorter(uses).prepare()
            self.is_regular = not self._ignored
        except graphlib.CycleError:
            self.is_regular = False

    def _read(self, tokens: list[str]) -> None:
        if tokens[0] == "%ignore":
            self._ignored.append(_body(tokens[1:]))
        elif tokens[0] == "%import":
            alias = tokens[-1][2:].strip() if tokens[-1].startswith("->") else ""
            for name in _COMMON.keys() & set(tokens):
                self._definitions[alias or name] = [f"/{_COMMON[name]}/"]
        else:
            name, colon, *body = tokens[tokens[0] in "?!" :]
            if colon != ":":
                raise Refusal(f"{name} has options, or is a directive, that a tool's grammar cannot have")
            self._definitions[name] = _body(body)

    def as_terminal(self, writer: LarkWriter, is_escaped: bool) -> str:
        """Of a grammar that is regular."""
        names = {name: writer.new_name("T") for name in self._definitions}
        for name, body in self._definitions.items():
            writer.lines.append(f"{names[name]}: {_written(body, names, is_escaped)}")
        return names["start"]

    def as_rule(self, writer: LarkWriter, is_escaped: bool) -> str:
        if not is_escaped:
            return writer.rule(f"%lark {{\n{self._lark}\n}}")
        inner = LarkWriter(ParserConfig(), FIRST_BYTE_SLOT)
        names = {name: inner.new_name("T" if name.isupper() else "r") for name in self._definitions}
        for name, body in self._definitions.items():
            tokens = (
                (not name.isupper() and self._in_runs(inner, token)) or _written([token], names, True)
                for token in body
            )
            inner.lines.append(f"{names[name]}: {' '.join(tokens)}")
        for body in self._ignored:
            parts = self._repetition(body[0]) if len(body) == 1 else None
            once = [f"/{parts[1]}/"] if parts and not parts[0] else body
            inner.lines.append(f"%ignore {_written(once, names, True)}")
        lines = "\n".join([f"start: {names['start']}", *inner.lines])
        return writer.rule(f"%lark {{\n{lines}\n}}")

    def _repetition(self, token: str) -> tuple[str, str, str] | None:
        body = self._definitions[token] if token in self._definitions and token.isupper() else [token]
        return regexes.last_repetition(body[0][1:-1]) if len(body) == 1 and body[0][0] == "/" else None

    def _in_runs(self, writer: LarkWriter, token: str) -> str:
        """A terminal that can always go on with an escape, as a rule in which each escape is a terminal."""
        if not (parts := self._repetition(token)) or regexes.in_json_string(parts[1]) == parts[1]:
            return ""
        before, repeated = (part and f"/{regexes.in_json_string(part)}/" for part in parts[:2])
        run = writer.terminal(f"({repeated})+ & {_PLAIN}")
        escape = writer.terminal(f"{repeated} & ~{_PLAIN}")
        return writer.rule(f"{before} ({run} | {escape}){parts[2]}")

    def matches(self, text: str) -> bool:
        lark = self._lark
        if self.is_regular:
            writer = LarkWriter(ParserConfig(), FIRST_BYTE_SLOT)
            lark = "\n".join([f"start: {self.as_terminal(writer, False)}", *writer.lines])
        matcher = byte_matcher(lark + NO_FORCING)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def _statements(lark: str) -> Iterator[list[str]]:
    statement: list[str] = []
    depth = 0
    is_new_line = False
    for token in _TOKEN.findall(lark):
        if token == "\n" or token.startswith(("//", "#")):
            is_new_line = True
            continue
        if is_new_line and statement and not depth and token != "|":
            yield statement
            statement = []
        statement.append(token)
        depth += (token in ("(", "[")) - (token in (")", "]"))
        is_new_line = False
    yield statement


def _body(tokens: list[str]) -> list[str]:
    for token in tokens:
        if token in ("~", "<") or token[0] == "%":
            raise Refusal(f"{token} is not supported in a tool's grammar")
    return [_as_regex(token) if token[0] in '"/' else token for token in tokens if not token.startswith("->")]


def _as_regex(token: str) -> str:
    if token[0] == "/":
        pattern, _, flags = token[1:].rpartition("/")
        pattern = regexes.without_anchors(pattern.replace("\n", r"\n"))
    else:
        ends = [notation.regex_of(_unquoted(each)) for each in re.findall(_STRING, token)]
        pattern = ends[0] if len(ends) == 1 else f"[{ends[0]}-{ends[1]}]"
        flags = token.rpartition('"')[2]
    return f"/(?{re.sub('[^isx]', '', flags)}:{pattern})/"


def _unquoted(string: str) -> str:
    """Lark's strings are JSON's, with two escapes more."""
    respelt = {r"\x": r"\u00", r"\'": "'"}
    return str(
        json.loads(re.sub(r"\\.", lambda found: respelt.get(found[0], found[0]), string), strict=False)
    )


def _written(body: list[str], names: dict[str, str], is_escaped: bool) -> str:
    return " ".join(
        f"/{regexes.in_json_string(token[1:-1])}/"
        if is_escaped and token[0] == "/"
        else names.get(token, token)
        for token in body
    )
