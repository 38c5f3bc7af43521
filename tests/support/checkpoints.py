"""Small seeded checkpoints, built with transformers' own classes and saved in the published format."""

import functools
import itertools
import json

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support import quantized
from tests.support.families import LATER_FAMILIES

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
OLMO2 = "allenai/OLMo-2-0425-1B-Instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CORPUS = [
    "The tide comes in and the tide goes out, twice in each day, because the moon pulls on the sea.",
    "maple cedar birch, and the three primary colours are red, yellow and blue. Hello there, user!",
    "system assistant: count upwards, name a fruit, explain tides. la la la la ab cd ef gh ab cd ef gh",
] * 4
TOKENIZER_SIZE = 360
WIDE_TOKENIZER_SIZE = 151_665
VOCAB_SIZE = 371  # Wider than the tokenizer, and no multiple of 16.

SHAPE = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_PACKABLE = {**SHAPE, "hidden_size": 96, "intermediate_size": 64, "head_dim": 16}
WINDOW = 24
_YARN = {"rope_type": "yarn", "rope_theta": 9000.0, "factor": 32.0, "original_max_position_embeddings": 128}
FAMILIES = {
    "llama": lambda: transformers.LlamaConfig(**SHAPE, tie_word_embeddings=True),
    "llama3": lambda: transformers.LlamaConfig(
        **SHAPE, head_dim=32, rope_parameters=dict(_LLAMA3_ROPE), attention_bias=True, mlp_bias=True
    ),
    "qwen2": lambda: transformers.Qwen2Config(**{**SHAPE, "num_key_value_heads": 2}),
    "qwen3": lambda: transformers.Qwen3Config(**{**SHAPE, "num_key_value_heads": 1}, head_dim=48),
    "gpt-oss": lambda: transformers.GptOssConfig(
        **_PACKABLE | {"num_hidden_layers": 3},
        num_local_experts=12,
        sliding_window=WINDOW,
        swiglu_limit=1.5,  # So that it clamps.
        rope_parameters={**_YARN, "truncate": False},
    ),
    "qwen3-moe": lambda: transformers.Qwen3MoeConfig(
        **_PACKABLE | {"num_hidden_layers": 3},
        num_experts=8,
        num_experts_per_tok=3,
        moe_intermediate_size=40,
        mlp_only_layers=[1],
        rope_parameters=dict(_YARN),
    ),
    "granite-moe": lambda: transformers.GraniteMoeConfig(
        **SHAPE,
        num_local_experts=5,
        attention_multiplier=0.2,
        embedding_multiplier=0.02,  # So small that the norm's epsilon matters.
        residual_multiplier=0.22,
        logits_scaling=1.7,
        tie_word_embeddings=True,
    ),
}
FAMILIES |= LATER_FAMILIES
_qwen2 = functools.partial(transformers.Qwen2Config, **_PACKABLE)
QUANTIZED = {
    "gpt-oss, MXFP4": (FAMILIES["gpt-oss"], quantized.to_mxfp4),
    "qwen2, GPTQ": (_qwen2, functools.partial(quantized.to_gptq, group_size=64)),
    "qwen2, GPTQ with desc_act": (
        _qwen2,
        functools.partial(quantized.to_gptq, sym=False, desc_act=True, quirks=True),
    ),
    "qwen2, GPTQ v2": (
        _qwen2,
        functools.partial(quantized.to_gptq, group_size=-1, sym=False, checkpoint_format="gptq_v2"),
    ),
    "qwen3-moe, GPTQ": (
        lambda: transformers.Qwen3MoeConfig(
            **_PACKABLE, num_experts=16, moe_intermediate_size=40, norm_topk_prob=True
        ),
        functools.partial(quantized.to_gptq, desc_act=True),
    ),
}
_THIN = {**SHAPE, "hidden_size": 24, "num_hidden_layers": 1}
_WIDE = {
    "wide": lambda: transformers.LlamaConfig(**_THIN | {"vocab_size": WIDE_TOKENIZER_SIZE}),
    "wide and padded": lambda: transformers.LlamaConfig(**_THIN | {"vocab_size": 151_936}),
}


def byte_level_tokenizer(corpus=CORPUS, size=TOKENIZER_SIZE):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(corpus, trainer)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def wide_tokenizer():
    """As many tokens as Qwen2.5's, which is no multiple of 32. The added ones are bits of JSON."""
    small = json.loads(byte_level_tokenizer().backend_tokenizer.to_str())
    vocab = small["model"]["vocab"]
    for spelling in map("".join, itertools.product('abcdefghi01{}":,[]ĠĊ', repeat=4)):
        if len(vocab) < WIDE_TOKENIZER_SIZE:
            vocab.setdefault(spelling, len(vocab))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(small)), eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def sentencepiece_tokenizer():
    """Laid out as Llama 2's is: a dummy space, byte fallback and a BOS token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(CORPUS, trainers.BpeTrainer(vocab_size=100, show_progress=False))
    learnt = json.loads(trained.to_str())["model"]
    pieces = [*CONTROL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *learnt["vocab"]]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    merges = list(map(tuple, learnt["merges"]))
    tokenizer = Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    tokenizer.add_special_tokens([AddedToken(token, normalized=False) for token in CONTROL_TOKENS])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=TEMPLATE
    )


def build(folder, family, tokenizer=byte_level_tokenizer, seed=0):
    config, quantize = QUANTIZED.get(family) or ((FAMILIES | _WIDE)[family], None)
    torch.manual_seed(seed)
    model = draw_model(config())
    model.save_pretrained(folder, max_shard_size="200KB" if family in ("qwen2", "qwen3-moe") else "1GB")
    tokenizer().save_pretrained(folder)
    if quantize:
        quantize(folder)
    return folder


def draw_model(config, kind=transformers.AutoModelForCausalLM):
    """Weights are drawn at 1/sqrt(fan-in): the default initialisation is too faint to show a fault."""
    model = kind.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() > 1 and not name.endswith("bias"):
            fan_in = (
                weight[0].numel()
                if weight.dim() > 3
                else weight.shape[1 if config.model_type == "gpt_oss" else -1]
            )
            torch.nn.init.normal_(weight, std=fan_in**-0.5)
        else:
            torch.nn.init.normal_(weight, mean=float("norm" in name), std=2.0 if "sinks" in name else 0.3)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "layer_scalar")):
            torch.nn.init.normal_(buffer, mean=float("scalar" in name), std=0.2)
    return model


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
