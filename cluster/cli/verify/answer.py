"""What a server said, from a whole reply or a stream, and where two answers first differ."""

from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

from seriatim.cluster.cli.target import TargetError

Json = dict[str, Any]
_SHOWN = 24  # Characters of a text around a difference.


@dataclass
class Choice:
    """One choice as the server gave it."""

    text: str = ""
    reasoning: str = ""
    tokens: list[tuple[str, float | None]] = field(default_factory=list)  # With their logprobs.
    finish_reason: str | None = None


@dataclass
class Answer:
    """One reply as the server gave it."""

    choices: dict[int, Choice] = field(default_factory=dict)
    fingerprint: str | None = None
    cached_tokens: int | None = None
    template_date: str | None = None

    def take(self, body: Json) -> None:
        """Add a whole reply, or a stream's next chunk."""
        if body.get("error"):
            raise TargetError(f"an error came in place of tokens: {body['error']!r:.300}")
        self.fingerprint = _text(body.get("system_fingerprint")) or self.fingerprint
        self.template_date = _text(body.get("template_date")) or self.template_date
        details = (body.get("usage") or {}).get("prompt_tokens_details") or {}
        if details.get("cached_tokens") is not None:
            self.cached_tokens = int(details["cached_tokens"])
        for part in body.get("choices") or ():
            index = int(part.get("index") or 0)
            choice = self.choices.setdefault(index, Choice())
            message = part.get("message") or part.get("delta") or {}
            text = _text(part.get("text") or message.get("content"))
            tokens = _tokens(part.get("logprobs") or {})
            reasoning = _text(message.get("reasoning") or message.get("reasoning_content"))
            if choice.finish_reason and (text or reasoning or tokens or part.get("finish_reason")):
                raise TargetError(f"choice {index} went on after its finish_reason")
            choice.text += text
            choice.reasoning += reasoning
            choice.tokens += tokens
            choice.finish_reason = _text(part.get("finish_reason")) or choice.finish_reason

    def check_whole(self, n: int) -> None:
        if sorted(self.choices) != list(range(n)):
            raise TargetError(f"n is {n}, and the choices that came are {sorted(self.choices)}")
        for index, choice in self.choices.items():
            if not choice.finish_reason:
                raise TargetError(f"choice {index} has no finish_reason")


def _text(value: Any) -> str:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"{value!r:.50} is not a string")
    return value or ""


def _tokens(logprobs: Json) -> list[tuple[str, float | None]]:
    """Chat and completions each have a form of their own."""
    pairs = [(each["token"], each["logprob"]) for each in logprobs.get("content") or ()]
    pairs = pairs or list(
        zip(logprobs.get("tokens") or (), logprobs.get("token_logprobs") or (), strict=True)
    )
    return [(_text(token), None if logprob is None else float(logprob)) for token, logprob in pairs]


def difference(expected: Answer, got: Answer) -> str | None:
    if expected.choices.keys() != got.choices.keys():
        return f"the choices are {sorted(got.choices)}, and not {sorted(expected.choices)}"
    for index in sorted(expected.choices):
        if found := choice_difference(expected.choices[index], got.choices[index]):
            return f"choice {index}, {found}" if len(expected.choices) > 1 else found
    return None


def choice_difference(expected: Choice, got: Choice) -> str | None:
    """A change that a reader would see is told before one that only logprobs show."""
    pairs = list(enumerate(zip_longest(expected.tokens, got.tokens)))
    for position, (old, new) in pairs:
        if old is None or new is None or old[0] != new[0]:
            return f"token {position}: {_name(new)} in place of {_name(old)}"
    for name in ("reasoning", "text"):
        if found := text_difference(getattr(expected, name), getattr(got, name)):
            return found if name == "text" else f"reasoning, {found}"
    if expected.finish_reason != got.finish_reason:
        return f"finish_reason: {got.finish_reason!r} in place of {expected.finish_reason!r}"
    for position, (old, new) in pairs:
        if repr(old) != repr(new):  # Unlike ==, it tells the two zeros apart.
            return f"token {position}, {new[0]!r}: logprob {new[1]!r} in place of {old[1]!r}"
    return None


def text_difference(expected: str, got: str) -> str | None:
    at = next((i for i, (old, new) in enumerate(zip_longest(expected, got)) if old != new), None)
    if at is None:
        return None
    old, new = (repr(text[at : at + _SHOWN]) if text[at:] else "the end" for text in (expected, got))
    return f"character {at}: {new} in place of {old}"


def _name(token: tuple[str, float | None] | None) -> str:
    return "the end" if token is None else repr(token[0])
