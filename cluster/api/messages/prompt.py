"""A Messages request as a dialogue, and the count of its tokens."""

import datetime
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.conversation import Dialogue, render
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.inputs.tools import ChatTools, ToolPlan, plan_tools
from seriatim.cluster.api.messages.protocol import CountTokensRequest, Tool
from seriatim.cluster.api.messages.turns import turns_of
from seriatim.cluster.protocol.errors import RequestError, bad_field
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.text.template import ChatTemplate

_CHAT_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
# Harmony has three efforts, and cannot do without reasoning.
_HARMONY_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
_CHAT_TOOL_PATH = re.compile(r"tools\[(\d+)\]\.function(\.parameters)?")


def count_tokens(model: ServedModel, request: CountTokensRequest, context: RequestContext) -> Json:
    with own_field_names(request):
        tokens, _ = render(model, dialogue_of(model, request), context)
    return {"input_tokens": len(tokens.ids)}


def dialogue_of(model: ServedModel, request: CountTokensRequest) -> Dialogue:
    tools = _plan(request)
    is_harmony = model.parsers.is_harmony
    template = model.tokenizer.tool_template if tools.shown else model.tokenizer.template
    is_built_in = is_harmony and not model.settings.chat_template
    turns = turns_of(request, is_built_in or template is None or _keeps_later_system(template))

    options = request.model_copy()
    last = turns[-1]
    is_told = {"continue_final_message", "add_generation_prompt"} & request.model_fields_set
    if last.role == "assistant" and not (last.calls or is_told) and len(turns) > 1:
        # The reply goes on from the end of the assistant's message, if that has anything to go on from.
        options.continue_final_message = bool(last.content)
        turns = turns if last.content else turns[:-1]

    configs = [request.output_config, *(message.output_config for message in request.messages)]
    effort: str | None = next((each.effort for each in reversed(configs) if each and each.effort), None)
    if request.thinking and request.thinking.type == "disabled":
        effort = "none"
    elif request.thinking:
        options.chat_template_kwargs = {"enable_thinking": True, **request.chat_template_kwargs}
    if effort and is_harmony:
        effort = _HARMONY_EFFORTS.get(effort, effort)
    return Dialogue(turns, tools, options, effort, effort_param="output_config.effort")


@lru_cache(maxsize=8)
def _keeps_later_system(template: ChatTemplate) -> bool:
    """Some templates refuse a system message that is not the first, and some leave it out."""
    roles = ("system", "user", "system", "assistant", "user", "system")
    messages = [{"role": role, "content": f"trial {index}."} for index, role in enumerate(roles)]
    try:
        rendered = template.render(messages, datetime.date.today())
    except Exception:
        return False
    return re.findall(r"trial \d\.", rendered) == [message["content"] for message in messages]


def _offered(request: CountTokensRequest) -> list[int]:
    """The indices of the tools that the prompt shows. A deferred one waits until a block names it."""
    tools = request.tools
    has_hosted_search = any(tool.type.startswith("tool_search") for tool in tools)  # Nothing here runs it.
    withheld = {tool.name for tool in tools if tool.defer_loading and not has_hosted_search}
    for _, block in request.blocks():
        if block.type == "tool_removal" and block.tool:
            withheld.add(block.tool.name)
        elif block.type in ("tool_addition", "tool_reference"):
            withheld.discard(block.tool.name if block.tool else block.tool_name)
    if request.tool_choice.type == "tool":
        withheld.discard(request.tool_choice.name)
    return [index for index, tool in enumerate(tools) if tool.type == "custom" and tool.name not in withheld]


def _plan(request: CountTokensRequest) -> ToolPlan:
    choice = request.tool_choice
    for index, tool in enumerate(request.tools):
        if tool.type == "custom" and tool.name is None:
            raise bad_field(f"tools[{index}].name", "is required", "missing_required_parameter")
        if tool.type != "custom" and choice.type == "tool" and tool.name == choice.name:
            problem = f"names a tool of type {tool.type[:80]!r}, which only Anthropic's own service has"
            raise bad_field("tool_choice", problem, "unsupported_parameter")
    as_in_chat = ChatTools.model_validate(
        {
            "tools": [{"function": _function(request.tools[index])} for index in _offered(request)],
            "tool_choice": _CHAT_CHOICES.get(choice.type) or {"function": {"name": choice.name or ""}},
        }
    )
    return plan_tools(as_in_chat.tools, as_in_chat.tool_choice, not choice.disable_parallel_tool_use)


def _function(tool: Tool) -> Json:
    description = tool.description
    if tool.input_examples:
        examples = [json.dumps(example, ensure_ascii=False) for example in tool.input_examples]
        description = "\n".join(filter(None, (description, "Examples of its input:", *examples)))
    return {
        "name": tool.name,
        "description": description,
        "parameters": tool.input_schema,
        "strict": tool.strict,
    }


@contextmanager
def own_field_names(request: CountTokensRequest) -> Iterator[None]:
    """Code that all endpoints share names a tool by its place in chat."""
    try:
        yield
    except RequestError as error:
        if not (error.param and (found := _CHAT_TOOL_PATH.match(error.param))):
            raise
        own = f"tools[{_offered(request)[int(found[1])]}]" + (".input_schema" if found[2] else "")
        message, param = (text.replace(found[0], own, 1) for text in (error.message, error.param))
        raise RequestError(message, param, error.status, error.code) from None
