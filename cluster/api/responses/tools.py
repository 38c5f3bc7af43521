"""A Responses request's tools. To the model each is a function, and a hosted one is left out."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Discriminator, Tag, model_validator

from seriatim.cluster.api.inputs.fields import Fields, Items
from seriatim.cluster.api.inputs.tools import (
    MAX_TOOLS,
    ChosenTools,
    FunctionName,
    ResponsesTool,
    ToolPlan,
    plan_functions,
)
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.text.messages import INPUT_KEY, Function

# OpenAI runs these, or has trained its own models on them. A type may go on with a version.
_HOSTED = (
    "web_search",
    "file_search",
    "tool_search",
    "code_interpreter",
    "image_generation",
    "computer",
    "mcp",
    "shell",
    "local_shell",
    "apply_patch",
    "programmatic_tool_calling",
    "clock",
    "video_read",
)
_DEFAULT_NAMESPACE = "functions"
_CALLABLE = ("function", "custom")


def _type_of(tool: Any) -> Any:
    fields = tool if isinstance(tool, dict) else vars(tool) if isinstance(tool, BaseModel) else {}
    return fields.get("type") or "function"


def _tag(tool: Any) -> str:
    return f"<{kind}>" if (kind := _type_of(tool)) in (*_CALLABLE, "namespace") else "<hosted>"


def _known_tool(tool: Any) -> Any:
    kind = _type_of(tool)
    if _tag(tool) != "<hosted>":
        return tool
    if not (isinstance(kind, str) and kind.startswith(_HOSTED)):
        raise ValueError(f"a tool of type {kind!r} is not known; use function, custom or namespace")
    return {"type": kind}


def _known_member(tool: Any) -> Any:
    if _type_of(tool) not in _CALLABLE:
        raise ValueError(f"a namespace holds only function and custom tools, not {_type_of(tool)!r}")
    return tool


class InputFormat(Fields):
    """What a custom tool takes: any text, or one that matches a grammar."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _check(self) -> "InputFormat":
        if any((each is None) == (self.type == "grammar") for each in (self.syntax, self.definition)):
            raise ValueError("has syntax and definition when its type is grammar, and only then")
        return self


class CustomTool(Fields):
    """A tool whose input is a text."""

    bookkeeping = ResponsesTool.bookkeeping

    type: Literal["custom"]
    name: FunctionName
    description: str | None = None
    format: InputFormat = InputFormat()


_Member = Annotated[ResponsesTool, Tag("<function>")] | Annotated[CustomTool, Tag("<custom>")]


class Namespace(Fields):
    """Tools under a common name."""

    type: Literal["namespace"]
    name: FunctionName
    description: str = ""
    tools: Items[Annotated[_Member, Discriminator(_tag), BeforeValidator(_known_member)]]


class HostedTool(Fields):
    """A tool that only OpenAI's service has. Its options are dropped."""

    type: str


Tool = Annotated[
    _Member | Annotated[Namespace, Tag("<namespace>")] | Annotated[HostedTool, Tag("<hosted>")],
    Discriminator(_tag),
    BeforeValidator(_known_tool),
]


class _Mention(Fields):
    bookkeeping = frozenset({"server_label"})

    type: str = "function"
    name: str | None = None
    namespace: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _respell(cls, given: Any) -> Any:
        """Chat nests the fields under their type."""
        kind = _type_of(given)
        if isinstance(given, dict) and isinstance(kind, str) and isinstance(given.get(kind), dict):
            return {key: each for key, each in given.items() if key != kind} | given[kind]
        return given


class NamedTools(_Mention):
    """A `tool_choice` that names one tool, or lists those that are allowed."""

    mode: Literal["auto", "required"] = "auto"
    tools: Items[_Mention] = []

    def described(self) -> Json:
        if self.type != "allowed_tools":
            return _mentioned(self)
        return {"type": self.type, "mode": self.mode, "tools": list(map(_mentioned, self.tools))}


def _mentioned(mention: _Mention) -> Json:
    return mention.model_dump(include=set(_Mention.model_fields), exclude_none=True)


def described(tool: Fields) -> Json:
    """As a response repeats it."""
    fields = tool.model_dump(exclude=set(tool.model_extra or ()))
    if isinstance(tool, Namespace):
        fields["tools"] = list(map(described, tool.tools))
    if isinstance(tool, CustomTool):
        fields["format"] = tool.format.model_dump(include=set(InputFormat.model_fields), exclude_none=True)
    return fields


