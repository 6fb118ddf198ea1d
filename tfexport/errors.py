"""The exceptions that tfexport raises on purpose. Each message names the cause and the fix."""


class TfexportError(Exception):
    """The work or a check failed."""

    exit_code = 1


class InputError(TfexportError, ValueError):
    """An argument, a source or a file cannot be used."""

    exit_code = 2


class UnsupportedError(InputError):
    """The source is valid, but tfexport cannot reproduce it exactly."""


class VerificationError(TfexportError):
    """An export differs from its reference, or would not run on a stock TF-Serving."""


def brief(error: BaseException) -> str:
    """Another library's exception as one line, fit to quote in a message of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
