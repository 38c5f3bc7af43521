"""The one request type that an engine accepts."""

from dataclasses import dataclass

from seriatim.workers.grammar.compiled import CompiledGrammar
from seriatim.workers.params import SamplingParams


@dataclass(frozen=True, slots=True)
class Choice:
    prompt: tuple[int, ...]
    params: SamplingParams
    noise: int = 0  # Choices with the same seed sample alike unless this differs.

    @property
    def num_prompt_records(self) -> int:
        """A scored prompt's records come first in the choice's log."""
        return len(self.prompt) - self.params.first_record(len(self.prompt))

    @property
    def needs_model(self) -> bool:
        return self.num_prompt_records + self.params.max_tokens > 0


class GrammarWanted:
    """An engine's answer to a request that left out a grammar which it does not hold."""


@dataclass(frozen=True, slots=True)
class EngineRequest:
    request_id: str
    choices: tuple[Choice, ...]
    cache_salt: str | None = None
    attempt: int = 0
    grammar: CompiledGrammar | None = None  # It may be left out, for an engine that holds it already.

    @property
    def grammar_key(self) -> str | None:
        return self.choices[0].params.grammar if self.choices else None

    def check(self, vocab_size: int, max_model_len: int, max_logprobs: int) -> None:
        """Raise ValueError unless every id, number and length is in range."""
        # Choices share their long parts, which are walked once however large n is.
        for prompt in {id(choice.prompt): choice.prompt for choice in self.choices}.values():
            if not prompt or min(prompt) < 0 or max(prompt) >= vocab_size:
                raise ValueError(f"a prompt needs at least one token, and ids from 0 to {vocab_size - 1}")
        for params in {
            tuple(map(id, choice.params.lists)): choice.params for choice in self.choices
        }.values():
            params.check_lists(vocab_size)
        for choice in self.choices:
            if len(choice.prompt) + choice.params.max_tokens > max_model_len:
                raise ValueError(f"a prompt and its max_tokens exceed the context of {max_model_len} tokens")
            if not 0 <= choice.noise < 2**31:
                raise ValueError(f"the noise index {choice.noise} is out of range")
            if choice.params.grammar != (self.grammar.key if self.grammar else self.grammar_key):
                raise ValueError("the choices of a request must all follow its one grammar")
            choice.params.check_numbers(vocab_size, max_logprobs)
