"""/v1/completions."""

from typing import NamedTuple, cast

from seriatim.cluster.api.choices_view import ChoicesView
from seriatim.cluster.api.completion_types import CompletionRequest
from seriatim.cluster.api.constraints import read_constraint
from seriatim.cluster.api.reply_form import ReplyForm
from seriatim.cluster.api.sampling import (
    Budget,
    check_choice_count,
    check_top_count,
    fit_prompt,
    make_choices,
)
from seriatim.cluster.api.served_model import ServedModel
from seriatim.cluster.api.view import Json
from seriatim.cluster.media.prompt import Tokens
from seriatim.cluster.text.pipeline import Delta
from seriatim.workers.plan import TokenRecord


class _Echo(NamedTuple):
    text: str
    offsets: list[int]  # Where each prompt token starts in it.


class CompletionView(ChoicesView):
    id_prefix = "cmpl-"

    def __init__(self, model: ServedModel, request: CompletionRequest) -> None:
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
            param, special = f"prompt[{index}]" if is_list else "prompt", request.add_special_tokens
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

        counts = (request.prompt_logprobs, request.logprobs if request.echo else None)
        scored = max((count for count in counts if count is not None), default=None)
        choices = make_choices(model, request, budget, prompts, request.logprobs, scored)
        super().__init__(model, request, choices, ReplyForm(constraint=read_constraint(model, request)))
        self._request = request

    def _shows(self, delta: Delta) -> bool:
        request = self._request
        return (
            delta.prompt is None
            or request.echo
            or request.return_token_ids
            or request.prompt_logprobs is not None
        )

    def _body(self, deltas: list[Delta], streamed: bool) -> Json:
        return {"object": "text_completion", "choices": [self._completion_choice(delta) for delta in deltas]}

    def _completion_choice(self, delta: Delta) -> Json:
        echo = self._echoes[delta.choice // self._request.n]
        text, records = delta.text, [token.record for token in delta.tokens]
        offsets = [len(echo.text) + token.offset for token in delta.tokens]
        if self._request.echo and delta.prompt is not None:
            first = TokenRecord(self._choices[delta.choice].prompt[0])
            text, records, offsets = (
                echo.text + text,
                [first, *delta.prompt, *records],
                echo.offsets + offsets,
            )
        count = self._request.logprobs
        return {
            **self._choice(delta),
            "seed": self._choices[delta.choice].params.seed,
            "text": text,
            "logprobs": None if count is None else self._formats.completion(records, offsets, count),
            **self._prompt_fields(delta),
        }
