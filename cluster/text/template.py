"""Chat templates, rendered by transformers with the date as an input."""

import datetime
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seriatim.cluster.text.messages import Function
from seriatim.workers.errors import StartupError

# Variables and arguments that a request's own fields set.
# transformers passes a template plain data only, so its clock is replaced from inside the template.
_PINNED_CLOCK = (
    "{% macro strftime_now(format) %}{% set now = namespace(text=format) %}"
    "{% for code, value in pinned_date %}{% set now.text = now.text.replace(code, value) %}{% endfor %}"
    "{{ now.text }}{% endmacro %}\n"
)
_DATE_CODES = [
    f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcCdDeFgGhHIjklmMpPrRSTuUVwWxXyYzZf"
]
_TOOL_FIELDS = ("tools", "functions")
_TRIAL = "a_trial_text"
_QUESTION = {"role": "user", "content": "a"}
_CALL_ID = "call00000"
_TOOL = Function("f", "a", {"type": "object", "properties": {}, "required": []}).described()


def read_template(setting: str) -> str:
    """The `chat_template` setting is a file's path or the template itself."""
    if "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise StartupError(
            f"--chat-template is neither a Jinja template nor a readable file: {error}"
        ) from None


class ChatTemplate:
    """One Jinja chat template, and what it is known to support."""

    def __init__(self, source: str, special_tokens: Mapping[str, Any]) -> None:
        from jinja2 import TemplateSyntaxError

        self._source = _PINNED_CLOCK + source
        self._special_tokens = special_tokens
        self.knows_developer_role = "developer" in source
        # Phi's and OLMo's take the tools as JSON, in a field of the system message.
        self.tools_field = next((each for each in _TOOL_FIELDS if self._shows_field(each)), None)
        self.knows_tools = bool(re.search(r"\btools\b", source)) and self.tools_field != "tools"
        instructions = [{"role": "system", "content": text} for text in ("a", _TRIAL)]
        self.knows_later_system = self._shows([*instructions, _QUESTION])
        has_calls = "tool_calls" in source
        takes_data = has_calls and self._shows_call({})
        self.needs_arguments_as_text = has_calls and not takes_data and self._shows_call("{}")
        self.knows_tool_calls = takes_data or self.needs_arguments_as_text
        self.knows_tool_role = (
            self.knows_tools or self.knows_tool_calls or (has_calls and self._shows_result())
        )
        self.image_marker = ""
        self.knows_image_parts = False
        self.knows_plain_content = True
        self.speaks_harmony = "<|channel|>" in source
        self.text = source
        try:
            self.render([{"role": "user", "content": ""}], datetime.date.today())
        except TemplateSyntaxError as error:
            raise StartupError(
                f"the chat template has an error on line {error.lineno - 1}: {error.message}"
            ) from None
        except Exception:  # It compiled. A template is free to refuse this conversation.
            return

    def _shows(self, messages: list[dict[str, Any]], wanted: str = _TRIAL, **variables: Any) -> bool:
        try:
            return wanted in self.render(messages, datetime.date.today(), variables=variables)
        except Exception:
            return False

    def _shows_field(self, field: str) -> bool:
        return self._shows([{"role": "system", "content": "a", field: _TRIAL}, _QUESTION])

    def _shows_call(self, arguments: Any) -> bool:
        call = {"id": _CALL_ID, "type": "function", "function": {"name": _TRIAL, "arguments": arguments}}
        result = {"role": "tool", "content": "a", "tool_call_id": _CALL_ID}
        messages: list[dict[str, Any]] = [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            result,
        ]
        return self._shows(messages, tools=[_TOOL])

    def _shows_result(self) -> bool:
        answer = {"role": "assistant", "content": "a"}
        return self._shows([_QUESTION, answer, {"role": "tool", "content": _TRIAL}])

    def expect_images(self, marker: str) -> None:
        """Try out how it takes them. `marker` is what it should write for one."""
        self.image_marker = marker
        self.knows_plain_content = self._shows([{"role": "user", "content": _TRIAL}])
        self.knows_image_parts = self._shows([{"role": "user", "content": [{"type": "image"}]}], marker)

    def render(
        self,
        messages: list[dict[str, Any]],
        date: datetime.date,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        from transformers.utils.chat_template_utils import render_jinja_template

        pinned_date = [("%%", "\0"), *((code, date.strftime(code)) for code in _DATE_CODES), ("\0", "%")]
        rendered: Any = render_jinja_template(
            [messages],
            chat_template=self._source,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            pinned_date=pinned_date,
            **{**self._special_tokens, **(variables or {})},
        )
        return str(rendered[0][0])
