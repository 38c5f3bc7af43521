"""Decodes an image file into upright RGB pixels."""

import contextlib
import io
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from seriatim.workers.protocol.images import BadImage

MAX_PIXELS = 1 << 26
MAX_SIDE = 1 << 16  # Resizing takes memory by the side, however thin the image.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Some of Pillow's others hand the file to another program.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # Our own limit is lower.


def upright_size(data: bytes) -> tuple[int, int]:
    """The height and width that `decode` will give, from the header alone."""
    with _opened(data) as image:
        return image.size if _orientation(image) in _SIDEWAYS else image.size[::-1]


def decode(data: bytes) -> Image.Image:
    """The first frame, with anything transparent laid over white."""
    with _opened(data) as image:
        turn = _TURNS.get(_orientation(image))
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip.
            grey = np.asarray(image)
            clear = image.info.get("transparency", -1)
            image = Image.fromarray(np.where(grey == clear, 255, grey >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        image = image.convert("RGB")
        return image if turn is None else image.transpose(turn)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(data), formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
                raise Image.DecompressionBombError
            yield image
    except Image.DecompressionBombError:
        raise BadImage(f"has more than the limit of {MAX_PIXELS} pixels, or {MAX_SIDE} on a side") from None
    except UnidentifiedImageError:
        raise BadImage("is not a PNG, JPEG, WebP or GIF file") from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's parsers raise most kinds over a broken file.
        raise BadImage(f"is a damaged image ({str(error)[:200]})") from None


def _orientation(image: Image.Image) -> int:
    """Broken EXIF data turns nothing, as in a browser."""
    try:
        value = Image.Image.getexif(image).get(ExifTags.Base.Orientation)  # PNG's own would decode it all.
    except Exception:
        return 1
    return value if isinstance(value, int) else 1
