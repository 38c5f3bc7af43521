"""Errors as Anthropic's clients expect them."""

from seriatim.cluster.protocol.errors import RequestError
from seriatim.cluster.protocol.json_text import Json

PATH = "/v1/messages"
_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


def anthropic_error(error: RequestError) -> Json:
    """`param` and `code` are those of the other routes."""
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    details = {"type": kind, "message": error.message, "param": error.param, "code": error.code}
    return {"type": "error", "error": details}
