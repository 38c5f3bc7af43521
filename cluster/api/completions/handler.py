"""The handler of /v1/completions."""

from typing import NamedTuple, cast

from seriatim.cluster.api.common.choices import Arrays, ChoicesHandler, Written, picked
from seriatim.cluster.api.common.handler import logprob_bytes
from seriatim.cluster.api.common.reply_memory import TOKEN_BYTES
from seriatim.cluster.api.completions.protocol import CompletionRequest
from seriatim.cluster.api.inputs.constraints import read_constraint
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.reply_form import ReplyForm
from seriatim.cluster.api.inputs.sampling import (
    Budget,
    check_choice_count,
    check_top_count,
    fit_prompt,
    make_choices,
    top_count,
)
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.media.prompt import Tokens
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.text.pipeline import Delta
from seriatim.workers.protocol.scheduler_output import TokenRecord

_LOGPROB_FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


class _Echo(NamedTuple):
    text: str
    offsets: list[int]  # Where each prompt token starts in it.


class CompletionHandler(ChoicesHandler):
    """One completion request, and its reply as OpenAI lays it out."""

    id_prefix = "cmpl-"
    repeats_prompt = True

    def __init__(self, model: ServedModel, request: CompletionRequest, context: RequestContext) -> None:
        given = request.prompt
        is_list = isinstance(given, list) and bool(given) and not isinstance(given[0], int)
        sources = cast(list[str | list[int]], given if is_list else [given])
        check_choice_count(request, len(sources))
        check_top_count(model, "logprobs", request.logprobs)
        check_top_count(model, "prompt_logprobs", request.prompt_logprobs)
        budget = Budget.of(model, request, request.max_tokens)

        prompts: list[Tokens] = []
        self._echoes: list[_Echo] = []
        for index, source in enumerate(sources):
            param = f"prompt[{index}]" if is_list else "prompt"
            special = request.add_special_tokens
            ids = (
                model.tokenizer.encode(model.bounded(param, source), special)
                if isinstance(source, str)
                else source
            )
            prompts.append(fit_prompt(model, request, budget, Tokens(ids), param))
            if not request.echo:
                self._echoes.append(_Echo("", []))
            elif isinstance(source, str) and len(prompts[-1].ids) == len(ids):
                self._echoes.append(_Echo(source, model.tokenizer.offsets(source, special)))
            else:
                self._echoes.append(_Echo(*model.vocabulary.decode(prompts[-1].ids)))

        self._num_top = top_count(model, request.logprobs)
        counts = (top_count(model, request.prompt_logprobs), self._num_top if request.echo else None)
        scored = max((count for count in counts if count is not None), default=None)
        choices = make_choices(model, request, context, budget, prompts, request.logprobs, scored)
        form = ReplyForm(constraint=read_constraint(model, request))
        super().__init__(model, request, context, budget, choices, form)
        self._request = request

    def _shows(self, delta: Delta) -> bool:
        request = self._request
        return (
            delta.prompt is None
            or request.echo
            or request.return_token_ids
            or request.prompt_logprobs is not None
        )

    def _echo_of(self, delta: Delta) -> _Echo:
        return self._echoes[delta.choice // self._request.n]

    def _token_arrays(self, delta: Delta) -> Arrays:
        arrays = super()._token_arrays(delta)
        if self._num_top is None:
            return arrays
        records = [token.record for token in delta.tokens]
        offsets = [len(self._echo_of(delta).text) + token.offset for token in delta.tokens]
        return arrays | self._formats.completion(records, offsets, self._num_top)

    def _prompt_arrays(self, opening: Delta) -> Arrays:
        arrays = super()._prompt_arrays(opening)
        if self._num_top is None or not self._request.echo:
            return arrays
        records = [TokenRecord(self._choices[opening.choice].prompt[0]), *(opening.prompt or ())]
        return arrays | self._formats.completion(records, self._echo_of(opening).offsets, self._num_top)

    def _bytes_per_prompt_token(self) -> int:
        echoed = TOKEN_BYTES + logprob_bytes(self._num_top) if self._request.echo else 0
        return super()._bytes_per_prompt_token() + echoed

    def _body(self, choices: list[Written], streamed: bool) -> Json:
        return {"object": "text_completion", "choices": list(map(self._completion_choice, choices))}

    def _completion_choice(self, written: Written) -> Json:
        delta = written.delta
        return {
            **self._choice(written),
            "seed": self._choices[delta.choice].params.seed,
            "text": delta.text if delta.prompt is None else self._echo_of(delta).text + delta.text,
            "logprobs": picked(written.arrays, *_LOGPROB_FIELDS) or None,
            **self._prompt_fields([written]),
        }
