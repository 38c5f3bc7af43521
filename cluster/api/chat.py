"""/v1/chat/completions."""

from seriatim.cluster.api.chat_types import ChatRequest
from seriatim.cluster.api.choices_view import ChoicesView
from seriatim.cluster.api.conversation import chat_dialogue
from seriatim.cluster.api.dialogue_view import DialogueView
from seriatim.cluster.api.sampling import Budget, check_choice_count, check_top_count
from seriatim.cluster.api.served_model import ServedModel
from seriatim.cluster.api.view import Json
from seriatim.cluster.errors import bad_field
from seriatim.cluster.text.parsers.parser import Part
from seriatim.cluster.text.pipeline import Delta, Token


class ChatView(DialogueView, ChoicesView):
    id_prefix = "chatcmpl-"

    def __init__(self, model: ServedModel, request: ChatRequest) -> None:
        if request.top_logprobs and not request.logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        check_choice_count(request, 1)
        check_top_count(model, "top_logprobs", request.top_logprobs)
        check_top_count(model, "prompt_logprobs", request.prompt_logprobs)
        budget = Budget.of(model, request, request.max_tokens)
        logprobs = request.top_logprobs if request.logprobs else None
        super().__init__(model, request, chat_dialogue(request), budget, logprobs)
        # Harmony's framing is hidden too, since a header that goes wrong can prove to have been reasoning.
        hidden = ("reasoning", "framing") if model.dialect.is_harmony else ("reasoning",)
        self._hidden = () if request.include_reasoning else hidden
        choice = request.tool_choice
        self._names_a_function = not isinstance(choice, str) and choice.type == "function"
        self._request = request

    def _shows(self, delta: Delta) -> bool:
        """Tokens that a parser has taken for framing, or holds, need no chunk unless they are listed."""
        asked = (self._request.logprobs or self._request.return_token_ids) and bool(self._listed(delta))
        said = any(part.kind != "reasoning" or self._request.include_reasoning for part in delta.parts or ())
        return delta.parts is None or said or asked or delta.finish_reason is not None

    def _listed(self, delta: Delta) -> tuple[Token, ...]:
        return tuple(token for token in delta.tokens if token.section not in self._hidden)

    def _body(self, deltas: list[Delta], streamed: bool) -> Json:
        return {
            "object": "chat.completion.chunk" if streamed else "chat.completion",
            "template_date": self._date,
            "choices": [self._chat_choice(delta, streamed) for delta in deltas],
            **self._only_prompt_fields(deltas),
        }

    def _chat_choice(self, delta: Delta, streamed: bool) -> Json:
        delta = delta._replace(tokens=self._listed(delta))
        if self._names_a_function and delta.finish_reason == "tool_calls":  # As OpenAI and vLLM have it.
            delta = delta._replace(finish_reason="stop")
        has_logprobs = self._request.logprobs and (delta.tokens or not streamed)
        return {
            **self._choice(delta),
            "delta" if streamed else "message": self._message(delta, streamed),
            "logprobs": self._formats.chat(delta.tokens) if has_logprobs else None,
        }

    def _message(self, delta: Delta, streamed: bool) -> Json:
        parts = delta.parts or ()
        calls = [self._call(delta.choice, part, streamed) for part in parts if part.kind == "call"]
        reasoning = "".join(part.text for part in parts if part.kind == "reasoning")
        message: Json = {} if delta.prompt is None else {"role": "assistant"}
        message["content"] = None if calls and not (delta.text or streamed) else delta.text
        if reasoning and self._request.include_reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        return message | ({"tool_calls": calls} if calls else {})

    def _call(self, choice: int, part: Part, streamed: bool) -> Json:
        call: Json = {"index": part.call} if streamed else {}
        if part.name is None:
            return call | {"function": {"arguments": part.text}}
        function = {"name": part.name, "arguments": part.text}
        return call | {"id": self._call_id(choice, part.call), "type": "function", "function": function}
