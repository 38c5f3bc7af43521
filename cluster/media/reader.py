"""Works out the tokens of a request's images. Only their headers are read here; an engine decodes them."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.media.prompt import Tokens
from seriatim.cluster.media.urls import MAX_IMAGE_BYTES, too_large
from seriatim.cluster.protocol.errors import bad_field
from seriatim.cluster.text.tokenizer import Tokenizer
from seriatim.workers.config.worker import WorkerConfig
from seriatim.workers.errors import StartupError
from seriatim.workers.protocol.images import BadImage, ImageFile, ImageSpan, Options
from seriatim.workers.vision.decoding import upright_size
from seriatim.workers.vision.families import open_family


class ReadImage(NamedTuple):
    """An image file, and the tokens that stand for it."""

    file: ImageFile
    tokens: list[int]  # What stands for it in a prompt.

    def at(self, start: int) -> tuple[ImageSpan, ImageFile]:
        return ImageSpan(self.file.key, start, start + len(self.tokens), self.file.grid), self.file


class ImageReader:
    """Measures images, and expands their placeholders in a prompt."""

    def __init__(self, config: WorkerConfig, settings: Settings, tokenizer: Tokenizer) -> None:
        if (spec := config.spec.vision) is None:
            raise StartupError(f"{config.spec.architecture} takes no images")
        self._family = open_family(config.source, spec)
        self._tokenizer = tokenizer
        self.token = spec.image_token
        self.marker = self._family.marker
        self._max_tokens = config.max_model_len
        if tokenizer.encode(self.marker, add_special_tokens=False).count(self.token) != 1:
            raise StartupError(
                f"the tokenizer does not give {self.marker} the model's image_token_id, {self.token}"
            )
        try:
            self.defaults = self._family.options(settings.mm_processor_kwargs, self._family.default_options)
        except BadImage as error:
            raise StartupError(f"--mm-processor-kwargs: {error}") from None

    def options(self, given: Options, param: str) -> Options:
        try:
            return self._family.options(given, self.defaults)
        except BadImage as error:
            raise bad_field(param, str(error)) from None

    def read(self, files: Iterable[tuple[str, bytes, Options]], cache_salt: str | None) -> list[ReadImage]:
        """Each file comes with its field and its complete options."""
        images = []
        num_bytes = 0
        for param, data, options in files:
            if (num_bytes := num_bytes + len(data)) > MAX_IMAGE_BYTES:
                raise too_large(param)
            try:
                grid, spell = self._family.measure(*upright_size(data), options)
            except BadImage as error:
                raise bad_field(param, str(error)) from None
            if grid.size > self._max_tokens:
                problem = f"takes {grid.size} tokens, and the context has {self._max_tokens}"
                raise bad_field(param, f"{problem}; see mm_processor_kwargs", "context_length_exceeded")
            named = json.dumps([hashlib.sha256(data).hexdigest(), options, cache_salt], sort_keys=True)
            file = ImageFile(hashlib.sha256(named.encode()).hexdigest(), data, options, grid, param)
            images.append(ReadImage(file, self._tokenizer.encode(spell(), add_special_tokens=False)))
        return images

    def expand(self, ids: list[int], images: Sequence[ReadImage], param: str) -> Tokens:
        """A template's tokens, with each of its image tokens replaced by that image's own."""
        places = [index for index, token in enumerate(ids) if token == self.token]
        if len(places) != len(images):
            problem = (
                f"hold {len(images)} image(s), but the chat template made {len(places)} place(s) for one"
            )
            raise bad_field(param, problem)
        expanded = list[int]()
        spans = []
        done = 0
        for place, image in zip(places, images, strict=True):
            expanded += ids[done:place]
            spans.append(image.at(len(expanded)))
            expanded += image.tokens
            done = place + 1
        return Tokens(expanded + ids[done:], spans)
