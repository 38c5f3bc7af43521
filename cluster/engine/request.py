"""The one request type that an engine accepts."""

from dataclasses import dataclass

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


@dataclass(frozen=True, slots=True)
class EngineRequest:
    request_id: str
    choices: tuple[Choice, ...]
    cache_salt: str | None = None
    attempt: int = 0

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
            choice.params.check_numbers(vocab_size, max_logprobs)
