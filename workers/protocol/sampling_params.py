"""How one sequence is sampled."""

from dataclasses import dataclass

MAX_LOGIT_BIASES = 1024
MAX_BAD_WORD_TOKENS = 16384
MAX_LOGPROB_TOKEN_IDS = 256
# Far past any useful setting, and near enough that scores stay finite in float32.
MAX_SCALE = 1e6


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """One sequence's sampling parameters, with every default resolved."""

    max_tokens: int
    min_tokens: int = 0
    seed: int = 0
    temperature: float = 0.0  # 0 is greedy.
    top_k: int = 0  # 0 is off.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    eos_token_ids: frozenset[int] = frozenset()
    ignore_eos: bool = False
    logprobs: int | None = None  # How many alternatives to list beside each token.
    prompt_logprobs: int | None = None
    vocab_limit: int | None = None  # Ids from here up are the model's padding, and are never sampled.
    grammar: str | None = None  # The key of one that the workers hold.
    logprob_token_ids: tuple[int, ...] = ()  # The alternatives to list, in place of the best.
    routed_experts_from: int = 0  # The first position whose experts are reported.

    def first_record(self, prompt_len: int) -> int:
        """The position of the first token to report. Nothing predicts position 0."""
        return prompt_len if self.prompt_logprobs is None else 1

    def stops_at(self, token: int) -> bool:
        """Under a grammar, ignore_eos works through the mask."""
        heeded = not self.ignore_eos or self.grammar is not None
        return token in self.stop_token_ids or (token in self.eos_token_ids and heeded)

    @property
    def end_token_ids(self) -> frozenset[int]:
        return self.stop_token_ids | self.eos_token_ids

    def may_end(self, token: int, num_output: int) -> bool:
        return num_output >= self.min_tokens and (token in self.stop_token_ids or not self.ignore_eos)

    def check_numbers(self, vocab_size: int, max_logprobs: int) -> None:
        """Raise ValueError unless every value is one the kernels can take. They check nothing themselves."""
        ranges = {
            "min_tokens": (0, self.max_tokens),
            "seed": (-(2**63), 2**63 - 1),
            "temperature": (0, MAX_SCALE),
            "top_k": (0, vocab_size),
            "top_p": (0, 1),
            "min_p": (0, 1),
            "repetition_penalty": (1 / MAX_SCALE, MAX_SCALE),
            "frequency_penalty": (-2, 2),
            "presence_penalty": (-2, 2),
            "logprobs": (0, min(max_logprobs, vocab_size)),
            "prompt_logprobs": (0, min(max_logprobs, vocab_size)),
            "vocab_limit": (1, vocab_size),
            "routed_experts_from": (0, 2**31),
        }
        for name, (low, high) in ranges.items():
            if (value := getattr(self, name)) is not None and not low <= value <= high:
                raise ValueError(f"{name} must be from {low} to {high}, not {value}")

    @property
    def lists(self) -> tuple[object, ...]:
        """The long fields, which a request's choices share. `check_lists` covers them."""
        return (
            self.logit_bias,
            self.allowed_token_ids,
            self.bad_words,
            self.logprob_token_ids,
            self.stop_token_ids,
            self.eos_token_ids,
        )

    def check_lists(self, vocab_size: int) -> None:
        if len(self.logit_bias) > MAX_LOGIT_BIASES or not all(abs(b) <= 100 for _, b in self.logit_bias):
            raise ValueError(f"logit_bias takes at most {MAX_LOGIT_BIASES} values, each from -100 to 100")
        if not all(self.bad_words) or sum(map(len, self.bad_words)) > MAX_BAD_WORD_TOKENS:
            raise ValueError(f"bad_words holds an empty word, or over {MAX_BAD_WORD_TOKENS} tokens")
        id_lists = {
            "logit_bias": [token for token, _ in self.logit_bias],
            "allowed_token_ids": self.allowed_token_ids or (),
            "bad_words": [token for word in self.bad_words for token in word],
            "stop_token_ids": self.end_token_ids,
            "logprob_token_ids": self.logprob_token_ids,
        }
        for name, ids in id_lists.items():
            if not all(0 <= token < vocab_size for token in ids):
                raise ValueError(f"{name} holds an id outside the vocabulary of {vocab_size}")
