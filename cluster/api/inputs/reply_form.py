"""Decides how a reply to a conversation is parsed and constrained."""

from typing import NamedTuple

from seriatim.cluster.api.inputs.constraints import check_size, source_of
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.inputs.tools import ToolPlan
from seriatim.cluster.grammar.constraint import Constraint
from seriatim.cluster.grammar.reply_rules import ReplyRules, ToolRule
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.text.messages import Function
from seriatim.cluster.text.parsers.config import CHANNEL, Opening, Syntax

_ANY_ARGUMENTS = {"type": "object"}
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


class ReplyForm(NamedTuple):
    """A reply's syntax for the parsers, and its constraint for the grammar."""

    syntax: Syntax | None = None  # With none, the text is all content.
    constraint: Constraint | None = None
    rules: ReplyRules | None = None  # What the constraint was made from, if it frames the whole reply.


def reply_form(
    model: ServedModel, plan: ToolPlan, opening: Opening, answer: Constraint | None, fixed_whitespace: bool
) -> ReplyForm:
    parsers = model.parsers
    names = frozenset(tool.name for tool, _ in plan.callable)
    if names and not plan.must_call:
        _check_automatic_choice(model)
    may_reason = parsers.reasoning and answer is None  # Even a model that was told not to.
    if not (names or parsers.is_harmony or may_reason) and opening == "answer":
        return ReplyForm(constraint=answer)
    if parsers.is_harmony and opening == "answer" and plan.must_call:
        raise bad_field("tool_choice", "cannot ask for a call while the final message is continued")

    schemas = {tool.name: tool.parameters for tool, _ in plan.callable}
    free = Syntax(parsers, opening, names, one_call=not plan.parallel, schemas=schemas)
    marker = CHANNEL if parsers.is_harmony else parsers.thoughts.end
    if answer and answer.kind in ("grammar", "structural_tag") and marker in answer.source:
        if plan.is_enforced:
            raise bad_field(
                answer.param, f"spells {marker}, so it frames the whole reply and cannot enforce calls"
            )
        return ReplyForm(free, answer)
    if not (answer or plan.is_enforced):
        return ReplyForm(free)

    tools = tuple(_rule(tool, path, plan.must_call) for tool, path in plan.callable)
    rules = ReplyRules(
        parsers, opening, None if plan.must_call else answer, tools, plan.must_call, plan.parallel
    )
    param = answer.param if answer and not plan.is_enforced else "tools"
    source = check_size(rules.to_json(), param) if tools else rules.to_json()
    syntax = Syntax(parsers, opening, names, has_set_answer=rules.answer is not None, schemas=schemas)
    return ReplyForm(syntax, Constraint("reply", source, fixed_whitespace, param), rules)


def _check_automatic_choice(model: ServedModel) -> None:
    if not model.settings.enable_auto_tool_choice:
        raise bad_field("tool_choice", "cannot be auto: the server has --no-enable-auto-tool-choice")
    if model.parsers.tools is None:
        raise bad_field(
            "tool_choice",
            "cannot be auto, since this model has no known way to call tools. Use required, name a "
            "function, or start the server with --tool-call-parser",
            "unsupported_parameter",
        )


def _rule(tool: Function, path: str, must_call: bool) -> ToolRule:
    param = f"{path}.format" if tool.is_custom else f"{path}.parameters"
    schema = (tool.parameters or _NO_ARGUMENTS) if tool.strict or must_call else _ANY_ARGUMENTS
    if schema.get("type", "object") != "object":
        raise bad_field(f"{param}.type", "must be object")
    return ToolRule(
        tool.name, source_of("json", {**schema, "type": "object"}, param), param, tool.input_grammar
    )
