"""What the endpoints know of the model."""

import hashlib
import time
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from seriatim.cluster.config.checkpoint import open_checkpoint
from seriatim.cluster.config.hashes import config_hash_of
from seriatim.cluster.config.settings import Settings
from seriatim.cluster.grammar.compiler import GrammarCompiler
from seriatim.cluster.protocol.errors import RequestError, bad_field
from seriatim.cluster.protocol.state import Adapter
from seriatim.cluster.text.parsers.config import read_parser_config
from seriatim.cluster.text.tokenizer import Tokenizer
from seriatim.workers.config.fingerprint import fingerprint_of
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.protocol.grammar import Alphabet

if TYPE_CHECKING:
    from seriatim.cluster.media.reader import ImageReader

_MOST_NAMES_TOLD = 32


class ServedModel:
    """The model as an ingress knows it: its names, limits, tokenizer, parsers and sampling defaults."""

    def __init__(self, settings: Settings) -> None:
        checkpoint = open_checkpoint(settings)
        self.settings = settings
        self.names = settings.model_names
        self.defaults = checkpoint.defaults
        self.config_hash = config_hash_of(checkpoint.config, settings)
        has_vision = checkpoint.config.spec.vision is not None
        self.tokenizer = Tokenizer(checkpoint.tokenizer, settings.chat_template, has_vision)
        self.images: ImageReader | None = None
        if has_vision:
            self._expect_images(checkpoint.config)
        self.vocabulary = self.tokenizer.vocabulary
        self.vocab_size = checkpoint.config.spec.vocab_size
        self.max_model_len = checkpoint.config.max_model_len
        self.max_logprobs = min(checkpoint.config.max_logprobs, self.vocab_size)
        self.dtype = checkpoint.config.dtype
        self.adapters: Mapping[str, Adapter] = {}  # By name. Whoever keeps them replaces the whole mapping.
        experts = checkpoint.config.spec.experts if settings.enable_return_routed_experts else None
        # Of the experts that a reply reports for a token: layers, picks, and how many there are to pick from.
        self.routes = (
            (checkpoint.config.spec.num_layers, experts.per_token, experts.count) if experts else None
        )
        self.vocab_limit = min(self.vocab_size, len(self.vocabulary.pieces))
        template = self.tokenizer.tool_template
        added = {
            spelling: token
            for spelling, token in self.tokenizer.added_tokens.items()
            if token < self.vocab_size
        }
        self.parsers = read_parser_config(
            template.text if template else "",
            added,
            settings.reasoning_parser,
            settings.tool_call_parser,
            checkpoint.config.spec.architecture,
        )
        named = checkpoint.eos_token_ids | {
            self.tokenizer.eos_token_id,
            *self.parsers.end_token_ids,
        }
        self.eos_token_ids = frozenset(t for t in named if t is not None and 0 <= t < self.vocab_size)
        alphabet = Alphabet.of(self.vocabulary.pieces[: self.vocab_limit], self.vocabulary.special_ids)
        self.grammars = GrammarCompiler(alphabet, settings.grammar_timeout_s)
        self._created = int(time.time())
        self._identity = fingerprint_of(
            tokenizer=self.tokenizer.digest,
            sampling_defaults=self.defaults.model_dump(exclude_defaults=True),
            reasoning_parser=self.parsers.reasoning,
            tool_call_parser=self.parsers.tools,
            markers=self.parsers.markers,
            harmony_by_template=bool(settings.chat_template) and self.parsers.is_harmony,
            eos_token_ids=self.eos_token_ids,
            image_options=self.images and self.images.defaults,
            allow_control_tokens_in_messages=settings.allow_control_tokens_in_messages,
            template_date=settings.template_date and settings.template_date.isoformat(),
            template_variables=settings.default_chat_template_kwargs,
            disable_any_whitespace=settings.structured_outputs_config.disable_any_whitespace,
            libraries={name: version(name) for name in ("xgrammar", "llguidance")},
        )

    def _expect_images(self, config: WorkerConfig) -> None:
        from seriatim.cluster.media.reader import ImageReader  # It loads torch and the image processors.

        self.images = ImageReader(config, self.settings, self.tokenizer)
        for template in filter(None, (self.tokenizer.template, self.tokenizer.tool_template)):
            template.expect_images(self.images.marker)

    def limit_length(self, max_model_len: int) -> None:
        """Take no request that is longer than an engine's limit, so that any engine can resume any."""
        self.max_model_len = min(self.max_model_len, max_model_len)

    def reader_of(self, params: Sequence[str]) -> "ImageReader":
        """What reads the images in these fields, unless they cannot be taken."""
        if self.images is None:
            raise bad_field(params[0], "is an image, and this model takes only text", "unsupported_parameter")
        if len(params) > (limit := self.settings.max_images):
            problem = (
                f"is image {limit + 1} of the prompt, and the limit is {limit} (see --limit-mm-per-prompt)"
            )
            raise bad_field(params[limit], problem)
        return self.images

    def system_fingerprint(self, engine_fingerprint: str, adapter_key: str | None = None) -> str:
        """The engine answers for the arithmetic, and the ingress for how text becomes a request to it."""
        covered = engine_fingerprint + self._identity + (adapter_key or "")
        return "fp_" + hashlib.sha256(covered.encode()).hexdigest()[:20]

    def check_name(self, name: str | None) -> Adapter | None:
        """Returns the adapter that it names, if it is not the model's own."""
        adapter = self.adapters.get(name or "")
        if name and name not in self.names and adapter is None:
            known = ", ".join(map(repr, [*self.names, *self.adapters][:_MOST_NAMES_TOLD]))
            raise RequestError(
                f"model: {name[:200]!r} does not exist; this server has {known}",
                "model",
                404,
                "model_not_found",
            )
        return adapter

    def check_ids(self, param: str, ids: Iterable[int]) -> None:
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise bad_field(
                    param, f"the token id {token} is outside the vocabulary, 0 to {self.vocab_size - 1}"
                )

    def bounded(self, param: str, text: str) -> str:
        """The text, unless it is too long even to tokenise, which takes some 200 bytes a character."""
        if len(text) > (limit := max(1 << 20, 16 * self.max_model_len)):
            problem = f"has {len(text)} characters, and the limit is {limit}"
            raise bad_field(param, problem, "context_length_exceeded")
        return text

    def listing(self) -> dict[str, Any]:
        """The body of /v1/models."""
        card = {
            "object": "model",
            "created": self._created,
            "owned_by": "seriatim",
            "root": self.settings.model,
        }
        card["max_model_len"] = self.max_model_len
        adapters = (
            {"id": name, **card, "root": each.path, "parent": self.names[0]}
            for name, each in self.adapters.items()
        )
        return {"object": "list", "data": [*({"id": name, **card} for name in self.names), *adapters]}
