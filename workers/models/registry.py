"""The table of model families, by the architecture that a config.json names."""

from importlib import import_module

from seriatim.workers.models.family import Family

# Each is a module of this package, and the name of its `Family`.
ARCHITECTURES = {
    "LlamaForCausalLM": "llama.LLAMA",
    "Qwen2ForCausalLM": "qwen2.QWEN2",
    "Qwen3ForCausalLM": "qwen3.QWEN3",
    "Qwen3MoeForCausalLM": "qwen3.QWEN3_MOE",
    "GraniteMoeForCausalLM": "granite_moe.GRANITE_MOE",
    "GptOssForCausalLM": "gpt_oss.GPT_OSS",
    "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl.QWEN2_5_VL",
    "Idefics3ForConditionalGeneration": "idefics3.IDEFICS3",
    "SmolVLMForConditionalGeneration": "idefics3.SMOLVLM",
}


def family_of(architecture: str) -> Family:
    module, _, name = ARCHITECTURES[architecture].rpartition(".")
    family: Family = getattr(import_module(f"{__package__}.{module}"), name)
    return family
