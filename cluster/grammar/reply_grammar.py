"""A reply's rules in Lark. Whatever the parsers would read as a call is one that the rules allow."""

import json
import re
from collections.abc import Sequence

from seriatim.cluster.grammar import notation
from seriatim.cluster.grammar.constraint import Constraint, Refusal
from seriatim.cluster.grammar.json_grammar import as_lark
from seriatim.cluster.grammar.notation import literal
from seriatim.cluster.grammar.reply_rules import ReplyRules
from seriatim.cluster.grammar.schema import Schema
from seriatim.cluster.grammar.sets import Sets
from seriatim.cluster.grammar.simplify import Simplified
from seriatim.cluster.grammar.structural_tag import StructuralTag
from seriatim.cluster.text.parsers import config
from seriatim.cluster.text.parsers.harmony import RECIPIENT_PREFIX
from seriatim.cluster.text.parsers.tagged import CALL_KEYS

_KIND = '"type": "function", '  # Llama may put this before a call's name.


def _either(options: Sequence[str]) -> str:
    return f"({' | '.join(options)})"


class ReplyGrammar:
    """Writes the grammar of a whole reply.

    The parser config's i-th marker is written as the special token `first_slot` + i, which no text can match.

    Given `sets`, it is the probe that they are marked in.
    """

    def __init__(
        self, rules: ReplyRules, fixed_whitespace: bool, first_slot: int, sets: Sets | None = None
    ) -> None:
        self._sets = sets
        self.has_sets = False
        self._rules = rules
        self._fixed_whitespace = fixed_whitespace
        self._slots = {marker: f"<[{slot}]>" for slot, marker in enumerate(rules.parsers.markers, first_slot)}
        self._lines = ["TEXT: /(?s:.+)/"]
        schemas = {tool.schema: tool.param for tool in rules.tools}
        by_schema = {schema: self._rule(self._json(schema, f"{param}#")) for schema, param in schemas.items()}
        self._arguments = {tool.name: by_schema[tool.schema] for tool in rules.tools}
        self._answer = rules.answer and self._rule(self._constrained(rules.answer))

    def as_lark(self) -> str:
        start = self._harmony() if self._rules.parsers.is_harmony else f"{self._thought()} {self._tagged()}"
        return "\n".join([f"start: {start}", *self._lines])

    def _rule(self, body: str, options: str = "") -> str:
        name = f"r{len(self._lines)}"
        self._lines.append(f"{name}{options}: {body}")
        return name

    def _json(self, schema: str, path: str) -> str:
        simple = Simplified(Schema(json.loads(schema), path))
        self.has_sets |= bool(simple.sets)
        if self._sets:
            self._sets.mark(simple)
        return as_lark(simple, self._fixed_whitespace)

    def _constrained(self, answer: Constraint) -> str:
        if answer.kind == "json":
            return self._json(answer.source, f"{answer.param}#" if self._rules.tools else "#")
        if answer.kind == "regex":
            return notation.in_lark(answer.source)
        if answer.kind == "choice":
            self._lines.append(f"CHOICE: {' | '.join(map(literal, json.loads(answer.source)))}")
            return "CHOICE"
        if answer.kind == "grammar":
            is_ebnf = notation.is_ebnf(answer.source)
            inner = (notation.ebnf_in_lark if is_ebnf else notation.lark_with_start)(answer.source)
            return f"%lark {{\n{inner}\n}}"
        tag = StructuralTag(answer.source, self._fixed_whitespace)
        try:
            return f"%lark {{\n{tag.as_lark()}\n}}"
        except Refusal as refusal:
            raise Refusal(
                f"cannot follow reasoning or stand beside tools ({str(refusal).partition(' needs ')[0]}). "
                "A tag that spells the model's own markers describes the whole reply, and has no such limit"
            ) from None

    def _marker(self, marker: str) -> str:
        return self._slots.get(marker) or literal(marker)

    def _until(self, marker: str, text: str = "TEXT") -> str:
        """Free text, and then the marker."""
        if marker in self._slots:
            return f"{text}? {self._slots[marker]}"
        return self._rule(f"{text}? {literal(marker)}", "[lazy]")

    def _thought(self) -> str:
        if self._rules.opening == "answer":
            return ""
        mentioned = [slot for marker, slot in self._slots.items() if marker != config.END_THINK]
        mentions = f"(TEXT? {_either(mentioned)})*" if mentioned else ""
        rest = f"{mentions} {self._until(config.END_THINK)} {literal(chr(10) * 2)}"
        return rest if self._rules.opening == "reasoning" else f"({self._marker(config.THINK)} {rest})?"

    def _calls(self, lead: str = "") -> str:
        """A block, less its opener. It starts with one long terminal, which free text cannot run on past."""
        form = self._rules.parsers.calls
        kind = f"{literal(_KIND)}?" if form.bare else ""

        def call(before: str, lead: str = "") -> str:
            options = []
            for name, arguments in self._arguments.items():
                head = f"HEAD{len(self._lines)}"
                rest = f'"name": "{name}", "{form.arguments_key}": '
                self._lines.append(f"{head}: {lead} {literal(before + '{')} {kind} {literal(rest)}")
                options.append(f'{head} {arguments} "}}"')
            return self._rule(" | ".join(options))

        more = f"{call(form.separator)}*" if form.separator and self._rules.parallel else ""
        endings = [self._marker(ending) for ending in (form.after, form.closer) if ending]
        return self._rule(" ".join([call(form.before, lead), more, *endings]))

    def _tagged(self) -> str:
        rules = self._rules
        form = self._rules.parsers.calls
        if not rules.tools:
            return self._answer or "TEXT?"
        calls = self._calls()
        bare = form.bare and not rules.answer
        if rules.must_call or self._answer:
            block = f"{_either([*map(self._marker, form.openers)])}{'?' if bare else ''} {calls}"
            more = f"({literal(chr(10))} {block})*" if rules.parallel and not form.separator else ""
            return _either([f"{block} {more}", *([self._answer] if self._answer else [])])

        # What the first text may not start with, since a parser would not take it for text.
        names = "|".join(re.escape(name).replace("/", r"\/") for name in self._arguments)
        others = rf'(?:"(?:{"|".join(key for key in CALL_KEYS if key != "name")})"(?s:.*))?'
        starts = [rf'\s*(?:\[\s*)?\{{\s*{others}"name"\s*(?::\s*)?"(?:{names})"'] if bare else []
        starts += [rf"\s*{config.THINK}"] if rules.opening == "undecided" else []
        self._lines.append("FIRST: TEXT" + "".join(f" & ~/{start}(?s:.*)/" for start in starts))
        first, later = ([self._until(opener, text) for opener in form.openers] for text in ("FIRST", "TEXT"))
        rest = f"({_either(later)} {calls})* TEXT?" if rules.parallel and (form.after or form.closer) else ""
        blocks = [f"{_either(first)} {calls}", *([self._calls(r"/[ \n]*/")] if bare else [])]
        return f"({_either(blocks)} {rest} | FIRST?)"

    def _harmony(self) -> str:
        start, channel, constrain, message, end, call, finish = (
            self._slots[each] for each in config.HARMONY_MARKERS
        )
        rules = self._rules
        role = f'{start} "assistant"'
        answer = f"{self._answer or 'TEXT?'} {finish}"
        if rules.opening == "answer":
            return answer
        lasts = [] if rules.must_call else [f'{channel} "final" (" " {constrain} "json")? {message} {answer}']
        for name, arguments in self._arguments.items():
            to = f" to={RECIPIENT_PREFIX}{name}"
            header = f'({literal(to)} {channel} "commentary" | {channel} {literal("commentary" + to)})'
            lasts.append(f'{header} (" " {constrain} "json" | " json")? {message} {arguments} {call}')
        asides = '"analysis"' if rules.must_call or rules.answer else '("analysis" | "commentary")'
        return f"({role})? ({channel} {asides} {message} TEXT? {end} {role})* {_either(lasts)}"
