"""Token records in each of the logprob formats, and their routed experts."""

import base64
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from seriatim.cluster.protocol.json_text import JsonArray
from seriatim.cluster.text.pipeline import Token
from seriatim.cluster.text.vocabulary import Vocabulary
from seriatim.workers.protocol.scheduler_output import TokenRecord


def by_id(records: Iterable[TokenRecord]) -> JsonArray:
    """As in vLLM, a position's list starts with its own token, and is as long as was asked, or one.

    Tokens that were asked for by id all follow it.
    """

    def entry(record: TokenRecord) -> dict[str, Any]:
        own = {"token_id": record.token_id, "logprob": record.logprob, "rank": record.rank}
        others = [
            {"token_id": token, "logprob": value, "rank": rank}
            for rank, (token, value) in zip(record.top_ranks or itertools.count(1), record.top, strict=False)
            if token != record.token_id
        ]
        return {
            **own,
            "top_logprobs": [own, *others][: None if record.top_ranks else max(1, len(record.top))],
        }

    return JsonArray(map(entry, records))


def routed_experts(packed: bytearray, num_layers: int, per_token: int, num_experts: int) -> str | None:
    """Records' `experts`, joined, as vLLM sends them: a .npy file in base64."""
    if not packed:
        return None
    routes = np.frombuffer(packed, np.uint16).reshape(-1, num_layers, per_token)
    np.save(file := io.BytesIO(), routes.astype(np.uint8 if num_experts <= 256 else np.uint16))
    return base64.b64encode(file.getbuffer()).decode()


class LogprobFormats:
    """Writes token records as chat, completion or prompt logprobs."""

    def __init__(self, vocabulary: Vocabulary, as_ids: bool) -> None:
        self._vocabulary = vocabulary
        self._as_ids = as_ids

    def chat(self, tokens: Iterable[Token]) -> JsonArray:
        """A sampled token's bytes are what it adds to the content, so they join to it."""

        def entry(token: int, logprob: float | None, piece: bytes) -> dict[str, Any]:
            return {"token": self._name(token), "logprob": logprob, "bytes": list(piece)}

        return JsonArray(
            {
                **entry(record.token_id, record.logprob, piece),
                "top_logprobs": [
                    entry(other, value, self._vocabulary.piece(other)) for other, value in record.top
                ],
            }
            for record, piece, *_ in tokens
        )

    def completion(
        self, records: Sequence[TokenRecord], offsets: Sequence[int], count: int
    ) -> dict[str, JsonArray]:
        """Each position lists its `count` best tokens, and its own."""

        def alternatives(record: TokenRecord) -> dict[str, float] | None:
            if record.logprob is None:
                return None
            named: dict[str, float] = {}
            for token, value in record.top if record.top_ranks else record.top[:count]:
                named.setdefault(self._name(token), value)  # Two tokens can have the same bytes.
            return named | {self._name(record.token_id): record.logprob}

        return {
            "tokens": JsonArray(self._name(record.token_id) for record in records),
            "token_logprobs": JsonArray(record.logprob for record in records),
            "top_logprobs": JsonArray(map(alternatives, records)),
            "text_offset": JsonArray(offsets),
        }

    def prompt(self, records: Iterable[TokenRecord], count: int) -> Iterator[dict[str, Any] | None]:
        """vLLM's `prompt_logprobs`: the prompt's own token first, then the best, keyed by id."""

        def entries(record: TokenRecord) -> dict[str, Any]:
            best = [(token, value, rank) for rank, (token, value) in enumerate(record.top[:count], 1)]
            return {
                str(token): {"logprob": value, "rank": rank, "decoded_token": self._text(token)}
                for token, value, rank in [(record.token_id, record.logprob, record.rank), *best]
            }

        yield None
        yield from map(entries, records)

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self._text(token)

    def _text(self, token: int) -> str:
        """Part of a character is written out as bytes, so that no two such tokens look alike."""
        piece = self._vocabulary.piece(token)
        try:
            return piece.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
