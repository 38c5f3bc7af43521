"""The last check of a constrained choice, before its finish is sent."""

import json

from seriatim.cluster.api.common.handler import Handler
from seriatim.cluster.grammar.compiler import GrammarCompiler
from seriatim.cluster.grammar.constraint import Constraint
from seriatim.cluster.text.messages import INPUT_KEY
from seriatim.cluster.text.pipeline import Delta


async def check_reply(grammars: GrammarCompiler, handler: Handler, whole: Delta) -> None:
    """JSON in a framed reply is judged as the client will get it, after parsing."""
    _, constraint, rules = handler.form
    check = grammars.check
    if constraint is None or (grammar := handler.reply.request.grammar) is None:
        return
    text = b"".join(token.piece for token in whole.tokens[:-1]).decode(errors="replace")
    await check(constraint, grammar, text, [token.record.token_id for token in whole.tokens])
    if rules is None:
        return
    calls = [part for part in whole.parts or () if part.kind == "call"]
    tools = {tool.name: tool for tool in rules.tools}
    for call in calls:
        tool = tools[str(call.name)]
        await check(Constraint("json", tool.schema, param=tool.param), grammar, call.text, ())
        if tool.input_grammar is not None:
            said = json.loads(call.text)[INPUT_KEY]
            await check(Constraint("tool_input", tool.input_grammar, param=tool.param), grammar, said, ())
    if rules.answer and rules.answer.kind in ("json", "choice") and not calls:
        await check(rules.answer, grammar, whole.text, ())
