"""The two jobs whose cost a request decides: compiling a constraint, and checking an answer against it.

They run only in the sandbox, where a hang or a crash harms nothing else.
"""

import json
import pickle
import random
import re
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Literal

import numpy as np
import regex
import xgrammar

from seriatim.cluster.grammar import json_grammar, notation
from seriatim.cluster.grammar.constraint import Constraint, Refusal
from seriatim.cluster.grammar.reply_grammar import ReplyGrammar
from seriatim.cluster.grammar.reply_rules import ReplyRules
from seriatim.cluster.grammar.schema import Schema
from seriatim.cluster.grammar.sets import Sets
from seriatim.cluster.grammar.simplify import Simplified
from seriatim.cluster.grammar.structural_tag import StructuralTag
from seriatim.cluster.grammar.tool_input import ToolInput
from seriatim.workers.grammar.engines import FIRST_BYTE_SLOT, Tables
from seriatim.workers.grammar.masks import mask_words
from seriatim.workers.grammar.matcher import ALLOWANCE_S, TOKEN_ALLOWANCE_S, Grammar, GrammarFailure
from seriatim.workers.protocol.grammar import CompiledGrammar

MAX_COMPILED_BYTES = 128 << 20
_LLGUIDANCE_BYTES = 2 << 20  # What a matcher is taken to hold, beside a multiple of its text.
_TRIAL_TOKENS = 64

Built = tuple[Literal["xgrammar", "llguidance"], str]


def compile_constraint(tables: Tables, constraint: Constraint) -> CompiledGrammar:
    named: set[int] = set()
    markers: tuple[int, ...] = ()
    sets = Sets()
    probe = ""
    source = constraint.source
    fixed = constraint.fixed_whitespace
    if constraint.kind == "json":
        simple = Simplified(Schema(json.loads(source)))
        engine, built = _json(tables, simple, fixed)
        if simple.sets:
            sets.mark(simple)
            _, probe = _json(tables, simple, fixed)
    elif constraint.kind == "reply":  # llguidance compiles each request's own tools at once.
        rules = ReplyRules.from_json(source)
        markers = tuple(rules.parsers.markers.values())
        reply = ReplyGrammar(rules, fixed, tables.first_slot)
        engine, built = _llguidance(reply.as_lark())
        if reply.has_sets:
            _, probe = _llguidance(ReplyGrammar(rules, fixed, FIRST_BYTE_SLOT, sets).as_lark())
    elif constraint.kind == "regex":  # xgrammar misreads `.`, anchors and escapes, and is slow on counts.
        engine, built = _llguidance(f"start: {notation.in_lark(source)}")
    elif constraint.kind == "choice":
        engine, built = _choice(tables, json.loads(source))
    elif constraint.kind == "grammar" and notation.is_ebnf(source):
        engine, built = _xgrammar(tables, source)
    elif constraint.kind == "grammar":
        engine, built = _llguidance(notation.lark_with_start(source), is_users=True)
    else:
        tag = StructuralTag(source, fixed)
        named = tag.token_ids
        engine, built = _tagged(tables, tag)
    if len(built) > MAX_COMPILED_BYTES:
        raise Refusal(f"compiles to {len(built)} bytes, and the limit is {MAX_COMPILED_BYTES}")
    free_form = constraint.kind in ("grammar", "structural_tag")
    spelling = source.encode() if free_form else b""
    texts = [built, probe, *(rule.item for rule in sets.rules)]
    in_llguidance = sum(_LLGUIDANCE_BYTES + 100 * len(text) for text in texts if text)
    compiled = CompiledGrammar(
        constraint.key,
        engine,
        packed=zlib.compress(built.encode(), 1),
        loaded_bytes=len(built) if engine == "xgrammar" else in_llguidance,
        control_ids=tuple(
            t for t in tables.control_ids if t in named or (tables.pieces[t] or b"\xff") in spelling
        ),
        can_stall=engine == "xgrammar" and free_form,
        alphabet=tables.alphabet,
        marker_ids=markers,
        sets=zlib.compress(pickle.dumps((probe, list(sets.rules))), 1) if probe else b"",
    )
    _try_out(tables, tables.load(compiled))
    return compiled


def _choice(tables: Tables, choices: list[str]) -> Built:
    if len(choices) > json_grammar.MOST_SMALL_VALUES:
        literals = " | ".join(map(notation.literal, choices))
        return _llguidance(f"start: CHOICE\nCHOICE: {literals}")
    escaped = ("".join(f"\\U{ord(char):08x}" for char in choice) for choice in choices)
    return _xgrammar(tables, "root ::= " + " | ".join(f'"{each}"' for each in escaped))


