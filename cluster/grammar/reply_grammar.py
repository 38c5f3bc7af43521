"""A reply's rules in Lark. Whatever the parsers would read as a call is one that the rules allow."""

import json

from seriatim.cluster.grammar import notation
from seriatim.cluster.grammar.arguments import (
    ArgumentGrammar,
    LiteralGrammar,
    ParameterGrammar,
    input_in_quotes,
)
from seriatim.cluster.grammar.constraint import Constraint, Refusal
from seriatim.cluster.grammar.json_grammar import as_lark
from seriatim.cluster.grammar.lark_writer import LarkWriter, either
from seriatim.cluster.grammar.notation import literal, regex_of
from seriatim.cluster.grammar.reply_rules import ReplyRules, ToolRule
from seriatim.cluster.grammar.schema import Schema
from seriatim.cluster.grammar.sets import Sets
from seriatim.cluster.grammar.simplify import Simplified
from seriatim.cluster.grammar.structural_tag import StructuralTag
from seriatim.cluster.grammar.tool_input import ToolInput
from seriatim.cluster.text.messages import INPUT_KEY
from seriatim.cluster.text.parsers import config
from seriatim.cluster.text.parsers.harmony import RECIPIENT_PREFIX
from seriatim.cluster.text.parsers.json_calls import CALL_KEYS
from seriatim.cluster.text.parsers.notations import Literals, Parameters

_KIND = '"type": "function", '  # Llama may put this before a call's name.


