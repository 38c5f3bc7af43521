"""/v1/chat/completions."""

from seriatim.cluster.api.chat_types import ChatRequest
from seriatim.cluster.api.conversation import render_conversation
from seriatim.cluster.api.sampling import (
    Budget,
    check_choice_count,
    check_top_count,
    fit_prompt,
    make_choices,
)
from seriatim.cluster.api.served_model import ServedModel
from seriatim.cluster.api.view import Json, View
from seriatim.cluster.errors import bad_field
from seriatim.cluster.text.pipeline import Delta


class ChatView(View):
    id_prefix = "chatcmpl"

    def __init__(self, model: ServedModel, request: ChatRequest) -> None:
        if request.top_logprobs and not request.logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        check_choice_count(request, 1)
        check_top_count(model, "top_logprobs", request.top_logprobs)
        check_top_count(model, "prompt_logprobs", request.prompt_logprobs)
        budget = Budget.of(request, request.max_tokens, model.defaults.max_new_tokens)
        ids, date = render_conversation(model, request)
        prompts = [fit_prompt(model, request, budget, ids, "messages")]
        logprobs = request.top_logprobs if request.logprobs else None
        super().__init__(
            model, request, make_choices(model, request, budget, prompts, logprobs, request.prompt_logprobs)
        )
        self._wants_logprobs, self._date = request.logprobs, date.isoformat()

    def _body(self, deltas: list[Delta], streamed: bool) -> Json:
        return {
            "object": "chat.completion.chunk" if streamed else "chat.completion",
            "template_date": self._date,
            "choices": [self._chat_choice(delta, streamed) for delta in deltas],
            **(self._prompt_fields(deltas[0]) if deltas and deltas[0].choice == 0 else {}),
        }

    def _chat_choice(self, delta: Delta, streamed: bool) -> Json:
        role = {} if delta.prompt is None else {"role": "assistant"}
        has_logprobs = self._wants_logprobs and (delta.tokens or not streamed)
        return {
            **self._choice(delta),
            "delta" if streamed else "message": {**role, "content": delta.text},
            "logprobs": self._formats.chat(delta.tokens) if has_logprobs else None,
        }