def _json(tables: Tables, simple: Simplified, fixed_whitespace: bool) -> Built:
    if json_grammar.is_plain(simple) and json_grammar.is_small(simple):
        with suppress(Refusal, RuntimeError):  # llguidance may manage, or else finds the keyword to blame.
            return _xgrammar(tables, json_grammar.as_ebnf(simple, fixed_whitespace))
    return _llguidance(f"start: {json_grammar.as_lark(simple, fixed_whitespace)}")


def _tagged(tables: Tables, tag: StructuralTag) -> Built:
    if not json_grammar.is_plain(*tag.schemas):
        return _llguidance(tag.as_lark())
    if not json_grammar.is_small(*tag.schemas):
        with suppress(Refusal):
            return _llguidance(tag.as_lark())
    return _xgrammar(tables, tag.for_xgrammar(), is_tag=True)


def _xgrammar(tables: Tables, source: str, is_tag: bool = False) -> Built:
    compiler = xgrammar.GrammarCompiler(tables.for_xgrammar, max_threads=1, cache_enabled=False)
    try:
        compiled = compiler.compile_structural_tag(source) if is_tag else compiler.compile_grammar(source)
        return "xgrammar", compiled.serialize_json()
    except RuntimeError as error:
        if "bad_alloc" in str(error):
            raise MemoryError from None
        raise notation.xgrammars_refusal(error) from None


def _llguidance(lark: str, is_users: bool = False) -> Built:
    if problem := json_grammar.llguidance_problem(lark + json_grammar.NO_FORCING):
        raise Refusal(problem if is_users else re.sub(r"^at \d+\(\d+\): ", "", problem))
    return "llguidance", lark + json_grammar.NO_FORCING


def _try_out(tables: Tables, grammar: Grammar) -> None:
    """Write a little at random, so that a grammar which would crash or stall a worker does so here."""
    matcher = grammar.start()
    draw = random.Random(0)
    mask = np.empty(mask_words(tables.end), np.int32)
    seconds = 0.0
    for count in range(_TRIAL_TOKENS):
        mask.fill(-1)
        started = time.thread_time()
        try:
            matcher.narrow(mask)
            seconds += time.thread_time() - started
            if seconds > ALLOWANCE_S + TOKEN_ALLOWANCE_S * count:
                raise Refusal("is too slow to follow, and would hold up other requests")
            if not len(allowed := np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little"))):
                break
            matcher.advance(int(allowed[draw.randrange(len(allowed))]))
        except GrammarFailure as failure:
            if "unknown special token" in str(failure):
                raise Refusal("names a special token; write it in quotes, as text") from None
            raise Refusal(f"cannot be followed: {str(failure).splitlines()[0][:300]}") from None
    if not count and not matcher.is_complete():
        raise Refusal("matches no text that this model can write")


def find_fault(
    tables: Tables, constraint: Constraint, compiled: CompiledGrammar | None, text: str, tokens: Sequence[int]
) -> str | None:
    """Why a finished answer is wrong, if it is. `tokens` has its end token too. JSON needs no grammar."""
    if constraint.kind == "json":
        return _schema(constraint.source).fault(text)
    if constraint.kind == "tool_input":
        return None if _tool_input(constraint.source).matches(text) else "it leaves the grammar"
    if constraint.kind == "choice":
        return None if text in json.loads(constraint.source) else "it is none of the choices"
    if constraint.kind == "regex":
        with suppress(regex.error, TimeoutError):  # Notations differ a little, and then the engine judges.
            if regex.fullmatch(constraint.source, text, regex.ASCII, timeout=1):
                return None
    matcher = _loaded(tables, compiled).start()
    try:
        for token in tokens[:-1]:
            matcher.advance(token)
        if not matcher.is_complete():
            matcher.advance(tokens[-1])
    except GrammarFailure:
        return "it leaves the grammar"
    return None if matcher.is_complete() else "it stops short"


@lru_cache(maxsize=64)
def _schema(source: str) -> Schema:
    return Schema(json.loads(source))


@lru_cache(maxsize=64)
def _tool_input(source: str) -> ToolInput:
    return ToolInput(source)


@lru_cache(maxsize=8)
def _loaded(tables: Tables, compiled: CompiledGrammar) -> Grammar:
    return tables.load(compiled)
