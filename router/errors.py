"""Failures as OpenAI's API reports them."""

from typing import Any

from protocol.errors import KvferryError

_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class ApiError(KvferryError):
    """An error that the client is shown, with its HTTP status."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def body(self) -> dict[str, Any]:
        general = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES.get(self.status, general)
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def invalid(field: str, problem: str, code: str | None = None) -> ApiError:
    return ApiError(400, f"{field}: {problem}", param=field, code=code)


def no_worker_ready(waited_s: float) -> ApiError:
    message = f"no worker was ready for {waited_s:g} s; /v1/cluster shows their states"
    return ApiError(503, message, code="unavailable")


def shutting_down() -> ApiError:
    return ApiError(503, "the router is shutting down", code="unavailable")


def internal_error() -> ApiError:
    return ApiError(500, "the router failed; its log has the cause, under this X-Request-Id")
