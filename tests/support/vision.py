"""Small seeded vision checkpoints, and transformers' own way with them."""

import json

import torch
import transformers
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from tests.support import checkpoints, families

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
FAMILIES = (
    "qwen2.5-vl",
    "qwen2.5-vl, as first published",
    "idefics3",
    "smolvlm",
    "qwen3-vl",
    "qwen3-vl-moe",
    "qwen3.5-vl",
)
IMAGE_TOKEN = checkpoints.TOKENIZER_SIZE
_QWEN_TOKENS = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
_QWEN_IDS = {
    f"{name}_token_id": IMAGE_TOKEN + i
    for i, name in enumerate(("image", "vision_start", "vision_end", "video"))
}
_QWEN_MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
_IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_IDEFICS_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
_PARTS = "{% for p in m.content %}{{ 'MARKER' if p.type == 'image' else p.text }}{% endfor %}"
# Qwen's template takes a text or parts, and the first ones of Idefics3 took only parts.
_QWEN_CONTENT = "{% if m.content is string %}{{ m.content }}{% else %}" + _PARTS + "{% endif %}"


def _tokenizer(tokens, content, marker):
    tokenizer = checkpoints.byte_level_tokenizer()
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = checkpoints.TEMPLATE.replace(
        "{{ m.content }}", content.replace("MARKER", marker)
    )
    return tokenizer


