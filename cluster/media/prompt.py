"""A prompt's tokens together with its images."""

from collections.abc import Sequence
from dataclasses import dataclass

from seriatim.cluster.errors import bad_field
from seriatim.workers.vision.images import ImageFile, ImageSpan


@dataclass(frozen=True)
class Tokens:
    ids: list[int]
    images: Sequence[tuple[ImageSpan, ImageFile]] = ()

    def last(self, count: int) -> "Tokens":
        """An image is kept whole or left out."""
        cut, kept = max(0, len(self.ids) - count), []
        for span, file in self.images:
            if span.start < cut < span.stop:
                raise bad_field("truncate_prompt_tokens", f"would cut through the image in {file.param}")
            if span.start >= cut:
                kept.append((span._replace(start=span.start - cut, stop=span.stop - cut), file))
        return Tokens(self.ids[cut:], kept)
