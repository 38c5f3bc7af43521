"""What a whole chat reply has to match: free reasoning, then enforced calls or a constrained answer."""

import json
from dataclasses import asdict, dataclass

from seriatim.cluster.grammar.constraint import Constraint
from seriatim.cluster.text.parsers.config import Opening, ParserConfig


@dataclass(frozen=True)
class ToolRule:
    """A function that may be called, and the schema of its arguments."""

    name: str
    schema: str  # As JSON.
    param: str  # The field that gave it.
    input_grammar: str | None = None  # A custom tool's, as the JSON of its syntax and definition.


@dataclass(frozen=True)
class ReplyRules:
    """The parts that a reply may have, and the constraint on each."""

    parsers: ParserConfig
    opening: Opening
    answer: Constraint | None  # With none, the answer is free text.
    tools: tuple[ToolRule, ...]
    must_call: bool
    parallel: bool

    def to_json(self) -> str:
        return json.dumps(asdict(self), ensure_ascii=False)

    @staticmethod
    def from_json(source: str) -> "ReplyRules":
        given = json.loads(source)
        return ReplyRules(
            **given
            | {
                "parsers": ParserConfig(**given["parsers"]),
                "answer": given["answer"] and Constraint(**given["answer"]),
                "tools": tuple(ToolRule(**tool) for tool in given["tools"]),
            }
        )
