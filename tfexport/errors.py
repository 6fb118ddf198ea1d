"""The exceptions that tfexport raises on purpose. Each message names the cause and the fix."""

from tfexport.version import VERSION


class TfexportError(Exception):
    """The work or a check failed."""

    exit_code = 1


class InputError(TfexportError, ValueError):
    """An argument, a source or a file cannot be used."""

    exit_code = 2


class UnsupportedError(InputError):
    """The source is valid, but tfexport cannot reproduce it exactly."""


class UnservableHeadError(UnsupportedError):
    """A model has a head that tfexport cannot serve. `reason` is a clause that says why."""

    def __init__(self, model: str, reason: str) -> None:
        super().__init__(model, reason)

    def __str__(self) -> str:
        return (
            "The head of this {} cannot be served, since {}. Use --backbone-only to export the "
            "backbone without it, or --tokenizer-only for the tokenizer alone.".format(*self.args)
        )


class TooOldError(InputError):
    """An export holds something that only a newer tfexport can check."""

    def __str__(self) -> str:
        return (
            f"This tfexport {VERSION} is too old to verify the export, which has {self.args[0]}. "
            "The export is not damaged. Upgrade tfexport."
        )


class VerificationError(TfexportError):
    """An export differs from its reference, or would not run on a stock TF-Serving."""


class ServerError(TfexportError):
    """A server could not be reached, or refused a request. `code` is gRPC's name for the cause."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code, self.message = code, message

    def __str__(self) -> str:
        return self.message


class RowError(InputError):
    """The model refused one row. `row` is its index, and `code` the error's stable code."""

    def __init__(self, row: int, error: str) -> None:
        super().__init__(row, error)
        self.row, self.code = row, error.partition(":")[0]

    def __str__(self) -> str:
        return "Row {}: {}".format(*self.args)


def brief(error: BaseException) -> str:
    """Another library's exception as one line, fit to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
