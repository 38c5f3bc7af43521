"""Messages as other servers and proxies return them, rewritten in OpenAI's chat spelling.

A client sends back whatever it got, so a history may come from any of them.
"""

from typing import Any

_ROLES = {"ipython": "tool", "function": "tool", "model": "assistant"}
_TEXT_TYPES = (None, "text", "input_text", "output_text")
_REASONING_TYPES = ("thinking", "redacted_thinking", "reasoning", "reasoning_text", "summary_text")
# Where Ollama, LiteLLM and OpenRouter put it. Each may repeat what another has.
_REASONING_FIELDS = ("thinking", "thinking_blocks", "reasoning_details")


def _reasoning_in(value: Any) -> str:
    """The readable text of a reasoning block, or of a list of them. An encrypted one has none."""
    if isinstance(value, list):
        return "".join(map(_reasoning_in, value))
    if isinstance(value, dict):
        texts = (
            _reasoning_in(value.get(key)) for key in ("thinking", "text", "reasoning", "content", "summary")
        )
        return next(filter(None, texts), "")
    return value if isinstance(value, str) else ""


def plain_part(part: Any) -> Any:
    """A part that holds text, as one of type `text` or `reasoning`. Any other is left as it is."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, dict):
        return part
    if part.get("type") in _REASONING_TYPES:
        return {"type": "reasoning", "text": _reasoning_in(part)}
    if part.get("type") == "refusal":
        return {"type": "text", "text": part.get("refusal")}
    return part | {"type": "text"} if part.get("type") in _TEXT_TYPES and "text" in part else part


def plain_call(call: Any) -> Any:
    """OpenAI's custom tools take free text, which becomes a function's one argument."""
    if isinstance(call, dict) and isinstance(custom := call.get("custom"), dict):
        arguments = {"input": custom.get("input")}
        return {"id": call.get("id"), "function": {"name": custom.get("name"), "arguments": arguments}}
    return call


def plain_message(given: dict[str, Any]) -> dict[str, Any]:
    """Of a message that has no nulls."""
    message = dict(given)
    if isinstance(role := message.get("role"), str):
        message["role"] = _ROLES.get(role, role)
    if isinstance(message.get("content"), dict):
        message["content"] = [message["content"]]
    if not message.get("content") and isinstance(message.get("refusal"), str):
        message["content"] = message["refusal"]
    if message.get("role") == "tool":  # A function may return nothing.
        message.setdefault("content", "")
    if call := message.pop("function_call", None):
        message["tool_calls"] = message.get("tool_calls") or [{"function": call}]
    if isinstance(audio := message.get("audio"), dict) and "transcript" in audio:
        message["content"] = message.get("content") or audio["transcript"]
        del message["audio"]
    spellings = [message.pop(name, None) for name in ("reasoning", "reasoning_content", *_REASONING_FIELDS)]
    if reasoning := next(filter(None, map(_reasoning_in, spellings)), None):
        message["reasoning"] = reasoning
    if not message.get("images"):
        message.pop("images", None)
    return message
