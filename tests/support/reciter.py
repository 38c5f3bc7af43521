"""A tiny gpt-oss, trained until it recites a few harmony transcripts."""

import datetime

import torch
import transformers
from tokenizers import AddedToken

from seriatim.cluster.text.harmony_prompt import IDENTITY, render_harmony
from seriatim.cluster.text.messages import Function, Turn
from seriatim.cluster.text.parsers.config import HARMONY_MARKERS
from tests.support import checkpoints
from tests.support.client import user
from tests.support.dialects import ANALYSIS, DIAL, FINAL, NEXT, TO_DIAL, Transcript, dial, tools
from tests.support.in_process import InProcess, ScriptedSource

DATE = "2030-01-02"
_COUNT = "One, two, three, four, five, six, seven, eight, nine, ten: 山 and 🦉 come last."
RECITALS = {
    "Count.": Transcript(
        f"{ANALYSIS}They want numbers, and 2 <3.{NEXT}{FINAL}{_COUNT}<|return|>",
        _COUNT,
        "They want numbers, and 2 <3.",
    ),
    "Set the dial.": Transcript(
        f"{ANALYSIS}Use the tool.{NEXT}{TO_DIAL}{dial(7)[1]}<|call|>", "", "Use the tool.", [dial(7)]
    ),
    "Say so first!": Transcript(
        f"<|channel|>commentary<|message|>On it.{NEXT}{TO_DIAL}{dial(2)[1]}<|call|>",
        "On it.",
        calls=[dial(2)],
    ),
}


def _tokenizer():
    """It knows the prompt's words, which keeps the prompt short."""
    tool = Function(**DIAL)
    prompt = render_harmony(
        [Turn("user")], [tool], datetime.date.fromisoformat(DATE), "medium", IDENTITY, True, False
    )
    tokenizer = checkpoints.byte_level_tokenizer([prompt], 450)
    tokenizer.add_tokens([AddedToken(marker, special=True) for marker in HARMONY_MARKERS])
    return tokenizer


def train(folder):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "head_dim": 16,
        "vocab_size": 460,
    }
    config = transformers.GptOssConfig(
        **sizes,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=8,
        num_experts_per_tok=2,
        sliding_window=16,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    _tokenizer().save_pretrained(folder)

    api = InProcess(folder, ScriptedSource())
    examples = []
    for question, recital in RECITALS.items():
        prompt = api.post(
            {"messages": user(question), "tools": tools(DIAL), "template_date": DATE}, "/tokenize"
        ).json()["tokens"]
        examples.append((prompt, api.encode(recital.said)))
    width = max(len(prompt) + len(said) for prompt, said in examples)
    ids = torch.tensor([[*prompt, *said, *[0] * width][:width] for prompt, said in examples])
    labels = torch.tensor(
        [[*[-100] * len(prompt), *said, *[-100] * width][:width] for prompt, said in examples]
    )

    optimizer = torch.optim.AdamW(model.parameters(), 6e-3, betas=(0.9, 0.95))
    for _ in range(600):
        losses = torch.nn.functional.cross_entropy(
            model(ids).logits[:, :-1].mT, labels[:, 1:], reduction="none"
        )
        if losses.max() < 0.2:  # Every token then leads by far more than bfloat16 can move it.
            model.bfloat16().save_pretrained(folder)
            return folder
        optimizer.zero_grad()
        (losses.sum() + losses.square().sum()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    raise AssertionError("it did not learn them")
