"""Tells which formats a model writes, from its template, its added tokens and its architecture."""

from collections.abc import Container

from seriatim.cluster.text.parsers.formats import CALL_FORMATS, END_THINK, THINK

# The first of these that a template spells is its format.
_CALL_MARKS = {
    "<parameter=": "qwen3_coder",
    "<function=": None,  # With no parameters in tags, it is a format that we do not have.
    "<arg_key>": "glm45",
    "<|tool_call>": "gemma4",
    "<|tool_calls_section_begin|>": "kimi_k2",
    "[TOOL_CALLS]": "mistral",
    "<function_calls>": "olmo3",
    "<|/tool|>": "phi4_mini_json",
    "<|tool_call|>": "granite",
    "<tool_call>": "hermes",
    "<|python_tag|>": "llama3_json",
}
# For a template that shows no calls, by the start of the architecture's name.
_CALLS_BY_ARCHITECTURE = {"gemma3": "pythonic", "olmo": "olmo3"}
_REASONING_MARKS = {"<channel|>": "gemma4", "[/THINK]": "mistral"}
# Families that write <think> with whitespace of their own, by their format of calls.
_REASONING_BY_CALLS = {
    "deepseek_v3": "deepseek_v3",
    "deepseek_v31": "deepseek_v3",
    "glm45": "glm45",
    "kimi_k2": "kimi_k2",
    "olmo3": "olmo3",
}


def detect_calls(template: str, added_tokens: Container[str], architecture: str) -> str | None:
    """A template that shows its format decides. One that was reworded still has its family's tokens."""
    family = architecture.lower()
    shown = [name for mark, name in _CALL_MARKS.items() if mark in template]
    if "<|start_header_id|>" in template and "ipython" in template:
        shown.append("llama3_json")
    # Models distilled from DeepSeek's have its template, and were not taught its calls.
    if family.startswith("deepseek") and CALL_FORMATS["deepseek_v3"].openers[0] in template:
        shown.append("deepseek_v3" if "```json" in template else "deepseek_v31")
    shown += (name for start, name in _CALLS_BY_ARCHITECTURE.items() if family.startswith(start))
    shown += (name for mark, name in _CALL_MARKS.items() if mark in added_tokens)
    return next(iter(shown), None)


def detect_reasoning(template: str, added_tokens: Container[str], calls: str | None) -> str | None:
    shown = [name for mark, name in _REASONING_MARKS.items() if mark in template]
    if THINK in template or END_THINK in template or END_THINK in added_tokens:
        shown.append(_REASONING_BY_CALLS.get(calls or "", "qwen3"))
    shown += (name for mark, name in _REASONING_MARKS.items() if mark in added_tokens)
    return next(iter(shown), None)


def calls_version(name: str | None, template: str, added_tokens: Container[str]) -> str | None:
    """One name of vLLM's can stand for several generations of a format."""
    if name == "mistral" and "[ARGS]" not in template and "[ARGS]" not in added_tokens:
        return "mistral_spaced_list" if "[TOOL_CALLS] [" in template else "mistral_list"
    return _glm_version(name, template)


def reasoning_version(name: str | None, template: str) -> str | None:
    if name == "mistral" and "[THINK]" not in template and THINK in template:  # The first Magistral.
        return "qwen3"
    return _glm_version(name, template)


def _glm_version(name: str | None, template: str) -> str | None:
    return "glm47" if name == "glm45" and "</arg_key><arg_value>" in template else name
