"""From a conversation to its prompt's tokens."""

import contextlib
import datetime
from typing import Any

import orjson

from seriatim.cluster.api.chat_types import Conversation, Message
from seriatim.cluster.api.parsing import check_json
from seriatim.cluster.api.served_model import ServedModel
from seriatim.cluster.errors import RequestError, bad_field
from seriatim.cluster.text.template import RESERVED_NAMES


def render_conversation(model: ServedModel, request: Conversation) -> tuple[list[int], datetime.date]:
    """The tokens, and the date that the template was told it is."""
    tokenizer, template = model.tokenizer, model.tokenizer.template
    if template is None:
        raise bad_field("messages", "this model has no chat template; start the server with --chat-template")
    if request.continue_final_message and request.add_generation_prompt:
        raise bad_field("continue_final_message", "cannot be true together with add_generation_prompt")
    if reserved := sorted(RESERVED_NAMES & request.chat_template_kwargs.keys()):
        raise bad_field("chat_template_kwargs", f"may not set {', '.join(reserved)}")

    messages = [
        _plain(index, message, template.knows_developer_role)
        for index, message in enumerate(request.messages)
    ]
    variables = request.chat_template_kwargs
    if not model.settings.allow_control_tokens_in_messages:
        messages, variables = tokenizer.control_tokens.hide([messages, variables])
    date = request.template_date or datetime.datetime.now(datetime.UTC).date()
    opens_turn = not request.continue_final_message and request.add_generation_prompt is not False
    try:
        rendered = template.render(messages, date, opens_turn, request.continue_final_message, variables)
    except Exception as error:  # A template may raise anything over input that it did not expect.
        reason = str(error).partition("\n")[0][:500]
        raise bad_field("messages", f"the chat template refused them: {reason}") from None
    return tokenizer.encode_rendered(model.bounded("messages", rendered), request.add_special_tokens), date


def _plain(index: int, message: Message, knows_developer_role: bool) -> dict[str, Any]:
    """A message as templates expect it."""
    if message.content is None and message.role != "assistant":
        raise bad_field(f"messages[{index}].content", f"is required in a {message.role} message")
    content = message.content or ""
    plain: dict[str, Any] = {
        "role": "system" if message.role == "developer" and not knows_developer_role else message.role,
        "content": content if isinstance(content, str) else "\n".join(part.text for part in content),
    }
    optional = {
        "name": message.name,
        "reasoning_content": message.reasoning or message.reasoning_content,
        "tool_calls": [_with_parsed_arguments(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
    }
    return plain | {key: value for key, value in optional.items() if value}


def _with_parsed_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """Templates take arguments as data. Any that a body could not hold stay as the text that was sent."""
    function = call.get("function")
    if isinstance(function, dict) and isinstance(function.get("arguments"), str):
        with contextlib.suppress(ValueError, RequestError):
            check_json(arguments := orjson.loads(function["arguments"]))
            return {**call, "function": {**function, "arguments": arguments}}
    return call
