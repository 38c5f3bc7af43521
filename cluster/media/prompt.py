"""A prompt's tokens together with its images."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from seriatim.cluster.protocol.errors import bad_field
from seriatim.workers.protocol.images import ImageFile, ImageSpan

_STRAY_RUN = 4


@dataclass(frozen=True)
class Tokens:
    """A prompt's token ids, and the images that some of them stand for."""

    ids: list[int]
    images: Sequence[tuple[ImageSpan, ImageFile]] = ()

    def last(self, count: int) -> "Tokens":
        """An image is kept whole or left out."""
        cut = max(0, len(self.ids) - count)
        kept = []
        for span, file in self.images:
            if span.start < cut < span.stop:
                raise bad_field("truncate_prompt_tokens", f"would cut through the image in {file.param}")
            if span.start >= cut:
                kept.append((span._replace(start=span.start - cut, stop=span.stop - cut), file))
        return Tokens(self.ids[cut:], kept)

    def lacks_an_image(self, image_token: int) -> bool:
        """A model may sample an image token and get it back in a prompt, but not a run of them."""
        edges = [0, *(edge for span, _ in self.images for edge in (span.start, span.stop)), len(self.ids)]
        texts = (self.ids[start:stop] for start, stop in zip(edges[::2], edges[1::2], strict=True))
        return any(
            token == image_token and len(list(run)) >= _STRAY_RUN
            for text in texts
            if text.count(image_token) >= _STRAY_RUN
            for token, run in groupby(text)
        )
