"""Seeded image files, and messages that hold them."""

import base64
import io

import numpy as np
from PIL import Image


def picture(seed=0, width=40, height=30):
    """Blocks of colour, so that a turn or a mirror shows."""
    blocks = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize((width, height), Image.Resampling.NEAREST)


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def data_url(image):
    return (
        "data:image/png;base64,"
        + base64.b64encode(image if isinstance(image, bytes) else saved(image)).decode()
    )


def link(url):
    return {"type": "image_url", "image_url": {"url": url}}


def showing(*parts):
    """One user message, of texts, images, files' bytes and ready-made parts."""

    def part(each):
        if isinstance(each, str):
            return {"type": "text", "text": each}
        return each if isinstance(each, dict) else link(data_url(each))

    return [{"role": "user", "content": list(map(part, parts))}]


def input_showing(image, text):
    """The same for the Responses API."""
    parts = [{"type": "input_image", "image_url": data_url(image)}, {"type": "input_text", "text": text}]
    return [{"role": "user", "content": parts}]
