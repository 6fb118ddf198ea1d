"""Turns failures into OpenAI's error bodies."""

from typing import Any

from pydantic import ValidationError

from tfexport.errors import InputError, RowError, ServerError, brief
from tfexport.progress import log

# The gateway answers with these statuses for the model server's gRPC codes, and 502 for any other.
_HTTP_STATUS = {
    "UNAVAILABLE": 503,
    "RESOURCE_EXHAUSTED": 429,
    "DEADLINE_EXCEEDED": 504,
    "NOT_FOUND": 503,
}


class ApiError(Exception):
    """A request fails with this HTTP `status`. `param` names the field that is at fault."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = status

    def body(self) -> dict[str, Any]:
        if self.status >= 500:
            kind = "server_error"
        elif self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


def unsupported(param: str, fix: str = "Leave it out.") -> ApiError:
    return ApiError(f"{param} is not supported. {fix}", param, "unsupported_parameter")


def as_api_error(error: Exception) -> ApiError:
    """Returns what the caller is told about `error`.

    A failure behind the gateway is only logged, since its message names addresses and paths.
    """
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ValidationError):
        return _from_validation_error(error)
    if isinstance(error, RowError):
        code = "context_length_exceeded" if error.code == "prompt_too_long" else error.code
        # A message may start with an option's name, whose case must stay.
        return ApiError(f"The model refused this: {error.message.partition(': ')[2]}.", code=code)
    if isinstance(error, InputError):
        return ApiError(str(error))
    if isinstance(error, ServerError):
        log.warning("%s", error)
        message = f"The model's server gave {error.code}. Try again."
        return ApiError(message, code=error.code.lower(), status=_HTTP_STATUS.get(error.code, 502))
    log.warning("%s: %s", type(error).__name__, brief(error))
    return ApiError("The request failed. The gateway's log gives the cause.", status=500)


def _from_validation_error(error: ValidationError) -> ApiError:
    """Reports one problem, of the first field that has any."""
    problems = error.errors(include_input=False)
    first_field = problems[0]["loc"][:1]
    in_first_field = [problem for problem in problems if problem["loc"][:1] == first_field]
    # Of a union's branches, the one that got furthest is the one that was meant.
    deepest = max(in_first_field, key=lambda problem: len(problem["loc"]))
    if deepest["type"] == "extra_forbidden":
        return unsupported(".".join(map(str, deepest["loc"])))
    param = str(deepest["loc"][0]) if deepest["loc"] else None
    return ApiError(f"{param or 'The body'}: {deepest['msg']}.", param, "invalid_value")
