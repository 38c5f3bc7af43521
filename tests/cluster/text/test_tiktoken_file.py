"""Kimi's tokenizer, which has no tokenizer.json."""

import base64
import json
from itertools import pairwise

import pytest
import regex

from seriatim.cluster.text.tiktoken_file import KIMI_WORDS
from seriatim.cluster.text.tokenizer import Tokenizer
from seriatim.cluster.text.vocabulary import read_vocabulary
from seriatim.workers.config.source import ModelSource
from seriatim.workers.errors import StartupError
from tests.support import checkpoints

TEXTS = [*checkpoints.CORPUS[:3], "It'S  the山の上の1234 tideTide\r\n\n  🦉!! ", "山山 tide山"]


@pytest.fixture(scope="module")
def ranks():
    vocabulary = read_vocabulary(checkpoints.byte_level_tokenizer(TEXTS * 2, 420).backend_tokenizer)
    pieces = [piece for token, piece in enumerate(vocabulary.pieces) if token not in vocabulary.special_ids]
    return {piece: rank for rank, piece in enumerate(pieces)}


def kimi(folder, ranks, markers=("[EOS]", "<|im_middle|>")):
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for piece, rank in ranks.items())
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('remote code ran')")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_middle|>")
    config = {
        "added_tokens_decoder": {
            len(ranks) + 2 * index: {"content": each, "special": True} for index, each in enumerate(markers)
        },
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return Tokenizer(ModelSource(str(folder)))


def by_ranks(ranks, word):
    """tiktoken's rule: join the neighbours that make the lowest rank, until none make any."""
    parts = [word] if word in ranks else [bytes([byte]) for byte in word]
    while joins := [(ranks[a + b], i) for i, (a, b) in enumerate(pairwise(parts)) if a + b in ranks]:
        _, index = min(joins)
        parts[index : index + 2] = [parts[index] + parts[index + 1]]
    return [ranks[part] for part in parts]


def test_it_encodes_as_tiktoken_does_and_runs_no_code(tmp_path, ranks):
    tokenizer = kimi(tmp_path, ranks)
    for text in (*TEXTS, *(each[::-1] for each in TEXTS)):
        words = regex.findall(KIMI_WORDS, text, regex.V1)
        expected = [token for word in words for token in by_ranks(ranks, word.encode())]
        assert tokenizer.encode(f"{text}<|im_middle|>", True) == [*expected, len(ranks) + 2]
        assert tokenizer.vocabulary.decode(expected)[0] == text
    assert (tokenizer.eos_token_id, len(tokenizer.vocabulary.pieces)) == (len(ranks), len(ranks) + 256)
    assert tokenizer.template.text.endswith("<|im_middle|>")


def test_another_familys_file_is_refused_with_a_way_out(tmp_path, ranks):
    with pytest.raises(StartupError, match=r"only the model's own code knows .* with --tokenizer"):
        kimi(tmp_path, ranks, ["[EOS]"])
