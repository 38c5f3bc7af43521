"""Keeping a control token's spelling as text when it comes from a message and not from the template.

Spellings in the messages are swapped for placeholders while the template runs, so those in its output are
its own. They are then renamed to aliases, the users' text is put back, and the whole prompt is encoded at
once by a copy of the tokenizer that knows the control tokens only by their aliases.
"""

import dataclasses
import json
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

_NO_TOKEN = "9" * 8


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


class ControlTokens:
    """Hides control tokens' spellings in users' text while a template is rendered.

    They are the special tokens, and the added ones that match the regex `others`.
    """

    def __init__(self, tokenizer: Any, unknown_id: int | None, others: str = "") -> None:
        self._tokenizer = tokenizer
        self._unknown_id = unknown_id
        self._tokens = {
            i: token
            for i, token in tokenizer.get_added_tokens_decoder().items()
            if token.special or (others and re.fullmatch(others, token.content))
        }
        self._ids = {token.content: i for i, token in self._tokens.items()}
        self._spellings = _any_of(self._ids)
        # Digits come through a template's filters unchanged, and a message cannot guess these.
        self._hidden, self._alias = (str(10**30 + secrets.randbelow(10**30)) for _ in range(2))
        self._placeholders = re.compile(rf"{self._hidden}(\d{{8}})")
        # Some templates put a name or a key in angle brackets, which would complete these.
        self._unclosed = {each[:-1] for each in self._ids if re.fullmatch("<[^<]{2,}>", each)}
        self._unopened = {each[1:] for each in self._unclosed if not each[1:].isidentifier()}
        self._nothing = f"{self._hidden}{_NO_TOKEN}"

    def hide(self, value: Any) -> Any:
        """JSON data, or dataclasses of it, with every spelling replaced."""
        if isinstance(value, str):
            text = self._spellings.sub(lambda match: f"{self._hidden}{self._ids[match[0]]:08}", value)
            could_become_one = text[text.rfind("<") :] in self._unclosed or text in self._unopened
            return text + self._nothing * could_become_one
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return dataclasses.replace(value, **{name: self.hide(each) for name, each in vars(value).items()})
        if isinstance(value, dict):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return [self.hide(item) for item in value] if isinstance(value, list | tuple) else value

    def holds_hidden(self, rendered: str) -> bool:
        return self._hidden in rendered

    def encode(self, rendered: str, add_special_tokens: bool) -> list[int]:
        text = self._spellings.sub(lambda match: self._alias_of(self._ids[match[0]]), rendered)
        text = text.replace(self._nothing, "")
        text = self._placeholders.sub(lambda match: str(self._tokens[int(match[1])].content), text)
        tokenizer, real_ids = self._aliased
        (encoding,) = tokenizer.encode_batch([text], add_special_tokens=add_special_tokens)
        ids: list[int] = []
        for token, added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
            if token in self._tokens and token != self._unknown_id and not added:
                # A Unigram vocabulary can reach a control token through ordinary text, so spell it out.
                ids += (
                    piece.id
                    for char in self._tokens[token].content
                    for piece in tokenizer.model.tokenize(char)
                )
            else:
                ids.append(real_ids.get(token, token))
        return ids

    def _alias_of(self, token: int) -> str:
        return f"<{self._alias}{token:08}>"

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        described = json.loads(self._tokenizer.to_str())
        for entry in described["added_tokens"]:
            entry["special"] = entry["id"] in self._tokens
        tokenizer: Any = Tokenizer.from_str(json.dumps(described))
        tokenizer.encode_special_tokens = True
        tokenizer.add_tokens(
            [
                AddedToken(
                    self._alias_of(i), lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for i, token in self._tokens.items()
            ]
        )
        return tokenizer, {tokenizer.token_to_id(self._alias_of(i)): i for i in self._tokens}
