"""What chat and Responses share: the way from a dialogue to a request for the engine."""

import hashlib
from array import array
from functools import cached_property

from seriatim.cluster.api.common.handler import Handler
from seriatim.cluster.api.inputs.constraints import has_fixed_whitespace, read_constraint
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.conversation import Dialogue, render
from seriatim.cluster.api.inputs.fields import GenerationRequest
from seriatim.cluster.api.inputs.reply_form import reply_form
from seriatim.cluster.api.inputs.sampling import Budget, fit_prompt, make_choices
from seriatim.cluster.api.inputs.served_model import ServedModel


class DialogueHandler(Handler):
    is_dialogue = True

    def __init__(
        self,
        model: ServedModel,
        request: GenerationRequest,
        context: RequestContext,
        dialogue: Dialogue,
        budget: Budget,
        logprobs: int | None,
    ) -> None:
        answer = read_constraint(model, request)
        prompt = render(model, dialogue, context, request.cache_salt)
        tokens = fit_prompt(model, request, budget, prompt.tokens, dialogue.param)
        choices = make_choices(model, request, context, budget, [tokens], logprobs, request.prompt_logprobs)
        form = reply_form(model, dialogue.tools, prompt.opening, answer, has_fixed_whitespace(model, request))
        super().__init__(model, request, context, budget, choices, form, [file for _, file in tokens.images])
        self._date = prompt.date.isoformat()

    @cached_property
    def _call_root(self) -> bytes:
        first = self._choices[0]
        return hashlib.sha256(array("q", (first.params.seed, *first.prompt)).tobytes()).digest()

    def _call_id(self, choice: int, call: int) -> str:
        """A replay gives the same ids, and each turn of a conversation gives others."""
        return "call_" + hashlib.sha256(self._call_root + b"%d %d" % (choice, call)).hexdigest()[:24]
