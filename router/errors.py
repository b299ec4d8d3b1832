"""Failures as the client hears of them."""

from typing import Any

from protocol.errors import KvferryError

CONTEXT_EXCEEDED = "context_length_exceeded"
NO_THREADS = "thread_unsupported_request"
_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class ApiError(KvferryError):
    """An error that the client is shown, with its HTTP status."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        retry_after_s: int = 1,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.retry_after_s = retry_after_s  # A 429 or a 503 asks the client to wait this long.

    def body(self) -> dict[str, Any]:
        """Return the error in OpenAI's shape."""
        general = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, general)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}

    def anthropic_body(self, request_id: str) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        error: dict[str, Any] = {"type": kind, "message": str(self)}
        if self.code == NO_THREADS:
            error["details"] = {"error_code": self.code}
        return {"type": "error", "error": error, "request_id": request_id}


def invalid(field: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{field}: {problem}", param=field, code=code)


def prompt_too_long(field: str, max_model_len: int, tokens: int | str) -> ApiError:
    """Agents compact their conversation on this error, and some know it only by these words."""
    problem = (
        f"prompt is too long: {tokens} tokens > {max_model_len - 1} maximum; "
        f"this model's maximum context length is {max_model_len} tokens, with the answer"
    )
    return invalid(field, problem, CONTEXT_EXCEEDED)


def no_worker_ready(waited_s: float) -> ApiError:
    message = f"no worker was ready for {waited_s:g} s; /v1/cluster shows their states"
    return ApiError(503, message, code="unavailable")


def shutting_down() -> ApiError:
    return ApiError(503, "the router is shutting down", code="unavailable")


def wrong_key(kind: str = "API") -> ApiError:
    return ApiError(401, f"the {kind} key is missing or wrong", code="invalid_api_key")


def slow_reader() -> ApiError:
    return ApiError(408, "the client reads too slowly", code="slow_reader")


def internal_error() -> ApiError:
    return ApiError(500, "the router failed; its log has the cause, under this X-Request-Id")
