"""The one request type that an engine accepts."""

from dataclasses import dataclass

from seriatim.cluster.protocol.state import Adapter
from seriatim.workers.config.model import VisionSpec
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.protocol.grammar import CompiledGrammar
from seriatim.workers.protocol.images import ImageFile, ImageSpan
from seriatim.workers.protocol.sampling_params import SamplingParams


@dataclass(frozen=True, slots=True)
class Choice:
    """One sequence to generate: a prompt and its sampling parameters."""

    prompt: tuple[int, ...]
    params: SamplingParams
    noise: int = 0  # Choices with the same seed sample alike unless this differs.
    scored_by: int | None = None  # An earlier choice that scores the same prompt, for this one too.
    images: tuple[ImageSpan, ...] = ()
    # What earlier attempts left: the records that need not be sent again, and the sampled tokens among them.
    num_records: int = 0
    output: tuple[int, ...] = ()
    has_ended: bool = False

    def has_prompt_of(self, other: "Choice") -> bool:
        """The choices of one prompt share the object, so a long one is never compared."""
        return self.prompt is other.prompt and self.images == other.images

    @property
    def num_prompt_records(self) -> int:
        """A scored prompt's records come first in the choice's log."""
        return len(self.prompt) - self.params.first_record(len(self.prompt))

    @property
    def needs_model(self) -> bool:
        return not self.has_ended and self.num_prompt_records + self.params.max_tokens > 0


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """A request as an engine takes it: token ids and numbers, with no text."""

    request_id: str
    choices: tuple[Choice, ...]
    cache_salt: str | None = None
    attempt: int = 0
    grammar: CompiledGrammar | None = None  # It may be left out, for an engine that holds it already.
    images: tuple[ImageFile, ...] = ()  # Those that the choices' spans name.
    priority: int = 0  # The lower, the sooner, among its tenant's requests.
    tenant: str = ""  # Stands for its API key. Tenants share the engine equally, and share no cached block.
    is_resumed: bool = False  # It has had its turn in a queue already.
    is_suspect: bool = False  # Engines have failed under it, so it starts alone.
    adapter: Adapter | None = None

    @property
    def grammar_key(self) -> str | None:
        return self.choices[0].params.grammar if self.choices else None

    @property
    def adapter_key(self) -> str | None:
        return self.adapter.key if self.adapter else None

    def check(self, config: WorkerConfig) -> None:
        """Raise ValueError unless every id, number and length is in range."""
        vocab_size = config.spec.vocab_size
        max_model_len = config.max_model_len
        if self.adapter and config.lora is None:
            raise ValueError("this engine takes no adapters")
        # Choices share their long parts, which are walked once however large n is.
        for prompt in {id(choice.prompt): choice.prompt for choice in self.choices}.values():
            if not prompt or min(prompt) < 0 or max(prompt) >= vocab_size:
                raise ValueError(f"a prompt needs at least one token, and ids from 0 to {vocab_size - 1}")
        for choice in {(id(each.prompt), each.images): each for each in self.choices if each.images}.values():
            self._check_images(choice, config.spec.vision)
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
            choice.params.check_numbers(vocab_size, config.max_logprobs)
            if choice.num_records or choice.output:
                _check_output(choice, vocab_size)

    def _check_images(self, choice: Choice, vision: VisionSpec | None) -> None:
        if vision is None:
            raise ValueError("this model takes no images")
        grids = {image.key: image.grid for image in self.images}
        end = 0
        for key, start, stop, grid in choice.images:
            count = choice.prompt[start:stop].count(vision.image_token)
            if not end <= start < stop <= len(choice.prompt) or grids.get(key) != grid or min(grid) < 1:
                raise ValueError("an image's span is out of order or range, or names no image of the request")
            if count != grid.size or (vision.rope_sections and count != stop - start):
                raise ValueError(f"an image's span must hold its {grid.size} image tokens")
            end = stop


def _check_output(choice: Choice, vocab_size: int) -> None:
    output = choice.output
    scored = choice.num_prompt_records
    if not 0 < choice.num_records < scored + choice.params.max_tokens:
        raise ValueError(f"a resumed choice has {choice.num_records} records, which leaves it none to make")
    if len(output) != max(0, choice.num_records - scored) or not all(0 <= t < vocab_size for t in output):
        raise ValueError("a resumed choice's output must be the token ids of its records after the prompt's")
