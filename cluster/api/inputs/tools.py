"""A request's tools, in the spelling of either endpoint, and which of them it may or must call."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from seriatim.cluster.api.inputs.fields import Fields, Items
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.text.messages import Function

MAX_TOOLS = 512
FunctionName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]


def only_functions(tool: Any) -> Any:
    if isinstance(tool, dict) and tool.get("type") not in (None, "function", "allowed_tools"):
        raise ValueError(f"a tool of type {tool['type']!r} is not supported, only functions")
    return tool


class FunctionDefinition(Fields):
    """A function that the model may call."""

    name: FunctionName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ChatTool(Fields):
    """A tool as chat spells it."""

    bookkeeping = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: FunctionDefinition


class ResponsesTool(FunctionDefinition):
    """A tool as Responses spells it."""

    bookkeeping = frozenset({"output_schema", "allowed_callers", "defer_loading"})

    type: Literal["function"] = "function"


class _Named(Fields):
    name: str


class _Mention(Fields):
    """Chat puts the name inside `function`, and Responses beside the type."""

    type: Literal["function"] = "function"
    name: str | None = None
    function: _Named | None = None


class _Allowed(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Annotated[_Mention, BeforeValidator(only_functions)]] = []


class ChosenTools(_Mention, _Allowed):
    """A `tool_choice` that names functions."""

    type: Literal["function", "allowed_tools"] = "function"  # type: ignore[assignment]
    allowed_tools: _Allowed | None = None

    @property
    def names(self) -> list[str]:
        mentions = [self] if self.type == "function" else (self.allowed_tools or self).tools
        return list(
            dict.fromkeys(each.function.name if each.function else each.name or "" for each in mentions)
        )

    @property
    def must_call(self) -> bool:
        return self.type == "function" or (self.allowed_tools or self).mode == "required"


ToolChoice = Annotated[Literal["none", "auto", "required"] | ChosenTools, BeforeValidator(only_functions)]


class ChatTools(Fields):
    """The fields of a chat request that concern tools."""

    tools: Items[Annotated[ChatTool, BeforeValidator(only_functions)]] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True


@dataclass(frozen=True)
class ToolPlan:
    """Which tools the prompt shows, and which of them the reply may or must call."""

    shown: tuple[Function, ...] = ()  # In the prompt.
    callable: tuple[tuple[Function, str], ...] = ()  # Each with the path of its field.
    must_call: bool = False
    parallel: bool = True

    @property
    def is_enforced(self) -> bool:
        narrowed = len(self.callable) < len(self.shown)
        return self.must_call or narrowed or any(tool.strict for tool, _ in self.callable)


def plan_tools(
    tools: Sequence[ChatTool | ResponsesTool], choice: str | ChosenTools, parallel: bool
) -> ToolPlan:
    functions = []
    for index, tool in enumerate(tools):
        given, path = (
            (tool.function, f"tools[{index}].function")
            if isinstance(tool, ChatTool)
            else (tool, f"tools[{index}]")
        )
        functions.append((Function(given.name, given.description, given.parameters, given.strict), path))
    return plan_functions(functions, choice, parallel)


def plan_functions(
    tools: Sequence[tuple[Function, str]], choice: str | ChosenTools, parallel: bool
) -> ToolPlan:
    """Each tool comes with the path of its field."""
    by_name: dict[str, tuple[Function, str]] = {}
    for function, path in tools:
        if function.name in by_name:
            raise bad_field(f"{path}.name", f"{function.name!r} is the name of an earlier tool")
        by_name[function.name] = function, path
    if choice == "none" or (choice == "auto" and not tools):
        return ToolPlan()
    if not tools:
        raise bad_field("tool_choice", "asks for a call, but there are no tools")
    shown = tuple(function for function, _ in by_name.values())
    if isinstance(choice, str):
        return ToolPlan(shown, tuple(by_name.values()), choice == "required", parallel)

    for name in choice.names or [""]:
        if name not in by_name:
            problem = f"names {name[:200]!r}, which is not among the tools" if name else "names no function"
            raise bad_field("tool_choice", problem)
    chosen = tuple(by_name[name] for name in choice.names)
    return ToolPlan(shown, chosen, choice.must_call, parallel and choice.type != "function")
