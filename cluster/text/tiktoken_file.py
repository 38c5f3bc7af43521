"""Kimi's tokenizer, built from its `tiktoken.model` without running the Python that comes with it."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from seriatim.cluster.text.vocabulary import byte_spellings
from seriatim.workers.config.source import read_json

FILE = "tiktoken.model"
_KIMI_TOKEN = "<|im_middle|>"
_NUM_ADDED_TOKENS = 256
_NO_LETTER = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# The file does not say how a text is cut before merging. This is o200k's way, with runs of Han kept apart.
KIMI_WORDS = (
    rf"\p{{Han}}+|{_NO_LETTER}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_NO_LETTER}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tiktoken(folder: Path) -> Any:
    """As a tokenizer of transformers."""
    from transformers import PreTrainedTokenizerFast

    config = read_json(folder / "tokenizer_config.json")
    added = config.get("added_tokens_decoder", {})
    if all(token["content"] != _KIMI_TOKEN for token in added.values()):
        raise ValueError(
            f"only the model's own code knows how to use its {FILE}, and that is never run; "
            "name a copy that has a tokenizer.json with --tokenizer"
        )
    backend = _byte_pairs(folder / FILE)
    first = backend.get_vocab_size()
    for token in range(first, first + _NUM_ADDED_TOKENS):
        entry = added.get(str(token), {"content": f"<|reserved_token_{token}|>"})
        backend.add_tokens(
            [AddedToken(entry["content"], special=entry.get("special", True), normalized=False)]
        )
    named = {name: config.get(name) for name in ("bos_token", "eos_token", "pad_token")}
    template = folder / "chat_template.jinja"
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=template.read_text("utf-8") if template.is_file() else config.get("chat_template"),
        **{name: each["content"] if isinstance(each, dict) else each for name, each in named.items() if each},
    )


def _byte_pairs(path: Path) -> Any:
    """tiktoken joins whichever neighbours make the token of lowest rank, so every cut of one is a merge."""
    spellings = byte_spellings()
    ranks = {}
    for line in filter(None, path.read_bytes().splitlines()):
        piece, rank = line.split()
        ranks["".join(spellings[byte] for byte in base64.b64decode(piece, validate=True))] = int(rank)
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise ValueError(f"the ranks in {FILE} do not count up from 0")
    merges = [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    backend: Any = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(KIMI_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend
