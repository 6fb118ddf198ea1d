"""These are the exceptions that tfexport raises. Each message names the cause and the fix."""

from typing import Any

from tfexport.version import VERSION

_MAX_QUOTED_CHARACTERS = 300


class TfexportError(Exception):
    """The work or a check failed.

    `reason` and `fix` are whole sentences, and the message is both. An error that another part of
    tfexport may catch gives its `fix` apart, so that the catcher can quote the reason and offer a
    fix of its own.
    """

    exit_code = 1

    def __init__(self, reason: str, fix: str = "") -> None:
        super().__init__(reason, fix)
        self.reason, self.fix = reason, fix

    def __str__(self) -> str:
        return f"{self.reason} {self.fix}" if self.fix else self.reason

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors cross processes, and subclasses take other arguments than `args` holds.
        return _unpickle_error, (type(self), self.args), vars(self)


def _unpickle_error(cls: type[TfexportError], args: tuple[Any, ...]) -> TfexportError:
    error = cls.__new__(cls)
    error.args = args
    return error


class InputError(TfexportError, ValueError):
    """An argument, a source or a file cannot be used."""

    exit_code = 2


class UnsupportedError(InputError):
    """The source is valid, but tfexport cannot reproduce it exactly."""


class UnservableHeadError(UnsupportedError):
    """A model has a head that tfexport cannot serve. `cause` is a clause that says why."""

    def __init__(self, model: str, cause: str, fix: str = "") -> None:
        super().__init__(
            f"The head of this {model} cannot be served, since {cause}.",
            f"{fix} Use --backbone-only to export the backbone without it, or --tokenizer-only for "
            "the tokenizer alone.".lstrip(),
        )
        self.cause = cause


class TooOldError(InputError):
    """An export holds a `feature` that only a newer tfexport can check."""

    def __init__(self, feature: str) -> None:
        super().__init__(
            f"This tfexport {VERSION} is too old to verify the export, which has {feature}. The "
            "export is not damaged.",
            "Upgrade tfexport.",
        )


class VerificationError(TfexportError):
    """An export differs from its reference, or would not run on a stock TF-Serving."""


class ServerError(TfexportError):
    """A server could not be reached, or refused a request. `code` is gRPC's name for the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code, self.message = code, message


class RowError(InputError):
    """The model refused one row.

    `row` is its index, and `message` its `error` output, which starts with the stable `code`.
    """

    def __init__(self, row: int, message: str) -> None:
        super().__init__(f"Row {row}: {message}")
        self.row = row
        self.message = message
        self.code = message.partition(":")[0]


def brief(error: BaseException | str) -> str:
    """Returns another library's exception as one line, fit to quote in a message of ours."""
    lines = [line.strip() for line in str(error).strip().splitlines()]
    if not lines:
        return type(error).__name__
    # A first line that ends in a colon says nothing without those that follow it.
    return (" ".join(lines) if lines[0].endswith(":") else lines[0])[:_MAX_QUOTED_CHARACTERS]
