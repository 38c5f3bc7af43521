"""Renders a conversation as a prompt's tokens."""

import contextlib
import datetime
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import orjson

from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.messages import Conversation, Message, PromptOptions, TextPart, image_path
from seriatim.cluster.api.inputs.parsing import check_json
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.api.inputs.tools import ToolPlan, plan_tools
from seriatim.cluster.config.setting_types import RESERVED_NAMES
from seriatim.cluster.media.prompt import Tokens
from seriatim.cluster.media.urls import read_data_url
from seriatim.cluster.protocol.errors import RequestError, bad_field
from seriatim.cluster.text import harmony_prompt
from seriatim.cluster.text.messages import PastCall, Picture, Turn, joined
from seriatim.cluster.text.parsers.config import Opening
from seriatim.cluster.text.template_messages import template_messages

if TYPE_CHECKING:
    from seriatim.cluster.media.reader import ReadImage


@dataclass(frozen=True)
class Dialogue:
    """A conversation, whichever endpoint spelt it. The two `param` fields are that endpoint's field names."""

    turns: Sequence[Turn]
    tools: ToolPlan
    options: PromptOptions
    effort: str | None
    param: str = "messages"
    effort_param: str = "reasoning_effort"


def past_call(call_id: str | None, name: str, arguments: Any) -> PastCall:
    """Templates take arguments as data. Any that a body could not hold stay as the text that was sent."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    with contextlib.suppress(ValueError, RequestError):
        check_json(parsed := orjson.loads(text or "{}"))
        return PastCall(call_id, name, text or "{}", parsed)
    return PastCall(call_id, name, text, text)


def chat_dialogue(request: Conversation) -> Dialogue:
    names: dict[str | None, str] = {}
    turns = [_turn(index, message, names) for index, message in enumerate(request.messages)]
    tools = plan_tools(request.tools, request.tool_choice, request.parallel_tool_calls)
    return Dialogue(turns, tools, request, request.reasoning_effort)


def _turn(index: int, message: Message, names: dict[str | None, str]) -> Turn:
    """`names` gathers the function that each call so far was of."""
    if message.content is None and message.role != "assistant":
        raise bad_field(f"messages[{index}].content", f"is required in a {message.role} message")
    said: list[str | Picture] = [message.content] if isinstance(message.content, str) else []
    thought = ""
    for place, part in enumerate(message.content if isinstance(message.content, list) else ()):
        if not isinstance(part, TextPart):
            said.append(Picture(part.image_url.url, image_path(index, place)))
        elif part.type == "reasoning" and message.role == "assistant":
            thought += part.text
        else:
            said.append(part.text)
    content, images = joined(said)
    calls = [past_call(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
    names.update((call.id, call.name) for call in calls)
    return Turn(
        role=message.role,
        content=content,
        name=_tool_name(message, names) if message.role == "tool" else message.name,
        reasoning=message.reasoning or thought,
        calls=calls,
        call_id=message.tool_call_id,
        images=images,
    )


def _tool_name(message: Message, names: dict[str | None, str]) -> str | None:
    """A result that has neither an id nor a name is that of the last call."""
    if message.tool_call_id is None:
        return message.name or next(reversed(names.values()), None)
    return names.get(message.tool_call_id, message.name)


def render(
    model: ServedModel, dialogue: Dialogue, context: RequestContext, cache_salt: str | None = None
) -> tuple[Tokens, Opening]:
    """The prompt, and the section in which a reply to it begins."""
    dialogue = _with_default_variables(model, dialogue)
    options = dialogue.options
    tokenizer = model.tokenizer
    if options.continue_final_message and options.add_generation_prompt:
        raise bad_field("continue_final_message", "cannot be true together with add_generation_prompt")
    if reserved := sorted(RESERVED_NAMES & options.chat_template_kwargs.keys()):
        raise bad_field("chat_template_kwargs", f"may not set {', '.join(reserved)}")
    images = _read_images(model, dialogue, context.image_salt(cache_salt))
    given = (dialogue.turns, dialogue.tools.shown, options.chat_template_kwargs)
    control = tokenizer.control_tokens(model.parsers.calls.control_tokens)
    hidden = given if model.settings.allow_control_tokens_in_messages else control.hide(given)
    date = template_date(model, options, context)
    is_harmony = model.parsers.is_harmony and not model.settings.chat_template
    rendered = (_in_harmony if is_harmony else _by_template)(model, dialogue, date, *hidden)
    ids = tokenizer.encode_rendered(
        model.bounded(dialogue.param, rendered), options.add_special_tokens, control
    )
    tokens = model.images.expand(ids, images, dialogue.param) if model.images and images else Tokens(ids)
    return tokens, _opening(model, dialogue, rendered)


def template_date(model: ServedModel, options: PromptOptions, context: RequestContext) -> datetime.date:
    """The date that the chat template is told."""
    return options.template_date or model.settings.template_date or context.origin.date


def _with_default_variables(model: ServedModel, dialogue: Dialogue) -> Dialogue:
    """The request's own win, and so does its reasoning effort over the variables that it would set."""
    defaults = dict(model.settings.default_chat_template_kwargs)
    switches = {"enable_thinking", model.parsers.thoughts.switch}
    if dialogue.effort or switches & dialogue.options.chat_template_kwargs.keys():
        defaults = {name: each for name, each in defaults.items() if name not in switches}
    if dialogue.effort:
        defaults.pop("reasoning_effort", None)
    variables = defaults | dialogue.options.chat_template_kwargs
    return replace(dialogue, options=dialogue.options.model_copy(update={"chat_template_kwargs": variables}))


