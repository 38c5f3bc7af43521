"""The values of --reasoning-parser and --tool-call-parser, which are vLLM's."""

from typing import Literal

ReasoningParserName = Literal["auto", "none", "openai_gptoss", "qwen3", "deepseek_r1"]
ToolParserName = Literal["auto", "none", "openai", "hermes", "llama3_json", "granite"]
