"""Rewrites regexes in Rust's syntax, as they stand between the slashes of a Lark grammar."""

import json
from functools import lru_cache

import regex

from seriatim.cluster.grammar.constraint import Refusal
from seriatim.cluster.grammar.json_grammar import NO_FORCING
from seriatim.cluster.grammar.notation import regex_of
from seriatim.workers.grammar.engines import byte_matcher

_ESCAPE = r"\\(?:[pPxuU]\{[^}]*\}|[pP].|x[0-9A-Fa-f]{2}|u[0-9A-Fa-f]{4}|U[0-9A-Fa-f]{8}|.)"
_CLASS = r"(?P<class>\[\^?\]?(?:\\.|(?&class)|[^\]\\])*+\])"
_GROUP = r"\((?:\?(?:P?<\w+>|[A-Za-z-]*[:)]))?"
_PIECE = regex.compile(rf"{_ESCAPE}|{_CLASS}|{_GROUP}|\{{[\d, ]+\}}|.", regex.DOTALL)
_STARTS = ("^", r"\A")
_ENDS = ("$", r"\z")
_ESCAPED_IN_JSON = [*map(chr, range(0x20)), '"', "\\"]
_UNESCAPED_IN_JSON = r'[^\x00-\x1f"\\]'


def _pieces(pattern: str) -> list[str]:
    return [found[0] for found in _PIECE.finditer(pattern)]


def _nesting(piece: str) -> int:
    return (piece[0] == "(" and piece[-1] != ")") - (piece == ")")


def _alternatives(pattern: str) -> list[list[str]]:
    found: list[list[str]] = [[]]
    depth = 0
    for piece in _pieces(pattern):
        depth += _nesting(piece)
        if piece == "|" and not depth:
            found.append([])
        else:
            found[-1].append(piece)
    return found


def without_anchors(pattern: str, padding: str = "") -> str:
    """For a whole text. `padding` stands at each end that had no anchor."""
    options = []
    for pieces in _alternatives(pattern):
        has_start = bool(pieces) and pieces[0] in _STARTS
        has_end = bool(pieces) and pieces[-1] in _ENDS
        inner = "".join(pieces[has_start : len(pieces) - has_end])
        options.append(f"{'' if has_start else padding}(?:{inner}){'' if has_end else padding}")
    return "|".join(options)


def last_repetition(pattern: str) -> tuple[str, str, str] | None:
    """Of a pattern that ends in one: what comes before it, what is repeated, and the `*` or `+`."""
    pieces, *others = _alternatives(pattern)
    if others or len(pieces) < 2 or any(piece[0] == "(" and piece[-1] == ")" for piece in pieces):
        return None
    is_repeated = pieces[-1] in ("*", "+")
    first = len(pieces) - 1 - is_repeated
    depth = _nesting(pieces[first])
    while depth and first:
        first -= 1
        depth += _nesting(pieces[first])
    if is_repeated:
        return "".join(pieces[:first]), "".join(pieces[first:-1]), pieces[-1]
    if first or pieces[-1] != ")" or not (inner := last_repetition("".join(pieces[1:-1]))):
        return None
    group = pieces[0] if pieces[0].endswith(":") else "(?:"  # Its flags hold for both parts.
    return inner[0] and f"{group}{inner[0]})", f"{group}{inner[1]})", inner[2]


def in_json_string(pattern: str) -> str:
    """A pattern for the same texts, as JSON spells them between its quotes."""
    dot_matches_all = [False]  # For each group that is open.
    written = []
    for piece in _pieces(pattern):
        if piece[0] == "(":
            on, _, off = (piece[2:-1] if piece[-1] in ":)" else "").partition("-")
            if "x" in on:
                raise Refusal("the regex flag x is not supported in a tool's grammar")
            matches_all = "s" in on or (dot_matches_all[-1] and "s" not in off)
            dot_matches_all[len(dot_matches_all) - (piece[-1] == ")") :] = [matches_all]
        elif piece == ")":
            dot_matches_all.pop()
        elif piece == ".":
            piece = _character_in_json(r"[\s\S]" if dot_matches_all[-1] else r"[^\n]")
        elif piece[0] not in "|*+?{" and piece not in (*_STARTS, *_ENDS) and not piece.isalnum():
            piece = _character_in_json(piece)
        written.append(piece)
    return "".join(written)


@lru_cache(maxsize=1024)
def _character_in_json(piece: str) -> str:
    """The engine itself says which of the characters that JSON escapes the piece matches."""
    matcher = byte_matcher(f"start: /{piece}/{NO_FORCING}")
    matched = [each for each in _ESCAPED_IN_JSON if matcher.validate_tokens([ord(each)])]
    if not matched:
        return piece
    escapes = "|".join(regex_of(json.dumps(each)[1:-1]) for each in matched)
    return f"(?:[{piece}&&{_UNESCAPED_IN_JSON}]|(?-i:{escapes}))"