def _read_images(model: ServedModel, dialogue: Dialogue, cache_salt: str | None) -> "list[ReadImage]":
    if not (pictures := [picture for turn in dialogue.turns for picture in turn.images]):
        return []
    reader = model.reader_of([picture.param for picture in pictures])
    options = reader.options(dialogue.options.mm_processor_kwargs, "mm_processor_kwargs")
    return reader.read(((p.param, read_data_url(p.url, p.param), options) for p in pictures), cache_salt)


def _in_harmony(
    model: ServedModel,
    dialogue: Dialogue,
    date: datetime.date,
    turns: list[Turn],
    tools: list[Any],
    variables: dict[str, Any],
) -> str:
    effort = dialogue.effort or variables.get("reasoning_effort", "medium")
    if effort not in harmony_prompt.EFFORTS:
        param = dialogue.effort_param if dialogue.effort else "chat_template_kwargs.reasoning_effort"
        raise bad_field(param, f"must be one of {', '.join(harmony_prompt.EFFORTS)} for this model")
    for index, turn in enumerate(turns):
        if turn.role == "tool" and not turn.name:
            raise bad_field(f"messages[{index}].tool_call_id", "is not the id of an earlier call")
    continues = dialogue.options.continue_final_message
    if continues and (turns[-1].role != "assistant" or turns[-1].calls):
        raise bad_field("continue_final_message", "needs an assistant's message with no calls to come last")
    identity = str(variables.get("model_identity", harmony_prompt.IDENTITY))
    return harmony_prompt.render_harmony(
        turns, tools, date, effort, identity, dialogue.options.opens_turn, continues
    )


def _by_template(
    model: ServedModel,
    dialogue: Dialogue,
    date: datetime.date,
    turns: list[Turn],
    tools: list[Any],
    variables: dict[str, Any],
) -> str:
    if (template := model.tokenizer.tool_template if tools else model.tokenizer.template) is None:
        raise bad_field(
            dialogue.param, "this model has no chat template; start the server with --chat-template"
        )
    if dialogue.effort:
        variables = {
            "reasoning_effort": dialogue.effort,
            "enable_thinking": dialogue.effort != "none",
            **variables,
        }
    if "enable_thinking" in variables:
        variables = {model.parsers.thoughts.switch: variables["enable_thinking"], **variables}
    if tools and template.knows_tools:
        variables = {**variables, "tools": [tool.described() for tool in tools]}
    options = dialogue.options
    for is_strict in (False, True):
        messages = template_messages(turns, tools, template, model.parsers, is_strict)
        try:
            return template.render(
                messages, date, options.opens_turn, options.continue_final_message, variables
            )
        except Exception as error:  # A template may raise anything over input that it did not expect.
            reason = str(error).partition("\n")[0][:500]
    raise bad_field(dialogue.param, f"the chat template refused them: {reason}")


def _opening(model: ServedModel, dialogue: Dialogue, rendered: str) -> Opening:
    """Read from how the prompt ends, so that it holds whichever switch a template has for thinking."""
    parsers = model.parsers
    options = dialogue.options
    form = parsers.thoughts
    end = rendered.rstrip()
    if parsers.reasoning is None:
        return "answer"
    if options.continue_final_message:
        said = dialogue.turns[-1].content
        is_open = not parsers.is_harmony and said.rfind(form.start) > said.rfind(form.end)
        return "reasoning" if is_open else "answer"
    if parsers.is_harmony:
        return "undecided"
    if end.endswith((form.start + form.label, form.end)):
        return "answer" if end.endswith(form.end) else "reasoning"
    is_off = dialogue.effort == "none" or options.chat_template_kwargs.get("enable_thinking") is False
    return "reasoning" if form.is_implied and not is_off else "undecided"
