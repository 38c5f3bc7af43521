"""Checkpoints with towers that we do not run. Their language models are served."""

import pytest
import torch
import transformers

from tests.support import checkpoints
from tests.support.in_process import InProcess
from tests.support.pictures import picture, showing

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIZED = _TOWER | {"image_size": 16, "patch_size": 4}
WHOLE = {
    "gemma3": lambda text: transformers.Gemma3Config(
        text_config=text, vision_config=_SIZED, mm_tokens_per_image=4
    ),
    "mistral": lambda text: transformers.Mistral3Config(
        text_config=text, vision_config=_SIZED, tie_word_embeddings=False
    ),
    "gemma4, per-layer inputs": lambda text: transformers.Gemma4Config(
        text_config=text,
        vision_config=_TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 8},
    ),
}


@pytest.mark.parametrize("family", WHOLE)
def test_text_agrees_with_transformers_and_an_image_is_refused(tmp_path, family):
    torch.manual_seed(0)
    config = WHOLE[family](checkpoints.FAMILIES[family]().to_dict())
    oracle = checkpoints.draw_model(config, transformers.AutoModelForImageTextToText).eval()
    oracle.save_pretrained(tmp_path)
    checkpoints.byte_level_tokenizer().save_pretrained(tmp_path)
    api = InProcess(tmp_path, max_model_len=128, dtype="float32")
    ids = torch.arange(40, 110)
    (choice,) = api.ask({"prompt": ids.tolist(), "echo": True, "logprobs": 0, "max_tokens": 0})["choices"]
    expected = oracle(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-4)
    assert "image" in api.refusal({"messages": showing(picture())})["message"]
