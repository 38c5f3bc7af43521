"""The values of --reasoning-parser and --tool-call-parser, which are vLLM's."""

from typing import Literal

ReasoningParserName = Literal[
    "auto",
    "none",
    "openai_gptoss",
    "qwen3",
    "deepseek_r1",
    "deepseek_v3",
    "gemma4",
    "glm45",
    "glm47",
    "kimi_k2",
    "mistral",
    "olmo3",
]
ToolParserName = Literal[
    "auto",
    "none",
    "openai",
    "hermes",
    "llama3_json",
    "granite",
    "deepseek_v3",
    "deepseek_v31",
    "gemma4",
    "glm45",
    "glm47",
    "kimi_k2",
    "mistral",
    "olmo3",
    "phi4_mini_json",
    "pythonic",
    "qwen3_coder",
    "qwen3_xml",
]
