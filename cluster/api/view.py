"""What the generating endpoints share: a validated request, and the reply that it will get."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from seriatim.cluster.api.fields import GenerationRequest
from seriatim.cluster.api.logprobs import LogprobFormats
from seriatim.cluster.api.reply_form import ReplyForm
from seriatim.cluster.api.sampling import text_options
from seriatim.cluster.api.served_model import ServedModel
from seriatim.cluster.engine.request import Choice, EngineRequest
from seriatim.cluster.errors import bad_field
from seriatim.cluster.log import request_id
from seriatim.cluster.text.pipeline import Delta
from seriatim.cluster.text.reply import Reply
from seriatim.workers.vision.images import ImageFile

Json = dict[str, Any]
Events = AsyncGenerator[list[Delta], None]


class View:
    id_prefix: ClassVar[str]
    is_dialogue: ClassVar[bool] = False
    arrived: float  # On the event loop's clock. Whoever accepts the request sets it.

    def __init__(
        self,
        model: ServedModel,
        request: GenerationRequest,
        choices: tuple[Choice, ...],
        form: ReplyForm,
        images: Sequence[ImageFile] = (),
    ) -> None:
        if request.stream_options is not None and not request.stream:
            raise bad_field("stream_options", "is only allowed when stream is true")
        self.form, self.log_id = form, request_id()
        if (constraint := form.constraint) is not None:
            if not model.eos_token_ids and not request.stop_token_ids:
                raise bad_field(
                    constraint.param, "needs an end token, and this model has none; give stop_token_ids"
                )
            choices = tuple(replace(c, params=replace(c.params, grammar=constraint.key)) for c in choices)
        self._model, self._fields, self._choices = model, request, choices
        as_ids = request.return_tokens_as_token_ids
        as_ids = model.settings.return_tokens_as_token_ids if as_ids is None else as_ids
        self._formats = LogprobFormats(model.vocabulary, as_ids)
        self.streamed, self._created = request.stream, int(time.time())
        self.choices_per_prompt = request.n
        self._num_tokens, self._num_reasoning_tokens = [0] * len(choices), 0
        engine_request = EngineRequest(
            f"{self.id_prefix}{uuid.uuid4().hex}",
            choices,
            request.cache_salt,
            images=tuple(images),
            priority=request.priority if model.settings.scheduling_policy == "priority" else 0,
        )
        self.deadline_s = min(
            filter(None, (request.deadline_s, model.settings.request_timeout_s)), default=None
        )
        options = text_options(model, request, constraint.param if constraint else None, form.syntax)
        self.reply = Reply(engine_request, model.vocabulary, options)

    def _count(self, delta: Delta) -> None:
        self._num_tokens[delta.choice] += len(delta.tokens)
        if delta.parts is not None:
            self._num_reasoning_tokens += sum(token.section == "reasoning" for token in delta.tokens)

    def _fingerprint(self) -> str:
        return self._model.system_fingerprint(self.reply.fingerprint or "")