def full_name(namespace: str | None, name: str) -> str:
    """The one that the model uses. It has no dot, which many formats of calls read as their own."""
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


@dataclass(frozen=True)
class Offered:
    """A tool as the client knows it, and as the model does."""

    name: str
    namespace: str | None
    function: Function
    path: str


class Toolbox:
    """The tools of one request. They come in lists, each under the path of its field."""

    def __init__(self, lists: dict[str, Sequence[Tool]]) -> None:
        self._offered: list[Offered] = []
        self.left_out: list[str] = []  # The path and type of each hosted tool.
        for path, tools in lists.items():
            for index, tool in enumerate(tools):
                if isinstance(tool, HostedTool):
                    self.left_out.append(f"{path}[{index}].{tool.type}")
                else:
                    self._offered += _offers(tool, f"{path}[{index}]")
        if len(self._offered) > MAX_TOOLS:
            raise bad_field("tools", f"come to {len(self._offered)} in all, and the limit is {MAX_TOOLS}")
        self.by_full_name = {each.function.name: each for each in self._offered}

    def plan(self, choice: str | NamedTools, parallel: bool) -> ToolPlan:
        if choice == "required" and self.left_out and not self._offered:
            raise _cannot_run(self.left_out[0].rpartition(".")[2])
        functions = [(each.function, each.path) for each in self._offered]
        return plan_functions(
            functions, choice if isinstance(choice, str) else self._chosen(choice), parallel
        )

    def _chosen(self, choice: NamedTools) -> str | ChosenTools:
        if choice.type in _CALLABLE:
            return ChosenTools(name=self._named(choice))
        if choice.type != "allowed_tools":
            raise _cannot_run(choice.type)
        names = [self._named(each) for each in choice.tools if each.type in _CALLABLE]
        spaces = {each.name for each in choice.tools if each.type == "namespace"}
        names += (each.function.name for each in self._offered if each.namespace and each.namespace in spaces)
        if not names and (hosted := [each.type for each in choice.tools if each.type.startswith(_HOSTED)]):
            if choice.mode == "required":
                raise _cannot_run(hosted[0])
            return "none"
        mentions = [{"name": name} for name in names]
        return ChosenTools.model_validate({"type": choice.type, "mode": choice.mode, "tools": mentions})

    def _named(self, mention: _Mention) -> str:
        """A member of a namespace may also be named after a dot, or alone if no other has its name."""
        name = full_name(mention.namespace, mention.name or "")
        found = [each for each in self._offered if name in (each.name, f"{each.namespace}.{each.name}")]
        return found[0].function.name if len(found) == 1 and name not in self.by_full_name else name


def _cannot_run(kind: str) -> Exception:
    problem = f"asks for a call of {kind[:200]!r}, and this server runs no tools of its own"
    return bad_field("tool_choice", problem, "unsupported_parameter")


def _offers(tool: ResponsesTool | CustomTool | Namespace, path: str) -> Iterator[Offered]:
    if not isinstance(tool, Namespace):
        yield Offered(tool.name, None, _function(tool, tool.name, tool.description), path)
        return
    for index, member in enumerate(tool.tools):
        description = member.description
        if tool.description and not index:  # Once is enough, and a template has no other place for it.
            description = f"About the {tool.name} tools: {tool.description}\n\n{description or ''}".strip()
        function = _function(member, full_name(tool.name, member.name), description)
        yield Offered(member.name, tool.name, function, f"{path}.tools[{index}]")


def _function(tool: ResponsesTool | CustomTool, name: str, description: str | None) -> Function:
    """A custom tool becomes a function of one string, which is how a model knows to call anything."""
    if isinstance(tool, ResponsesTool):
        return Function(name, description, tool.parameters, tool.strict)
    about = "The tool's whole input."
    grammar = None
    if (form := tool.format).type == "grammar":
        about += (
            f" It must match this {'regex' if form.syntax == 'regex' else 'Lark grammar'}:\n{form.definition}"
        )
        grammar = json.dumps({"syntax": form.syntax, "definition": form.definition}, ensure_ascii=False)
    parameters = {
        "type": "object",
        "properties": {INPUT_KEY: {"type": "string", "description": about}},
        "required": [INPUT_KEY],
    }
    return Function(name, description, parameters, strict=True, is_custom=True, input_grammar=grammar)
