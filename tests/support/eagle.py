"""A seeded EAGLE-3 head in either published layout, and its drafts by transformers' own modules."""

import json

import torch
import transformers
from safetensors.torch import save_file
from transformers.models.llama import modeling_llama as llama

from tests.support.checkpoints import SHAPE, VOCAB_SIZE

AUX_LAYERS = [0, 1]
_LAYER = {**SHAPE, "num_hidden_layers": 1, "model_type": "llama", "head_dim": 12}
_DRAFT_VOCAB = 120


class Head(torch.nn.Module):
    def __init__(self, is_nested):
        super().__init__()
        self.is_nested = is_nested
        config = transformers.LlamaConfig(**_LAYER, attn_implementation="sdpa")
        width = config.hidden_size
        self.midlayer = llama.LlamaDecoderLayer(config, 0)
        self.midlayer.hidden_norm = llama.LlamaRMSNorm(width)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, torch.nn.Linear(2 * width, outputs, bias=False))
        self.fc = torch.nn.Linear(len(AUX_LAYERS) * width, width, bias=False)
        self.norm = llama.LlamaRMSNorm(width)
        self.lm_head = torch.nn.Linear(width, _DRAFT_VOCAB, bias=False)
        self.rope = llama.LlamaRotaryEmbedding(config)
        if is_nested:
            self.embed_tokens = torch.nn.Embedding(VOCAB_SIZE, width)
        self.register_buffer("d2t", 2 * torch.arange(_DRAFT_VOCAB))
        self.register_buffer("t2d", torch.zeros(VOCAB_SIZE, dtype=torch.bool))
        draw = torch.Generator().manual_seed(0)
        for weight in self.parameters():
            is_matrix = weight.dim() > 1
            torch.nn.init.normal_(weight, 0 if is_matrix else 1, 0.15 if is_matrix else 0.3, draw)

    def save(self, folder):
        folder.mkdir()
        name = "layers.0" if self.is_nested else "midlayer"
        save_file(
            {k.replace("midlayer", name): v for k, v in self.state_dict().items()},
            folder / "model.safetensors",
        )
        config = {"draft_vocab_size": _DRAFT_VOCAB, "eagle_aux_hidden_state_layer_ids": AUX_LAYERS}
        config |= {"transformer_layer_config": _LAYER} if self.is_nested else _LAYER
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    @torch.no_grad()
    def draft(self, target, tokens, count):
        states = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
        hidden = self.fc(torch.cat([states[layer] for layer in AUX_LAYERS], -1))
        embed = self.embed_tokens if self.is_nested else target.model.embed_tokens
        layer = self.midlayer
        inputs = list(tokens[1:])
        for _ in range(count):
            normed = layer.hidden_norm(hidden)
            both = torch.cat([layer.input_layernorm(embed(torch.tensor([inputs]))), normed], -1)
            angles = self.rope(hidden, torch.arange(len(inputs))[None])
            stream = (normed if self.is_nested else hidden) + layer.self_attn(both, angles, None)[0]
            stream = (stream + layer.mlp(layer.post_attention_layernorm(stream)))[:, -1:]
            best = int(self.lm_head(self.norm(stream)).argmax())
            inputs.append(best + int(self.d2t[best]))
            hidden = torch.cat([hidden, stream], 1)
        return inputs[-count:]
