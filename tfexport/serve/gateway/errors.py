"""Failures as OpenAI's error bodies."""

from typing import Any

from pydantic import ValidationError

from tfexport.errors import InputError, RowError, ServerError, brief
from tfexport.progress import log

_STATUS = {
    "UNAVAILABLE": 503,
    "RESOURCE_EXHAUSTED": 429,
    "DEADLINE_EXCEEDED": 504,
    "NOT_FOUND": 503,
}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.message, self.param, self.code, self.status = message, param, code, status

    def body(self) -> dict[str, Any]:
        kind = "rate_limit_error" if self.status == 429 else "invalid_request_error"
        kind = "server_error" if self.status >= 500 else kind
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


def unsupported(param: str, fix: str = "Leave it out.") -> ApiError:
    return ApiError(f"{param} is not supported. {fix}", param, "unsupported_parameter")


def as_api_error(error: Exception) -> ApiError:
    """What goes wrong behind the gateway is logged, since its message names addresses and paths."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        # Of a union's branches, the one that got furthest is the one that was meant.
        found = error.errors(include_input=False)
        first = max(
            (x for x in found if x["loc"][:1] == found[0]["loc"][:1]), key=lambda x: len(x["loc"])
        )
        param = str(first["loc"][0]) if first["loc"] else None
        if first["type"] == "extra_forbidden":
            return unsupported(".".join(map(str, first["loc"])))
        return ApiError(f"{param or 'The body'}: {first['msg']}.", param, "invalid_value")
    if isinstance(error, RowError):
        code = "context_length_exceeded" if error.code == "prompt_too_long" else error.code
        # A message may start with an option's name, whose case must stay.
        return ApiError(f"The model refused this: {error.message.partition(': ')[2]}.", code=code)
    if isinstance(error, InputError):
        return ApiError(str(error))
    log.warning(
        "%s", error if isinstance(error, ServerError) else f"{type(error).__name__}: {brief(error)}"
    )
    if isinstance(error, ServerError):
        message = f"The model's server gave {error.code}. Try again."
        return ApiError(message, code=error.code.lower(), status=_STATUS.get(error.code, 502))
    return ApiError("The request failed. The gateway's log gives the cause.", status=500)
