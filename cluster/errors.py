"""How a request fails."""

from typing import Any

_TYPES = {404: "not_found_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class RequestError(Exception):
    """A refused or failed request. `param` names the field at fault, and `status` is the HTTP status."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message, param, status, code)
        self.message, self.param, self.status, self.code = message, param, status, code

    def __str__(self) -> str:
        return self.message

    def body(self) -> dict[str, Any]:
        """OpenAI's error object."""
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def bad_field(param: str, problem: str, code: str | None = None) -> RequestError:
    return RequestError(f"{param}: {problem}", param, code=code)


def unavailable(reason: str) -> RequestError:
    return RequestError(reason, status=503, code="engine_unavailable")


def output_actor_lost(error: BaseException) -> RequestError:
    return unavailable(f"the output actor was lost ({brief(error)})")


def brief(error: BaseException) -> str:
    """What went wrong, without the traceback that Ray puts in an error's text."""
    cause = getattr(error, "cause", None)
    root = cause if isinstance(cause, BaseException) else error
    first_line = str(root).strip().partition("\n")[0]
    return f"{type(root).__name__}: {first_line}" if first_line else type(root).__name__
