"""The base classes of the generating endpoints' handlers."""

import hashlib
import math
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar

from seriatim.cluster.api.common.event_ids import HEADER, StreamCursor, digest_of
from seriatim.cluster.api.common.logprobs import LogprobFormats
from seriatim.cluster.api.common.reply_memory import (
    ASSUMED_TOKENS,
    CHOICE_BYTES,
    LOGPROB_BYTES,
    TOKEN_BYTES,
    ReplySize,
)
from seriatim.cluster.api.inputs.constraints import has_fixed_whitespace, read_constraint
from seriatim.cluster.api.inputs.context import RequestContext
from seriatim.cluster.api.inputs.conversation import Dialogue, render, template_date
from seriatim.cluster.api.inputs.fields import GenerationRequest
from seriatim.cluster.api.inputs.reply_form import ReplyForm, reply_form
from seriatim.cluster.api.inputs.sampling import Budget, fit_prompt, make_choices, text_options
from seriatim.cluster.api.inputs.served_model import ServedModel
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.protocol.json_text import Json
from seriatim.cluster.protocol.request import Choice, EngineRequest
from seriatim.cluster.runtime.log import request_id
from seriatim.cluster.text.output_processor import OutputProcessor
from seriatim.cluster.text.pipeline import Delta
from seriatim.workers.protocol.images import ImageFile


def logprob_bytes(num_alternatives: int | None) -> int:
    """For one token."""
    return 0 if num_alternatives is None else LOGPROB_BYTES * (1 + num_alternatives)


