"""Small seeded checkpoints, built with transformers' own classes and saved in the published format."""

import itertools
import json

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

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

_SHAPE = {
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
FAMILIES = {
    "llama": lambda: transformers.LlamaConfig(**_SHAPE, tie_word_embeddings=True),
    "llama3": lambda: transformers.LlamaConfig(
        **_SHAPE, head_dim=32, rope_parameters=dict(_LLAMA3_ROPE), attention_bias=True, mlp_bias=True
    ),
    "qwen2": lambda: transformers.Qwen2Config(**{**_SHAPE, "num_key_value_heads": 2}),
    "qwen3": lambda: transformers.Qwen3Config(**{**_SHAPE, "num_key_value_heads": 1}, head_dim=48),
}
_THIN = {**_SHAPE, "hidden_size": 24, "num_hidden_layers": 1}
_WIDE = {
    "wide": lambda: transformers.LlamaConfig(**_THIN | {"vocab_size": WIDE_TOKENIZER_SIZE}),
    "wide and padded": lambda: transformers.LlamaConfig(**_THIN | {"vocab_size": 151_936}),
}


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENIZER_SIZE,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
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
    vocab, merges = {piece: index for index, piece in enumerate(pieces)}, list(map(tuple, learnt["merges"]))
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
    """Weights are drawn at 1/sqrt(fan-in): the default initialisation is too faint to show a fault."""
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config((FAMILIES | _WIDE)[family]())
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            torch.nn.init.normal_(weight, std=weight.shape[1] ** -0.5)
        else:
            torch.nn.init.normal_(weight, mean=1.0 if "norm" in name else 0.0, std=0.3)
    model.save_pretrained(folder, max_shard_size="200KB" if family == "qwen2" else "1GB")
    tokenizer().save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
