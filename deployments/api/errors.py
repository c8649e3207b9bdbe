"""Every failure as an HTTP status and OpenAI's error object."""

import logging
from typing import Any

from warmkv.deployments.api.contract import SwapConflictError, UnavailableError
from warmkv.engine.errors import (
    ContextLengthError,
    EngineFailedError,
    OverloadedError,
    RequestError,
    SwapError,
    WeightsChangedError,
)

logger = logging.getLogger(__name__)

MAX_MESSAGE_CHARS = 1000  # some messages quote what the client sent
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers or {}
        self.message, self.param, self.code = message[:MAX_MESSAGE_CHARS], param, code
        kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        self.body: dict[str, Any] = {
            "error": {"message": self.message, "type": kind, "param": param, "code": code}
        }


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextLengthError():
            # Clients look for this code, and shorten their history when they see it.
            return ApiError(400, str(error), param=error.param, code="context_length_exceeded")
        case RequestError():
            return ApiError(400, str(error), param=error.param)
        case OverloadedError():
            return ApiError(429, str(error), code="overloaded", headers={"retry-after": "1"})
        case SwapError():
            return ApiError(400, str(error), param="weights")
        case SwapConflictError():
            return ApiError(409, str(error), code="conflict")
        case UnavailableError() | EngineFailedError() | WeightsChangedError():
            return ApiError(503, str(error), code="unavailable")
    logger.error("A request failed unexpectedly.", exc_info=error)
    return ApiError(500, f"The server failed ({type(error).__name__}). Its log has the cause.")