class Handler:
    """One validated request: the engine request that it becomes, and the state of its reply."""

    id_prefix: ClassVar[str]
    is_dialogue: ClassVar[bool] = False
    keeps_stream: ClassVar[bool] = False  # Whether what has been streamed stays in memory too.

    def __init__(
        self,
        model: ServedModel,
        request: GenerationRequest,
        context: RequestContext,
        budget: Budget,
        choices: tuple[Choice, ...],
        form: ReplyForm,
        images: Sequence[ImageFile] = (),
    ) -> None:
        if request.stream_options is not None and not request.stream:
            raise bad_field("stream_options", "is only allowed when stream is true")
        if context.resumed and not request.stream:
            raise bad_field(HEADER, "resumes a stream, so stream must be true")
        self.form = form
        adapter = model.check_name(request.model)
        self.model_name = adapter.name if adapter else model.names[0]
        self.context = context
        self.log_id = request_id()
        self._budget = budget
        if (constraint := form.constraint) is not None:
            if not model.eos_token_ids and not request.stop_token_ids:
                raise bad_field(
                    constraint.param, "needs an end token, and this model has none; give stop_token_ids"
                )
            choices = tuple(replace(c, params=replace(c.params, grammar=constraint.key)) for c in choices)
        self._model = model
        self._fields = request
        self._choices = choices
        as_ids = request.return_tokens_as_token_ids
        as_ids = model.settings.return_tokens_as_token_ids if as_ids is None else as_ids
        self._formats = LogprobFormats(model.vocabulary, as_ids)
        self.streamed = request.stream
        self._id = self.id_prefix + context.origin.hex_id[:32]
        self.choices_per_prompt = request.n
        self._num_tokens = [0] * len(choices)
        self._num_reasoning_tokens = 0
        engine_request = EngineRequest(
            # The engine may not know yet that the first connection is gone.
            f"{self._id}-{secrets.token_hex(4)}" if context.resumed else self._id,
            choices,
            request.cache_salt,
            images=tuple(images),
            tenant=context.tenant,
            adapter=adapter,
            priority=request.priority if model.settings.scheduling_policy == "priority" else 0,
        )
        self.deadline_s = min(
            filter(None, (request.deadline_s, model.settings.request_timeout_s)), default=None
        )
        options = text_options(model, request, constraint.param if constraint else None, form.syntax)
        self.reply = OutputProcessor(engine_request, model.vocabulary, options)
        self.cursor = StreamCursor(context, self._digest() if self.streamed else b"", self._num_counts())

    @property
    def size(self) -> ReplySize:
        params = self._choices[0].params
        per_token = TOKEN_BYTES * (1 + self._fields.return_token_ids) + logprob_bytes(
            len(params.logprob_token_ids) or params.logprobs
        )
        is_certain = self._budget.param is not None or params.ignore_eos
        most = self._model.max_model_len if is_certain else max(params.min_tokens, ASSUMED_TOKENS)
        num_tokens = sum(min(most, choice.params.max_tokens) for choice in self._choices)
        routed = 3 * math.prod(self._model.routes[:2]) if self._model.routes else 0
        fixed = (
            sum(CHOICE_BYTES + routed * len(choice.prompt) for choice in self._choices) + self._prompt_bytes()
        )
        return ReplySize(fixed, per_token + routed, num_tokens)

    def _prompt_bytes(self) -> int:
        """For all that the reply says of its prompts."""
        return 0

    def _num_counts(self) -> int:
        """How many counts an event's id has."""
        return 1

    def _digest(self) -> bytes:
        """Of all that decides the stream. Its prompts and limits can change while its body does not."""
        fields = self._fields.model_dump_json(exclude={"priority", "deadline_s"}, warnings=False)
        parts = [self.context.tenant.encode(), self.id_prefix.encode(), fields.encode()]
        parts += (image.key.encode() for image in self.reply.request.images)
        for choice in self._choices[:: self.choices_per_prompt]:
            params = choice.params
            numbers = (
                len(choice.prompt),
                params.max_tokens,
                -1 if params.logprobs is None else params.logprobs,
            )
            parts.append(array("i", (*numbers, *choice.prompt)).tobytes())
        parts.append(repr(self.form.constraint and self.form.constraint.key).encode())
        return digest_of(b"\0".join(parts))

    def _count(self, delta: Delta) -> None:
        self._num_tokens[delta.choice] += len(delta.tokens)
        if delta.parts is not None:
            self._num_reasoning_tokens += sum(token.section == "reasoning" for token in delta.tokens)

    def _fingerprint(self) -> str:
        return self.system_fingerprint(self.reply.fingerprint or "")

    def system_fingerprint(self, engine_fingerprint: str) -> str:
        return self._model.system_fingerprint(engine_fingerprint, self.reply.request.adapter_key)

    def resumable_fingerprint(self) -> str:
        """For events' ids. No weights could repeat a stream that two versions have made."""
        return "mixed" if self.reply.is_mixed else self._fingerprint()

    def _versions_if_mixed(self) -> Json:
        """For a reply of one choice."""
        return {"weight_versions": self._weight_versions(0)} if self.reply.is_mixed else {}

    def _weight_versions(self, choice: int) -> list[Json]:
        """Which weights made which of the choice's tokens so far."""
        count = self._num_tokens[choice]
        own = [each for each in self.reply.stretches[choice] if each.start < count]
        return [
            {
                "version": version.label,
                "system_fingerprint": self.system_fingerprint(fingerprint),
                "start": start,
                "end": end,
            }
            for (start, version, fingerprint), end in zip(
                own, [*(each.start for each in own[1:]), count], strict=False
            )
        ]


class DialogueHandler(Handler):
    """A handler whose prompt is a conversation: what chat and Responses share."""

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
        rendered, opening = render(model, dialogue, context, request.cache_salt)
        tokens = fit_prompt(model, request, budget, rendered, dialogue.param)
        choices = make_choices(model, request, context, budget, [tokens], logprobs, request.prompt_logprobs)
        form = reply_form(model, dialogue.tools, opening, answer, has_fixed_whitespace(model, request))
        super().__init__(model, request, context, budget, choices, form, [file for _, file in tokens.images])
        self._date = template_date(model, dialogue.options, context).isoformat()

    @cached_property
    def _call_root(self) -> bytes:
        first = self._choices[0]
        return hashlib.sha256(array("q", (first.params.seed, *first.prompt)).tobytes()).digest()

    def _call_id(self, choice: int, call: int) -> str:
        """A replay gives the same ids, and each turn of a conversation gives others."""
        return "call_" + hashlib.sha256(self._call_root + b"%d %d" % (choice, call)).hexdigest()[:24]
