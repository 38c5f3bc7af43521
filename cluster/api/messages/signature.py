"""The signatures of thinking blocks. They prove nothing: a client may write any thinking that it likes."""

import base64
import hashlib

_CARRIER = b"seriatim:1:"  # The format's name and version, before the thinking itself.


def signature_of(thinking: str, is_shown: bool) -> str:
    """Thinking that a reply does not show travels in its signature, so that the next turn has it back."""
    data = hashlib.sha256(thinking.encode()).digest() if is_shown else _CARRIER + thinking.encode()
    return base64.b64encode(data).decode()


def thinking_in(signature: str) -> str:
    """Empty for a signature that carries none, such as another server's."""
    try:
        data = base64.b64decode(signature, validate=True)
        return data.removeprefix(_CARRIER).decode() if data.startswith(_CARRIER) else ""
    except ValueError:
        return ""
