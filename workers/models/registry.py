"""The table of model families, by the architecture that a config.json names."""

from importlib import import_module

from seriatim.workers.models.family import Family

# Each is a module of this package, and the name of its `Family`.
ARCHITECTURES = {
    "LlamaForCausalLM": "llama.LLAMA",
    "Qwen2ForCausalLM": "qwen2.QWEN2",
    "Qwen3ForCausalLM": "qwen3.QWEN3",
    "Qwen3MoeForCausalLM": "qwen3.QWEN3_MOE",
    "GraniteMoeForCausalLM": "granite.GRANITE_MOE",
    "GraniteForCausalLM": "granite.GRANITE",
    "MistralForCausalLM": "mistral.MISTRAL",
    "Mistral3ForConditionalGeneration": "mistral.MISTRAL3",
    "Olmo2ForCausalLM": "olmo2.OLMO2",
    "Phi3ForCausalLM": "phi3.PHI3",
    "Gemma3ForCausalLM": "gemma3.GEMMA3",
    "Gemma3ForConditionalGeneration": "gemma3.GEMMA3_WITH_TOWER",
    "Gemma4ForCausalLM": "gemma4.GEMMA4",
    "Gemma4ForConditionalGeneration": "gemma4.GEMMA4_WITH_TOWERS",
    "Qwen3NextForCausalLM": "qwen3_5.QWEN3_NEXT",
    "Qwen3_5ForCausalLM": "qwen3_5.QWEN3_5_TEXT",
    "Qwen3_5MoeForCausalLM": "qwen3_5.QWEN3_5_MOE_TEXT",
    "Qwen3_5ForConditionalGeneration": "qwen3_5.QWEN3_5",
    "Qwen3_5MoeForConditionalGeneration": "qwen3_5.QWEN3_5_MOE",
    "DeepseekV3ForCausalLM": "deepseek_v3.DEEPSEEK_V3",
    "KimiK25ForConditionalGeneration": "deepseek_v3.KIMI_K2_5",
    "Glm4MoeForCausalLM": "glm4_moe.GLM4_MOE",
    "Qwen3VLForConditionalGeneration": "qwen3_vl.QWEN3_VL",
    "Qwen3VLMoeForConditionalGeneration": "qwen3_vl.QWEN3_VL_MOE",
    "GptOssForCausalLM": "gpt_oss.GPT_OSS",
    "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl.QWEN2_5_VL",
    "Idefics3ForConditionalGeneration": "idefics3.IDEFICS3",
    "SmolVLMForConditionalGeneration": "idefics3.SMOLVLM",
}


def family_of(architecture: str) -> Family:
    module, _, name = ARCHITECTURES[architecture].rpartition(".")
    family: Family = getattr(import_module(f"{__package__}.{module}"), name)
    return family