def _qwen(folder, is_old):
    rope = {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [1, 2, 3]}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 72}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**checkpoints.SHAPE, "rope_parameters": rope},
        vision_config={**tower, "patch_size": 4, "window_size": 16, "fullatt_block_indexes": [1]},
        **_QWEN_IDS,
    )
    checkpoints.draw_model(config, transformers.AutoModelForImageTextToText).save_pretrained(
        folder, save_original_format=is_old
    )
    tokenizer = _tokenizer(_QWEN_TOKENS, _QWEN_CONTENT, _QWEN_MARKER)
    if is_old:
        _as_first_published(folder, tokenizer)
    else:
        Qwen2VLImageProcessorPil(patch_size=4, min_pixels=16, max_pixels=64**2).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _qwen3(folder, family):
    rope = {
        "rope_type": "default",
        "rope_theta": 500.0,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    }
    text = checkpoints.SHAPE | {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": rope}
    tower = {"depth": 3, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 72}
    tower |= {"patch_size": 4, "num_position_embeddings": 25}
    stacked = tower | {"deepstack_visual_indexes": [0, 2]}
    delta_net = families.DELTA_NET | {"rope_parameters": rope | {"partial_rotary_factor": 0.5}}
    kind, text, tower = {
        "qwen3-vl": (transformers.Qwen3VLConfig, text, stacked),
        "qwen3-vl-moe": (transformers.Qwen3VLMoeConfig, text | families.EXPERTS, stacked),
        "qwen3.5-vl": (transformers.Qwen3_5Config, delta_net, tower),
    }[family]
    config = kind(text_config=text, vision_config=tower, **_QWEN_IDS)
    checkpoints.draw_model(config, transformers.AutoModelForImageTextToText).save_pretrained(folder)
    Qwen2VLImageProcessorPil(patch_size=4, min_pixels=16, max_pixels=64**2).save_pretrained(folder)
    _tokenizer(_QWEN_TOKENS, _QWEN_CONTENT, _QWEN_MARKER).save_pretrained(folder)


def _as_first_published(folder, tokenizer):
    """A flat config, pixel limits under their old names, and the template for images in a file of its own."""
    config = json.loads((folder / "config.json").read_text())
    text = {
        key: value
        for key, value in config.pop("text_config").items()
        if key not in ("rope_parameters", "layer_types")
    }
    rope = {"rope_theta": 500.0, "rope_scaling": {"type": "mrope", "mrope_section": [1, 2, 3]}}
    files = {
        "config.json": text | config | rope | {"sliding_window": 32768},
        "preprocessor_config.json": {"min_pixels": 16, "max_pixels": 64**2, "patch_size": 4},
        "chat_template.json": {"chat_template": tokenizer.chat_template},
        "tokenizer_config.json": {},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    tokenizer.chat_template = None


def _idefics(folder, is_smolvlm):
    kind, images, processor = (
        (transformers.SmolVLMConfig, SmolVLMImageProcessorPil, None)
        if is_smolvlm
        else (transformers.Idefics3Config, Idefics3ImageProcessorPil, transformers.Idefics3Processor)
    )
    tower = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = kind(
        text_config={**checkpoints.SHAPE, "model_type": "llama", "pad_token_id": 0},
        vision_config={**tower, "image_size": 16, "patch_size": 4},
        image_token_id=IMAGE_TOKEN,
    )
    checkpoints.draw_model(config, transformers.AutoModelForImageTextToText).save_pretrained(folder)
    tokenizer = _tokenizer(_IDEFICS_TOKENS, _PARTS, "<image>")
    images = images(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    if processor:
        processor(images, tokenizer, 4, tokenizer.chat_template).save_pretrained(folder)
    else:
        images.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def build(folder, family):
    torch.manual_seed(0)
    if family.startswith("qwen3"):
        _qwen3(folder, family)
    elif family.startswith("qwen"):
        _qwen(folder, "first published" in family)
    else:
        _idefics(folder, family == "smolvlm")
    return folder


def expected_inputs(model, parts, **options):
    """What transformers makes of one user message of texts and images."""
    images = [part for part in parts if not isinstance(part, str)]
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts]
    tokenizer, config = (
        kind.from_pretrained(model) for kind in (transformers.AutoTokenizer, transformers.AutoConfig)
    )
    template = (
        tokenizer.chat_template or json.loads((model / "chat_template.json").read_text())["chat_template"]
    )
    text = tokenizer.apply_chat_template(
        [{"role": "user", "content": content}],
        chat_template=template,
        add_generation_prompt=True,
        tokenize=False,
    )
    if not config.model_type.startswith("qwen"):
        kind = SmolVLMImageProcessorPil if config.model_type == "smolvlm" else Idefics3ImageProcessorPil
        tower = config.vision_config
        per_tile = (tower.image_size // tower.patch_size // config.scale_factor) ** 2
        processor = transformers.Idefics3Processor(kind.from_pretrained(model), tokenizer, per_tile)
        inputs = processor(text=text, images=images, return_tensors="pt", **options)
        return {name: inputs[name] for name in ("input_ids", "pixel_values")}

    # Its whole processor needs torchvision, for videos.
    inputs = Qwen2VLImageProcessorPil.from_pretrained(model)(images, return_tensors="pt", **options)
    first, *rest = text.split("<|image_pad|>")
    counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
    text = first + "".join("<|image_pad|>" * count + after for count, after in zip(counts, rest, strict=True))
    return {**inputs, "input_ids": torch.tensor([tokenizer.encode(text)])}


def errors(client, model, parts, messages, options=None, output=16):
    """How far each logprob, over the prompt and a sampled output, is from transformers' in float32."""
    body = {"messages": messages, "mm_processor_kwargs": options, "seed": 1, "max_tokens": output}
    body |= {"logprobs": True, "prompt_logprobs": 0, "return_token_ids": True, "ignore_eos": True}
    oracle = transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    reply = client.ask(body | {"logit_bias": {oracle.config.image_token_id: -100}})
    inputs = expected_inputs(model, parts, **options or {})
    (choice,) = reply["choices"]
    assert reply["prompt_token_ids"] == inputs["input_ids"][0].tolist()

    inputs["input_ids"] = ids = torch.tensor([reply["prompt_token_ids"] + choice["token_ids"]])
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (ids == oracle.config.image_token_id).int()
    with torch.no_grad():
        expected = oracle(**inputs).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    got = [next(iter(entry.values()))["logprob"] for entry in reply["prompt_logprobs"][1:]]
    got += [entry["logprob"] for entry in choice["logprobs"]["content"]]
    return (torch.tensor(got) - expected).abs()
