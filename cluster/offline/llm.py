"""`generate` and `chat`, as vLLM's `LLM` has them."""

import secrets
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, Self

from seriatim.cluster.config.checkpoint import Checkpoint, open_checkpoint
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.offline.adapters import Adapters
from seriatim.cluster.offline.outputs import RequestOutput, request_output
from seriatim.cluster.offline.params import (
    LoRARequest,
    PromptType,
    SamplingParams,
    default_params,
    derived_seed,
    template_date_for,
)
from seriatim.cluster.offline.progress import Progress, ProgressBar
from seriatim.cluster.offline.prompts import chat_fields, prompt_fields
from seriatim.cluster.offline.start import start
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.text.template import read_template
from seriatim.cluster.text.tokenizer import fetch_tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None
Priorities = int | Sequence[int] | None


class OfflineModel:
    """A model that a program calls with no server. `LLM` makes one from vLLM's arguments.

    A request with no seed gets one from `seed` and its number, so a program gives the same each time it runs.
    """

    def __init__(self, settings: Settings, seed: int | None = 0, media_folder: Path | None = None) -> None:
        self.settings = settings
        self._seed = secrets.randbits(64) if seed is None else seed
        self._media_folder = media_folder
        self._num_requests = 0
        self._num_resets = 0
        self._lock = threading.Lock()
        self._session = start(settings)
        self._adapters = Adapters(self._session, settings)
        weakref.finalize(self, self._session.close)

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: LoRARequests = None,
        priority: Priorities = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output for each prompt, in their order. The other arguments are for all, or one for each."""
        listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
        listed = [listed] if listed and isinstance(listed[0], Integral) else listed
        shared = {"mm_processor_kwargs": mm_processor_kwargs, **_tokenization_fields(tokenization_kwargs)}
        outputs = self._run(
            "prompts",
            lambda index: shared | prompt_fields(listed[index], self._media_folder),
            self._sampling(len(listed), sampling_params, priority),
            _one_each("lora_request", lora_request, len(listed)),
            use_tqdm,
        )
        for output, prompt in zip(outputs, listed, strict=True):
            text = prompt.get("prompt") if isinstance(prompt, Mapping) else prompt
            output.prompt = text if isinstance(text, str) else None
        return outputs

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        use_tqdm: Progress = True,
        lora_request: LoRARequests = None,
        priority: Priorities = None,
        chat_template: str | None = None,
        chat_template_content_format: str = "auto",
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        tokenization_kwargs: dict[str, Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """One output for a conversation, or for each of a list of them.

        `chat_template_content_format` has no effect: the template is tried, to see which it takes.
        """
        own = self.settings.chat_template
        if chat_template and not (own and read_template(chat_template) == read_template(own)):
            raise ValueError("chat_template is part of the fingerprint, so give it to LLM(...) instead")
        if isinstance(messages, str | Mapping):
            raise ValueError("messages must be a list of messages, or a list of such lists")
        listed = list(messages)
        listed = listed if not listed or isinstance(listed[0], list | tuple) else [listed]
        shared = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "mm_processor_kwargs": mm_processor_kwargs,
            "template_date": template_date_for(self.settings),
            **_tokenization_fields(tokenization_kwargs),
        }
        return self._run(
            "conversations",
            lambda index: shared | chat_fields(listed[index], self._media_folder),
            self._sampling(len(listed), sampling_params, priority),
            _one_each("lora_request", lora_request, len(listed)),
            use_tqdm,
        )

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json, which a call with no `sampling_params` gets."""
        return default_params(self._checkpoint.defaults)

    def get_tokenizer(self) -> Any:
        """transformers' own. Changing it does not change how prompts are read."""
        return self._tokenizer

    def get_world_size(self, include_dp: bool = True) -> int:
        return self.settings.workers_per_engine * (self.settings.data_parallel_size if include_dp else 1)

    def reset_prefix_cache(self) -> bool:
        """No later request reuses the blocks of an earlier one. It changes no result."""
        self._num_resets += 1
        return True

    def close(self) -> None:
        """Free the model, and stop any Ray that it started. That also happens when it is deleted."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.settings)

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(fetch_tokenizer(self._checkpoint.tokenizer))
        if self.settings.chat_template:
            tokenizer.chat_template = read_template(self.settings.chat_template)
        return tokenizer

    def _sampling(self, count: int, given: Params, priority: Priorities) -> list[tuple[SamplingParams, Any]]:
        given = self.get_default_sampling_params() if given is None else given
        params = _one_each("sampling_params", given, count)
        if not all(isinstance(each, SamplingParams) for each in params):
            raise TypeError("sampling_params must be seriatim's SamplingParams, or a list of them")
        return list(zip(params, _one_each("priority", priority, count), strict=True))

    def _run(
        self,
        name: str,
        fields_of: Callable[[int], Json],
        sampling: Sequence[tuple[SamplingParams, Any]],
        adapters: Sequence[LoRARequest | None],
        use_tqdm: Progress,
    ) -> list[RequestOutput]:
        with self._lock:
            first = self._num_requests
            self._num_requests += (count := len(sampling))

        def body_of(index: int) -> Json:
            params, priority = sampling[index]
            fields = {key: value for key, value in fields_of(index).items() if value is not None}
            body = {**params.as_fields(), "priority": priority, "model": models[adapters[index]], **fields}
            if params.seed in (None, -1):
                body["seed"] = derived_seed(self._seed, b"%d" % (first + index))
            if self._num_resets:
                body["cache_salt"] = f"{self._num_resets}:{body.get('cache_salt', '')}"
            return body

        outputs: dict[int, RequestOutput] = {}
        with ExitStack() as stack:
            with _explained("lora_request"):
                models = stack.enter_context(self._adapters.held(adapters))
            # Those that would start late are checked now, or a bad one would cost all the work before it.
            late = range(self._session.window, count)
            for _ in self._replies(name, late, lambda index: body_of(index) | {"check_only": True}):
                pass
            bar = stack.enter_context(closing(ProgressBar(use_tqdm, count)))
            for index, reply in stack.enter_context(closing(self._replies(name, range(count), body_of))):
                outputs[index] = output = request_output(str(first + index), reply, adapters[index])
                bar.add(len(output.prompt_token_ids), sum(len(each.token_ids) for each in output.outputs))
        return [outputs[index] for index in range(count)]

    def _replies(
        self, name: str, indices: range, body_of: Callable[[int], Json]
    ) -> Generator[tuple[int, Json], None, None]:
        """As they come. The first failure ends them all."""

        def requests() -> Iterator[tuple[int, str, Json]]:
            for index in indices:
                with _explained(f"{name}[{index}]"):
                    body = body_of(index)
                yield index, "offline", body

        with closing(self._session.answers(requests())) as answers:
            for index, reply in answers:
                if isinstance(reply, RequestError):
                    raise _error_for(f"{name}[{index}]", reply)
                yield index, reply


def _one_each(name: str, given: Any, count: int) -> Sequence[Any]:
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} item(s), for {count} prompt(s)")
    return given


def _tokenization_fields(given: Mapping[str, Any] | None) -> Json:
    if unknown := sorted((given or {}).keys() - {"add_special_tokens", "truncate_prompt_tokens"}):
        raise ValueError(
            f"tokenization_kwargs takes add_special_tokens and truncate_prompt_tokens, not {unknown[0]}"
        )
    return dict(given or {})


def _error_for(which: str, error: RequestError) -> Exception:
    """Of the kinds that vLLM raises."""
    return (ValueError if error.status < 500 else RuntimeError)(f"{which}: {error.message}")


@contextmanager
def _explained(which: str) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise _error_for(which, error) from None