class ReplyGrammar:
    """Writes the grammar of a whole reply. Given `sets`, it is the probe that they are marked in."""

    def __init__(
        self, rules: ReplyRules, fixed_whitespace: bool, first_slot: int, sets: Sets | None = None
    ) -> None:
        self._sets = sets
        self.has_sets = False
        self._rules = rules
        self._form = rules.parsers.calls
        self._fixed_whitespace = fixed_whitespace
        self._writer = LarkWriter(rules.parsers, first_slot)
        distinct = {(tool.schema, tool.input_grammar): tool for tool in rules.tools}
        written = {key: self._writer.rule(self._arguments_of(tool)) for key, tool in distinct.items()}
        self._arguments = {tool.name: written[tool.schema, tool.input_grammar] for tool in rules.tools}
        self._answer = rules.answer and self._writer.rule(self._constrained(rules.answer))

    def as_lark(self) -> str:
        start = self._harmony() if self._rules.parsers.is_harmony else f"{self._thought()} {self._tagged()}"
        return "\n".join([f"start: {start}", *self._writer.lines])

    def _simplified(self, schema: str, path: str) -> Simplified:
        simple = Simplified(Schema(json.loads(schema), path))
        self.has_sets |= bool(simple.sets)
        if self._sets:
            self._sets.mark(simple)
        return simple

    def _arguments_of(self, tool: ToolRule) -> str:
        path = f"{tool.param}#"
        simple = self._simplified(tool.schema, path)
        in_json = as_lark(simple, self._fixed_whitespace)  # This also finds any keyword that is to blame.
        own = self._in_own_notation(simple, path)
        if tool.input_grammar is None:
            return own.as_rule() if own else in_json
        try:
            grammar = ToolInput(tool.input_grammar)
            if own:
                return own.of_input(grammar)
            return rf'/\{{"{INPUT_KEY}": ?/ {input_in_quotes(self._writer, grammar)} "}}"'
        except Refusal as refusal:
            raise Refusal(f"the grammar at {tool.param} cannot be enforced: {refusal}") from None

    def _in_own_notation(self, simple: Simplified, path: str) -> ArgumentGrammar | None:
        own = self._form.call and self._form.call.notation
        if isinstance(own, Parameters):
            return ParameterGrammar(self._writer, simple, path, own, self._form.value_ends)
        return LiteralGrammar(self._writer, simple, path, own) if isinstance(own, Literals) else None

    def _constrained(self, answer: Constraint) -> str:
        if answer.kind == "json":
            path = f"{answer.param}#" if self._rules.tools else "#"
            return as_lark(self._simplified(answer.source, path), self._fixed_whitespace)
        if answer.kind == "regex":
            return notation.in_lark(answer.source)
        if answer.kind == "choice":
            return self._writer.terminal(either(map(literal, json.loads(answer.source))))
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

    def _thought(self) -> str:
        if self._rules.opening == "answer":
            return ""
        form = self._rules.parsers.thoughts
        writer = self._writer
        mentioned = [slot for marker, slot in writer.slots.items() if marker != form.end]
        mentions = f"(TEXT? {either(mentioned)})*" if mentioned else ""
        rest = f"{mentions} {writer.until(form.end)} {writer.framing(form.gap)}"
        starts = either(map(writer.framing, dict.fromkeys([form.start, form.lead + form.start])))
        return rest if self._rules.opening == "reasoning" else f"({starts} {rest})?"

    def _call(self, name: str, before: str, lead: str) -> str:
        """It starts with one long terminal, which free text cannot run on past."""
        form = self._form
        writer = self._writer
        if (call := form.call) is None:
            kind = f"{literal(_KIND)}?" if form.bare else ""
            rest = f'"name": "{name}", "{form.arguments_key}": '
            head = writer.terminal(f"{lead} {literal(before + '{')} {kind} {literal(rest)}")
            return f'{head} {self._arguments[name]} "}}"'
        if call.is_numbered:
            head = f"{writer.framing(before + call.head + name)} /:[0-9]{{1,5}}/ {writer.framing(call.neck)}"
        else:
            head = writer.framing(before + call.head + name + call.neck)
        head = writer.terminal(f"{lead} {head}") if lead else head
        return f"{head} {self._arguments[name]} {writer.framing(call.tail)}"

    def _calls(self, lead: str = "") -> str:
        """A block, less its opener."""
        form = self._form
        writer = self._writer

        def call(before: str, lead: str = "") -> str:
            return writer.rule(" | ".join(self._call(name, before, lead) for name in self._arguments))

        more = f"{call(form.separator)}*" if form.separator is not None and self._rules.parallel else ""
        closer = writer.framing(form.closer)
        if not form.needs_closer:
            closer = f"{closer}?" if form.closer in writer.slots else ""
        return writer.rule(f"{call(form.before, lead)} {more} {writer.framing(form.after)} {closer}")

    def _tagged(self) -> str:
        rules = self._rules
        form = self._form
        writer = self._writer
        if not rules.tools:
            return self._answer or "TEXT?"
        calls = self._calls()
        bare = form.may_be_bare(rules.answer is not None)
        opener = f"{either(map(writer.framing, form.openers))}{'?' if bare else ''}" if form.openers else ""
        has_more = rules.parallel and form.separator is None
        more = f"({writer.framing(form.between_blocks)} {opener} {calls})*" if has_more else ""
        if rules.must_call or self._answer:
            return either([f"{opener} {calls} {more}", *([self._answer] if self._answer else [])])

        # What the first text may not start with, since a parser would not take it for text.
        starts = [self._bare_start()] if bare else []
        starts += [rf"\s*{regex_of(rules.parsers.thoughts.start)}"] if rules.opening == "undecided" else []
        first = writer.terminal("TEXT" + "".join(f" & ~/{start}(?s:.*)/" for start in starts))
        blocks = [self._calls(r"/[ \n]*/")] if bare else []
        again = ""
        if form.openers:
            blocks.append(f"{either(writer.until(each, first) for each in form.openers)} {calls}")
            again = f"({either(map(writer.until, form.openers))} {calls})*"
        rest = f"{again} TEXT?" if rules.parallel and (form.after or form.closer) else more
        return f"({either(blocks)} {rest} | {first}?)"

    def _bare_start(self) -> str:
        """A regex for the start of whatever a parser reads as a block that has no opener."""
        names = f"(?:{'|'.join(map(regex_of, self._arguments))})"
        if call := self._form.call:
            framing = [regex_of(each.strip()) for each in (self._form.before, call.head, call.neck)]
            return r"\s*".join(["", *filter(None, framing[:2]), names, framing[2]])
        others = rf'(?:"(?:{"|".join(key for key in CALL_KEYS if key != "name")})"(?s:.*))?'
        return rf'\s*(?:\[\s*)?\{{\s*{others}"name"\s*(?::\s*)?"{names}"'

    def _harmony(self) -> str:
        start, channel, constrain, message, end, call, finish = (
            self._writer.slots[each] for each in config.HARMONY_MARKERS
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
        return f"({role})? ({channel} {asides} {message} TEXT? {end} {role})* {either(lasts)}"
