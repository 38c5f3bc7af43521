"""Chat templates, rendered by transformers with the date as an input."""

import datetime
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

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
        self.knows_tools = bool(re.search(r"\btools\b", source))
        self.knows_tool_calls = "tool_calls" in source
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

    def expect_images(self, marker: str) -> None:
        """Try out how it takes them. `marker` is what it should write for one."""

        def shows(content: Any, wanted: str) -> bool:
            try:
                return wanted in self.render([{"role": "user", "content": content}], datetime.date.today())
            except Exception:
                return False

        self.image_marker = marker
        self.knows_plain_content = shows("a trial text", "a trial text")
        self.knows_image_parts = shows([{"type": "image"}], marker)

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
