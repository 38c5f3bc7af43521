"""The errors with which a request fails."""

from typing import Any

RETRY_AFTER_S = 1
CLIENT_LEFT = "client_left"  # The code of an error that nobody is there to read.
# OpenAI's clients send a request again after any 5xx, unless they are told not to.
_NOT_WORTH_RETRYING = ("request_fails_engines", "too_many_failovers", "deadline_exceeded")


class RequestError(Exception):
    """A refused or failed request. `param` names the field at fault, and `status` is the HTTP status."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message, param, status, code)
        self.message = message
        self.param = param
        self.status = status
        self.code = code

    def __str__(self) -> str:
        return self.message

    @property
    def headers(self) -> dict[str, str]:
        if self.code in _NOT_WORTH_RETRYING:
            return {"X-Should-Retry": "false"}
        if self.status in (429, 503):
            return {"Retry-After": str(RETRY_AFTER_S)}
        return {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}

    def body(self) -> dict[str, Any]:
        """OpenAI's error object."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


def bad_field(param: str, problem: str, code: str = "invalid_value") -> RequestError:
    return RequestError(f"{param}: {problem}", param, code=code)


def unfit_adapter(name: str, problem: str) -> RequestError:
    return RequestError(f"the adapter {name!r} cannot be used: {problem}", "model", code="invalid_adapter")


def unavailable(reason: str) -> RequestError:
    return RequestError(reason, status=503, code="engine_unavailable")


def overloaded(reason: str) -> RequestError:
    return RequestError(f"{reason}; try again later", status=429, code="rate_limit_exceeded")


def shutting_down() -> RequestError:
    return unavailable("the server is shutting down")


def inconsistent(reason: str) -> RequestError:
    return RequestError(
        f"the engine's output is inconsistent: {reason}", status=500, code="integrity_failure"
    )


def brief(error: BaseException) -> str:
    """What went wrong, without the traceback that Ray puts in an error's text."""
    cause = getattr(error, "cause", None)
    root = cause if isinstance(cause, BaseException) else error
    first_line = str(root).strip().partition("\n")[0]
    return f"{type(root).__name__}: {first_line}" if first_line else type(root).__name__
