"""Regexes, EBNF and Lark as users write them, respelt for the engines."""

import json
import re

import llguidance
import xgrammar
from llguidance.gbnf_to_lark import gbnf_to_lark

from seriatim.cluster.grammar.constraint import Refusal

_ESCAPE = r"\\[pPxu]\{[^}]*\}|\\."
_CLASS = rf"\[\^?\]?(?:\[:\w+:\]|{_ESCAPE}|[^\]\\])*\]"
_REPEAT = r"(?:[*+?]|\{(?:\d+,?\d*|,\d+)\})\+?"
_PIECE = re.compile(f"{_ESCAPE}|{_CLASS}|{_REPEAT}|.", re.DOTALL)
_IN_CLASS = re.compile(rf"\[:\w+:\]|{_ESCAPE}|.", re.DOTALL)
_RESPELT = {r"\Z": r"\z", r"\<": "<", r"\>": ">", "{": r"\{", "}": r"\}"}
_RESPELT_IN_CLASS = {r"\<": "<", r"\>": ">", r"\b": r"\x08", "[": r"\[", "&": r"\&", "~": r"\~"}
# No engine looks ahead. These are the lookaheads of zod's email and pydantic's Decimal, as plain patterns.
_LOOKAHEADS = {r"(?!\.)": "^[^.]", r"(?!.*\.\.)": r"^\.?([^.]+\.?)*$", r"(?!^[-+.]*$)": "[^-+.]"}
_EBNF_PIECE = re.compile(r""""(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|\{\d+, -?\d+\}|[\w.-]+""")
_EBNF_ESCAPE = re.compile(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8}|.)")
_CONTROLS = dict(zip("0abtnvfre", "\0\a\b\t\n\v\f\r\x1b", strict=True))


def is_ebnf(grammar: str) -> bool:
    return bool(re.search(r"(?m)^\s*[\w.-]+\s*::=", grammar))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def regex_of(text: str) -> str:
    """A pattern for just that text, which can stand between Lark's slashes or in a class."""
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)


def in_rust(pattern: str) -> str:
    return "".join(map(_piece_in_rust, _PIECE.findall(pattern)))


def _piece_in_rust(piece: str) -> str:
    if piece[0] == "[":
        return "[" + "".join(_RESPELT_IN_CLASS.get(each, each) for each in _IN_CLASS.findall(piece[1:]))
    if len(piece) > 1 and piece[0] in "*+?{":
        if piece[-1] == "+":  # Rust would read it as a second repetition.
            raise Refusal(f"the possessive repetition {piece} is not supported")
        return piece.replace("{,", "{0,")
    return _RESPELT.get(piece, piece)


def in_lark(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(in_rust(pattern), 'dws')}/" if pattern else '""'


def in_xgrammar(pattern: str) -> str:
    """It would skip an anchor, take an unknown escape for a letter, and let `.` match a newline."""
    pieces = _PIECE.findall(pattern)
    for index, piece in enumerate(pieces):
        stray = (piece == "^" and index > 0) or (piece == "$" and index < len(pieces) - 1)
        if stray or any(re.fullmatch(r"\\[^\WdDwWsSnrtfvxu]", each) for each in _IN_CLASS.findall(piece)):
            raise Refusal(f"{piece} is not supported there, in the regex of a structural tag")
    respelt = {".": r"[^\n]", r"\s": r"[ \t\n\r\f\v]", "{": r"\{", "}": r"\}"}
    return "".join(respelt.get(piece, piece) for piece in pieces)


def without_lookaheads(pattern: str) -> list[str]:
    """Patterns that together match what this one does."""
    others = []
    while ahead := next((each for each in _LOOKAHEADS if pattern.startswith("^" + each)), None):
        others.append(_LOOKAHEADS[ahead])
        pattern = "^" + pattern[1 + len(ahead) :]
    return [pattern, *others]


def lark_with_start(source: str) -> str:
    """vLLM also takes literals in single quotes, and starts from the first rule if none is `start`."""

    def requote(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0]
        return (
            '"'
            + re.sub(r'\\.|"', lambda each: {'"': r"\"", r"\'": "'"}.get(each[0], each[0]), found[1])
            + '"'
        )

    source = re.sub(
        r"""(?://|#).*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/|'((?:\\.|[^'\\\n])*)'""", requote, source
    )
    rules = re.findall(r"(?m)^[ \t]*[?!]?([a-z_][\w-]*)(?:\[.*\])?[ \t]*:", source)
    return source if "start" in rules or not rules else f"{source}\nstart: {rules[0]}"


def ebnf_in_lark(source: str) -> str:
    """By way of xgrammar's normal form, since llguidance reads less of EBNF than xgrammar does."""
    names = {"root": "root"}

    def character(escape: re.Match[str]) -> str:
        letter = escape[0][1]
        digits = escape[0][2:]
        code = int(digits, 16) if digits else ord(_CONTROLS.get(letter, letter))
        return f"\\x{code:02x}" if code < 128 else chr(code)

    def respelt(piece: re.Match[str]) -> str:
        if piece[0][0] in '"[':
            return _EBNF_ESCAPE.sub(character, piece[0])
        if piece[0][0] == "{":
            return piece[0].replace(" ", "").replace("-1", "")
        return names.setdefault(piece[0], f"rule{len(names)}")

    try:
        normal = str(xgrammar.Grammar.from_ebnf(source))
    except RuntimeError as error:
        raise xgrammars_refusal(error) from None
    return str(gbnf_to_lark(_EBNF_PIECE.sub(respelt, normal)))


def xgrammars_refusal(error: RuntimeError) -> Refusal:
    return Refusal(" ".join(re.sub(r"^\[[\d:]+\] \S+: ", "", str(error)).split())[:500])
