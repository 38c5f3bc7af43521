"""An item of `features.kwargs_data`: in base64, a line of JSON and then the image's own file."""

import base64
import json

from seriatim.cluster.media.urls import from_base64, is_data_url, read_data_url
from seriatim.cluster.protocol.errors import bad_field
from seriatim.workers.protocol.images import ImageFile, Options

VERSION = 1
_MAX_HEADER_BYTES = 1024


def pack(image: ImageFile) -> str:
    header = json.dumps({"version": VERSION, "mm_processor_kwargs": image.options}).encode()
    return base64.b64encode(header + b"\n" + image.data).decode()


def unpack(item: str, param: str) -> tuple[bytes, Options]:
    """An image file with no line before it takes the server's options."""
    data = (read_data_url if is_data_url(item) else from_base64)(item, param)
    if not data.startswith(b"{"):
        return data, {}
    line = data[:_MAX_HEADER_BYTES].partition(b"\n")[0]
    try:
        header = json.loads(line)
    except (ValueError, RecursionError):
        raise bad_field(param, "starts with a line that is not valid JSON") from None
    if header.get("version") != VERSION:
        raise bad_field(param, f"has the version {header.get('version')!a}, and this server reads {VERSION}")
    if not isinstance(options := header.get("mm_processor_kwargs", {}), dict):
        raise bad_field(param, "has mm_processor_kwargs that are not an object")
    return data[len(line) + 1 :], options
