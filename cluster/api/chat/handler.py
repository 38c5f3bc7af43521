"""The handler of /v1/chat/completions."""

from seriatim.cluster.api.chat.protocol import ChatRequest
from seriatim.cluster.api.common.choices import Arrays, ChoicesHandler, Written
from seriatim.cluster.api.common.handler import DialogueHandler
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.conversation import chat_dialogue
from seriatim.cluster.api.inputs.sampling import Budget, check_choice_count, check_top_count
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.text.parsers.parser import Part
from seriatim.cluster.text.pipeline import Delta, Token


class ChatHandler(DialogueHandler, ChoicesHandler):
    """One chat request, and its reply as OpenAI lays it out."""

    id_prefix = "chatcmpl-"

    def __init__(self, model: ServedModel, request: ChatRequest, context: RequestContext) -> None:
        if request.top_logprobs and not request.logprobs:
            raise bad_field("top_logprobs", "needs logprobs to be true")
        check_choice_count(request, 1)
        check_top_count(model, "top_logprobs", request.top_logprobs)
        check_top_count(model, "prompt_logprobs", request.prompt_logprobs)
        budget = Budget.of(model, request, request.max_tokens)
        logprobs = request.top_logprobs if request.logprobs else None
        super().__init__(model, request, context, chat_dialogue(request), budget, logprobs)
        # Harmony's framing is hidden too, since a header that goes wrong can prove to have been reasoning.
        hidden = ("reasoning", "framing") if model.parsers.is_harmony else ("reasoning",)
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

    def _token_arrays(self, delta: Delta) -> Arrays:
        if self._hidden:
            delta = delta._replace(tokens=self._listed(delta))
        logprobs = {"content": self._formats.chat(delta.tokens)} if self._request.logprobs else {}
        return super()._token_arrays(delta) | logprobs

    def _body(self, choices: list[Written], streamed: bool) -> Json:
        return {
            "object": "chat.completion.chunk" if streamed else "chat.completion",
            "template_date": self._date,
            "choices": [self._chat_choice(written, streamed) for written in choices],
            **self._prompt_fields(choices),
        }

    def _chat_choice(self, written: Written, streamed: bool) -> Json:
        choice = self._choice(written)
        if self._names_a_function and choice["finish_reason"] == "tool_calls":  # As OpenAI and vLLM have it.
            choice["finish_reason"] = "stop"
        has_logprobs = self._request.logprobs and (written.arrays["content"] or not streamed)
        return {
            **choice,
            "delta" if streamed else "message": self._message(written.delta, streamed),
            "logprobs": {"content": written.arrays["content"]} if has_logprobs else None,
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
