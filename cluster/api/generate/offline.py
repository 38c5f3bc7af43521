"""The endpoint behind `LLM`: one prompt or conversation in, and its choices' text, ids and logprobs out.

It has no route. Its tokens are those of completions and chat, whose steps it shares.
"""

from contextlib import aclosing
from dataclasses import replace

from pydantic import Field

from seriatim.cluster.api.common.handler import Handler, logprob_bytes
from seriatim.cluster.api.inputs.constraints import has_fixed_whitespace, read_constraint
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.conversation import chat_dialogue, render
from seriatim.cluster.api.inputs.fields import (
    UNSUPPORTED,
    GenerationRequest,
    ImageLink,
    Int,
    Items,
    TokenCount,
    TokenId,
)
from seriatim.cluster.api.inputs.messages import UNSUPPORTED_IN_PROMPTS, Conversation
from seriatim.cluster.api.inputs.reply_form import ReplyForm, reply_form
from seriatim.cluster.api.inputs.sampling import (
    Budget,
    check_choice_count,
    check_top_count,
    fit_prompt,
    make_choices,
)
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.grammar.constraint import Constraint
from seriatim.cluster.media.prompt import Tokens
from seriatim.cluster.media.urls import read_data_url
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.text.pipeline import Delta, Events, join
from seriatim.workers.protocol.scheduler_output import TokenRecord

# By token id: the logprob, the rank and the token's text.
Logprobs = dict[int, tuple[float | None, int | None, str | None]]


class OfflineRequest(GenerationRequest):
    """The fields of `SamplingParams`."""

    max_tokens: TokenCount | None = Field(None, ge=0)
    logprobs: Int | None = Field(None, ge=-1)
    detokenize: bool = True
    check_only: bool = False  # It is validated, and not run.


class OfflinePrompt(OfflineRequest):
    """A prompt of `LLM.generate`, which has the model's own placeholder for each of its images."""

    prompt: str | Items[TokenId]
    add_special_tokens: bool = True
    images: Items[ImageLink] = []
    mm_processor_kwargs: Json = {}

    def image_links(self) -> dict[str, ImageLink]:
        return {f"multi_modal_data.image[{index}]": link for index, link in enumerate(self.images)}


class OfflineChat(OfflineRequest, Conversation):
    """A conversation of `LLM.chat`."""

    unsupported = {**UNSUPPORTED, **UNSUPPORTED_IN_PROMPTS}


def _prompt_tokens(model: ServedModel, request: OfflinePrompt, context: RequestContext) -> Tokens:
    ids = request.prompt
    if isinstance(ids, str):
        ids = model.tokenizer.encode(model.bounded("prompt", ids), request.add_special_tokens)
    if not (links := request.image_links()):
        return Tokens(ids)
    reader = model.reader_of(list(links))
    options = reader.options(request.mm_processor_kwargs, "mm_processor_kwargs")
    files = ((param, read_data_url(link.url, param), options) for param, link in links.items())
    images = reader.read(files, context.image_salt(request.cache_salt))
    if (count := ids.count(reader.token)) != len(images):
        raise bad_field("prompt", f"has {reader.marker} {count} time(s), for {len(images)} image(s)")
    return reader.expand(ids, images, "prompt")


def _chat_tokens(
    model: ServedModel, request: OfflineChat, context: RequestContext, answer: Constraint | None
) -> tuple[Tokens, ReplyForm]:
    """The reply is parsed only where its constraint needs that, so any model can be shown tools."""
    dialogue = chat_dialogue(request)
    tokens, opening = render(model, dialogue, context, request.cache_salt)
    if dialogue.tools.shown and not (answer or dialogue.tools.is_enforced or model.parsers.tools):
        return tokens, ReplyForm()
    form = reply_form(model, dialogue.tools, opening, answer, has_fixed_whitespace(model, request))
    return tokens, form if form.constraint else ReplyForm()


class OfflineHandler(Handler):
    """One request of `LLM`, and its reply as plain values."""

    id_prefix = "offline-"

    def __init__(
        self, model: ServedModel, request: OfflinePrompt | OfflineChat, context: RequestContext
    ) -> None:
        check_choice_count(request, 1)
        check_top_count(model, "logprobs", request.logprobs)
        check_top_count(model, "prompt_logprobs", request.prompt_logprobs)
        answer = read_constraint(model, request)
        if isinstance(request, OfflineChat):
            param, (tokens, form) = "messages", _chat_tokens(model, request, context, answer)
        else:
            param, tokens, form = "prompt", _prompt_tokens(model, request, context), ReplyForm(None, answer)
        budget = Budget.of(model, request, request.max_tokens)
        if request.truncate_prompt_tokens is None:  # As in vLLM's LLM, the limit yields to the context.
            budget = replace(budget, param=None)
        tokens = fit_prompt(model, request, budget, tokens, param)
        counts = request.logprobs, request.prompt_logprobs
        choices = make_choices(model, request, context, budget, [tokens], *counts)
        super().__init__(model, request, context, budget, choices, form, [file for _, file in tokens.images])
        self.request = request
        self._has_set_answer = answer is not None

    def _prompt_bytes(self) -> int:
        return logprob_bytes(self._choices[0].params.prompt_logprobs) * len(self._choices[0].prompt)

    async def whole(self, events: Events) -> Json:
        said: list[list[Delta]] = [[] for _ in self._choices]
        async with aclosing(events):
            async for deltas in events:
                for delta in deltas:
                    said[delta.choice].append(delta)
        choices = list(map(join, said))
        prompt = self._choices[0].prompt
        is_chat = isinstance(self.request, OfflineChat)
        scores = None
        if self.request.prompt_logprobs is not None:
            scores = [None, *map(self._logprobs, choices[0].prompt or ())]
        return {
            "prompt": self._model.vocabulary.decode(prompt)[0] if is_chat else None,
            "prompt_token_ids": list(prompt),
            "prompt_logprobs": scores,
            "outputs": list(map(self._output, choices)),
            "num_cached_tokens": self.reply.num_cached_tokens[0],
            "seed": self._choices[0].params.seed,
            "system_fingerprint": self._fingerprint(),
        }

    def _output(self, whole: Delta) -> Json:
        records = [token.record for token in whole.tokens]
        text, reasoning = self._texts(whole) if self.request.detokenize else ("", "")
        return {
            "text": text,
            "reasoning": reasoning or None,
            "token_ids": [record.token_id for record in records],
            "logprobs": None if self.request.logprobs is None else list(map(self._logprobs, records)),
            "finish_reason": "stop" if whole.finish_reason == "tool_calls" else whole.finish_reason,
            "stop_reason": whole.stop_reason,
        }

    def _texts(self, whole: Delta) -> tuple[str, str]:
        """All that the model wrote. Only an answer that was held to a format is parted from its reasoning."""
        if whole.parts is None:
            return whole.text, ""
        if self._has_set_answer and all(part.kind != "call" for part in whole.parts):
            return whole.text, "".join(part.text for part in whole.parts if part.kind == "reasoning")
        return b"".join(token.piece for token in whole.tokens).decode(errors="replace"), ""

    def _logprobs(self, record: TokenRecord) -> Logprobs:
        """The position's own token comes first."""
        piece = self._model.vocabulary.piece
        ranks = record.top_ranks or range(1, len(record.top) + 1)
        best = [(token, value, rank) for (token, value), rank in zip(record.top, ranks, strict=True)]
        return {
            token: (value, rank, piece(token).decode(errors="replace") if self.request.detokenize else None)
            for token, value, rank in [(record.token_id, record.logprob, record.rank), *best]
        }
