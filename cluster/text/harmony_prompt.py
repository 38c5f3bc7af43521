"""A conversation in harmony, the format that gpt-oss was trained on.

The checkpoint's Jinja template is not used. It drops all but a message's first call and any later system
message, and it quotes a tool's result as a JSON string.
"""

import datetime
from collections.abc import Iterator, Sequence
from itertools import takewhile

from seriatim.cluster.text.messages import Function, Turn
from seriatim.cluster.text.parsers.config import CALL, CHANNEL, CONSTRAIN, END, MESSAGE, START
from seriatim.cluster.text.parsers.harmony import RECIPIENT_PREFIX
from seriatim.cluster.text.typescript import declaration

EFFORTS = ("low", "medium", "high")
IDENTITY = "You are ChatGPT, a large language model trained by OpenAI."
_INSTRUCTING = ("system", "developer")


def _message(header: str, content: str, end: str = END) -> str:
    return f"{START}{header}{MESSAGE}{content}{end}"


def _system(identity: str, date: datetime.date, effort: str, has_tools: bool) -> str:
    lines = [identity, "Knowledge cutoff: 2024-06", f"Current date: {date}", "", f"Reasoning: {effort}", ""]
    lines.append("# Valid channels: analysis, commentary, final. Channel must be included for every message.")
    if has_tools:
        lines.append("Calls to these tools must go to the commentary channel: 'functions'.")
    return _message("system", "\n".join(lines))


def _developer(instructions: Sequence[Turn], tools: Sequence[Function] = ()) -> str:
    texts = [turn.content for turn in instructions if turn.content]
    sections = ["# Instructions", *texts] if texts else []
    if tools:
        sections += [
            "# Tools",
            "## functions",
            "namespace functions {",
            *map(declaration, tools),
            "} // namespace functions",
        ]
    return _message("developer", "\n\n".join(sections)) if sections else ""


def _assistant(turn: Turn, keeps_reasoning: bool) -> Iterator[str]:
    if turn.reasoning and keeps_reasoning:
        yield _message(f"assistant{CHANNEL}analysis", turn.reasoning)
    if turn.content or not (turn.calls or turn.reasoning):
        yield _message(f"assistant{CHANNEL}{'commentary' if turn.calls else 'final'}", turn.content)
    for call in turn.calls:
        header = f"assistant to={RECIPIENT_PREFIX}{call.name}{CHANNEL}commentary {CONSTRAIN}json"
        yield _message(header, call.arguments, CALL)


def render_harmony(
    turns: Sequence[Turn],
    tools: Sequence[Function],
    date: datetime.date,
    effort: str,
    identity: str,
    opens_turn: bool,
    continues: bool,
) -> str:
    """Reasoning is kept only where no final answer has come since."""
    leading = list(takewhile(lambda turn: turn.role in _INSTRUCTING, turns))
    rest = turns[len(leading) : -1 if continues else None]
    finals = [
        i for i, turn in enumerate(rest) if turn.role == "assistant" and turn.content and not turn.calls
    ]
    messages = [_system(identity, date, effort, bool(tools)), _developer(leading, tools)]
    for index, turn in enumerate(rest):
        if turn.role == "assistant":
            messages += _assistant(turn, not finals or index > finals[-1])
        elif turn.role == "tool":
            messages.append(
                _message(f"{RECIPIENT_PREFIX}{turn.name} to=assistant{CHANNEL}commentary", turn.content)
            )
        else:
            messages.append(_message("user", turn.content) if turn.role == "user" else _developer([turn]))
    if continues:
        if turns[-1].reasoning:
            messages.append(_message(f"assistant{CHANNEL}analysis", turns[-1].reasoning))
        messages.append(_message(f"assistant{CHANNEL}final", turns[-1].content, end=""))
    return "".join(messages) + (f"{START}assistant" if opens_turn else "")
