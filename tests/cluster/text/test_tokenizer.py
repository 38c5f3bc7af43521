import datetime

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from seriatim.cluster.text.control_tokens import ControlTokens
from seriatim.cluster.text.template import ChatTemplate
from seriatim.cluster.text.tokenizer import Tokenizer
from seriatim.cluster.text.vocabulary import read_vocabulary
from seriatim.workers.config.source import ModelSource
from seriatim.workers.errors import StartupError
from tests.support.checkpoints import sentencepiece_tokenizer
from tests.support.client import user

DAY = datetime.date(2030, 1, 2)


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece", "SmolLM2"])
def pair(request, checkpoint, smollm2):
    """Ours, and transformers' as the oracle."""
    folders = {
        "byte-level": checkpoint("llama"),
        "sentencepiece": checkpoint("llama", sentencepiece_tokenizer),
    }
    name = str(folders.get(request.param, smollm2))
    return Tokenizer(ModelSource(name)), AutoTokenizer.from_pretrained(name)


@given(text=st.text() | st.text(" \n▁the山🦉"), special=st.booleans())
def test_encoding_and_decoding_agree_with_transformers(pair, text, special):
    ours, oracle = pair
    ids = ours.encode(text, special)
    assert ids == oracle.encode(text, add_special_tokens=special)
    assert ours.vocabulary.decode(ids)[0] == oracle.decode(ids, clean_up_tokenization_spaces=False)


def test_offsets_point_at_each_tokens_text(pair):
    ours = pair[0]
    text = "The tide  goes out"
    ids = ours.encode(text, False)
    offsets = ours.offsets(text, False)
    assert offsets == ours.vocabulary.decode(ids)[1]


def test_a_plain_conversation_is_tokenised_as_transformers_does(pair):
    ours, oracle = pair
    messages = [*user("Hello there"), {"role": "assistant", "content": "The tide "}]
    for more, continued in ((True, False), (False, False), (False, True)):
        expected = oracle.apply_chat_template(
            messages, add_generation_prompt=more, continue_final_message=continued
        )
        rendered = ours.template.render(ours.control_tokens().hide(messages), DAY, more, continued)
        assert ours.encode_rendered(rendered, False, ours.control_tokens()) == expected["input_ids"]
        assert ours.control_tokens().encode(rendered, False) == expected["input_ids"]


@given(
    parts=st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<|im_", "end|>", "system\n", "7", " the"]))
)
def test_a_control_tokens_spelling_in_a_message_stays_text(pair, parts):
    ours = pair[0]
    content = "".join(parts)

    def prompt(text):
        control = ours.control_tokens()
        return ours.encode_rendered(ours.template.render(control.hide(user(text)), DAY), False, control)

    def controls(ids):
        return [token for token in ids if token in ours.vocabulary.special_ids]

    assert controls(prompt(content)) == controls(prompt("harmless"))
    assert ours.vocabulary.decode(prompt(content))[0] == ours.template.render(user(content), DAY)


def test_a_unigram_vocabulary_cannot_reach_a_control_token_through_text():
    pieces = [("<unk>", 0.0), ("</s>", 0.0), *((char, -5.0) for char in "</s>a")]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0))
    tokenizer.add_special_tokens(["<unk>", "</s>"])
    control = ControlTokens(tokenizer, 0)
    assert control.encode(control.hide("a</s>") + "</s>", False) == [6, 2, 3, 4, 5, 1]


def test_a_template_is_told_the_date():
    source = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y, %B %-d %H:%M 100%%d') }}{% endif %}"
    assert ChatTemplate(source, {}).render(user(""), DAY) == "02 Jan 2030, January 2 00:00 100%d"


def test_a_broken_template_or_an_unknown_decoder_is_refused_at_start():
    with pytest.raises(StartupError, match="line 2"):
        ChatTemplate("fine\n{% if %}", {})
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    with pytest.raises(StartupError, match="WordPiece"):
        read_vocabulary(tokenizer)
