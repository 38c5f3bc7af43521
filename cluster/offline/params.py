"""What `LLM` is given, under vLLM's names: prompts, sampling parameters and adapters."""

import copy
import datetime
import hashlib
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NotRequired, TypedDict

from seriatim.cluster.api.generate.offline import OfflineRequest
from seriatim.cluster.api.inputs.parsing import parse
from seriatim.cluster.config.checkpoint import SamplingDefaults
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.protocol.json_text import Json


class _PromptOptions(TypedDict):
    multi_modal_data: NotRequired[dict[str, Any] | None]
    mm_processor_kwargs: NotRequired[dict[str, Any] | None]
    cache_salt: NotRequired[str]


class TextPrompt(_PromptOptions):
    """A prompt as text. `multi_modal_data` may have an `image`, or a list of them."""

    prompt: str


class TokensPrompt(_PromptOptions):
    """A prompt as token ids."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]


PromptType = str | list[int] | TextPrompt | TokensPrompt


@dataclass(frozen=True)
class LoRARequest:
    """An adapter. It is read from `lora_path`, a folder or a hub name, when it is first used."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None
    load_inplace: bool = False  # Read it again at each call.

    @property
    def name(self) -> str:
        return self.lora_name

    @property
    def adapter_id(self) -> int:
        return self.lora_int_id

    @property
    def path(self) -> str:
        return self.lora_path


@dataclass
class StructuredOutputsParams:
    """One constraint on the output."""

    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


@dataclass
class SamplingParams:
    """How to sample. The fields are those of a request to the server, with vLLM's defaults."""

    n: int = 1
    _: KW_ONLY
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    # These say how vLLM holds and passes its results, and have no effect.
    spaces_between_special_tokens: bool = field(default=True, repr=False)
    flat_logprobs: bool = field(default=False, repr=False)
    skip_clone: bool = field(default=False, repr=False)
    skip_reading_prefix_cache: bool | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        self.stop = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        self.stop_token_ids = list(self.stop_token_ids or ())
        try:
            parse(OfflineRequest, self.as_fields())
        except RequestError as error:
            raise ValueError(error.message) from None

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)

    def as_fields(self) -> Json:
        """As a request to the server has them."""
        given = {name: value for name, value in vars(self).items() if name in OfflineRequest.model_fields}
        if isinstance(self.structured_outputs, StructuredOutputsParams):
            given["structured_outputs"] = dict(vars(self.structured_outputs))
        for name in ("stop_token_ids", "allowed_token_ids", "logprob_token_ids"):
            given[name] = plain_ids(given[name])
        if self.logprobs is True:  # As in vLLM.
            given["logprobs"] = 1
        elif self.logprobs is None and given["logprob_token_ids"]:
            given["logprobs"] = 0
        return {name: value for name, value in given.items() if value is not None}


def default_params(defaults: SamplingDefaults) -> SamplingParams:
    """Those of a model's generation_config.json."""
    given = defaults.model_dump(exclude={"max_new_tokens", "caps_tokens"})
    return SamplingParams(**given, max_tokens=defaults.max_new_tokens or SamplingParams.max_tokens)


def template_date_for(settings: Settings | None) -> str:
    """One date for all of a job's conversations, even if it runs past midnight."""
    return str((settings and settings.template_date) or datetime.datetime.now(datetime.UTC).date())


def plain_ids(ids: Any) -> Any:
    """Token ids as a list of Python's own integers, from an array, a tensor or a list of their items."""
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if not isinstance(ids, list | tuple | set | range):
        return ids
    return [each.item() if hasattr(each, "item") else each for each in ids]


def derived_seed(root: int, key: bytes) -> int:
    """For a request that has none. It stays below 2^53, as the seeds that the server draws do."""
    return int.from_bytes(hashlib.sha256(b"%d:%b" % (root, key)).digest()) % 2**52
