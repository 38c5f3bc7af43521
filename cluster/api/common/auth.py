"""Authentication by API key."""

import hashlib
import hmac
import os

from seriatim.cluster.config.settings import Settings
from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.runtime.log import logger

KEY_VARIABLES = ("SERIATIM_API_KEY", "VLLM_API_KEY")


def key_variable() -> str | None:
    """The one that gives the key, when the settings have none."""
    return next((name for name in KEY_VARIABLES if os.environ.get(name, "").strip()), None)


class ApiKeys:
    """The keys that the server accepts.

    Digests are compared, and all of them, so the time tells nothing of a key or its length.
    """

    def __init__(self, settings: Settings) -> None:
        keys = [os.fsencode(key.get_secret_value()) for key in settings.api_key]
        if not keys and (name := key_variable()):
            keys = [os.fsencode(os.environ[name].strip())]
        for name in KEY_VARIABLES:
            if not keys and name in os.environ:
                logger.warning("%s is empty, so no API key is required", name)
        self._digests = [hashlib.sha256(key).digest() for key in keys]

    def __len__(self) -> int:
        return len(set(self._digests))

    def tenant_of(self, authorization: bytes, api_key: bytes = b"") -> str:
        """A name for the key that is the same on every replica. It raises unless a key is one of ours.

        The arguments are the headers Authorization and X-Api-Key. Anthropic's clients may send both.
        """
        if not self._digests:
            return ""
        scheme, _, token = authorization.strip().partition(b" ")
        given = ([token] if scheme.lower() == b"bearer" else []) + ([api_key] if api_key.strip() else [])
        if not given:
            problem = (
                "this server needs an API key, in the header Authorization: Bearer KEY or X-Api-Key: KEY"
            )
            raise RequestError(problem, status=401, code="invalid_api_key")
        for key in given:
            digest = hashlib.sha256(key.strip()).digest()
            if sum(hmac.compare_digest(digest, each) for each in self._digests):
                return hashlib.sha256(b"tenant" + digest).hexdigest()[:16]
        raise RequestError("the API key is wrong", status=401, code="invalid_api_key")
