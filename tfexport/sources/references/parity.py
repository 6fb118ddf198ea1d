"""Compares token ids with a reference's, and reduces a difference to its shortest text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from tfexport.errors import VerificationError
from tfexport.format import payloads
from tfexport.format.payloads import Tensors
from tfexport.sources.references.pipelines import Encode

# The most that a request's rows times its longest text may come to.
_BATCH_CHARACTERS = 200_000
# How much of a value an error message quotes.
_EXCERPT_CHARACTERS = 240


class Served(Protocol):
    """Calls an export, in a child process or on a live server."""

    def call(self, signature: str, tensors: Tensors) -> Tensors:
        """Returns the signature's outputs by name, as TF-Serving would."""


def ask(served: Served, signature: str, rows: Sequence[Any], **options: Any) -> Tensors:
    """Calls a signature on rows that should all succeed, and returns its outputs, `[rows, ...]`."""
    reply = served.call(signature, payloads.request(signature, rows, **options))
    for row, error in zip(rows, reply["error"], strict=True):
        if error:
            raise VerificationError(f"{signature} refused {excerpt(row)}: {error.decode()}")
    return reply


def batches(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    """Yields the texts in batches that each fit one request."""
    lengths = [len(text) for text in texts]
    return (texts[part] for part in payloads.batches(lengths, area=_BATCH_CHARACTERS))


def served_encoder(
    served: Served,
    signature: str = "tokenize",
    side: str = "",
    requests: Callable[[Sequence[str]], Iterable[Sequence[str]]] = batches,
) -> Encode:
    """Returns a function that tokenizes texts with one of an export's signatures.

    `side` is the prefix of the outputs to read, such as `teacher`. `requests` batches the texts.
    """
    ids_name, length_name = (f"{side}_ids", f"{side}_length") if side else ("token_ids", "length")

    def encode(texts: Sequence[str]) -> list[list[int]]:
        replies = (ask(served, signature, batch) for batch in requests(texts))
        return [
            row
            for reply in replies
            for row in payloads.trimmed(reply[ids_name], reply[length_name])
        ]

    return encode


def differing(texts: Sequence[str], first: Sequence[Any], second: Sequence[Any]) -> list[int]:
    """Returns the indices where two lists of answers differ, that of the shortest text first."""
    wrong = [i for i, (a, b) in enumerate(zip(first, second, strict=True)) if a != b]
    return sorted(wrong, key=lambda i: len(texts[i]))


def check_ids(
    encode: Encode,
    texts: Sequence[str],
    wanted: Sequence[list[int]],
    reference: Encode | None,
    what: str = "The export",
) -> None:
    """Raises `VerificationError` unless `encode` gives the `wanted` ids for `texts`.

    With a `reference`, the text that the error quotes is shrunk first.
    """
    got = encode(texts)
    if not (wrong := differing(texts, got, wanted)):
        return
    shortest = wrong[0]
    text, export_ids, reference_ids = texts[shortest], got[shortest], wanted[shortest]
    # Shorten only a difference that shows alone, and with a reference that still agrees.
    if reference and reference([text]) == [reference_ids] and encode([text]) != [reference_ids]:
        text = shrink(text, lambda part: encode([part]) != reference([part]))
        (export_ids,) = encode([text])
        (reference_ids,) = reference([text])
    raise VerificationError(
        f"{what} differs from its reference on {len(wrong):,} of {len(texts):,} texts. "
        "The shortest failing text:\n"
        + comparison(text, export=export_ids, reference=reference_ids)
    )


def shrink(text: str, fails: Callable[[str], bool], tries: int = 300) -> str:
    """Drops ever smaller chunks of `text` while it still fails, and returns the rest."""
    chunk_size = len(text)
    while chunk_size and tries:
        chunk_size = (chunk_size + 1) // 2
        start = 0
        while start < len(text):
            tries -= 1
            if not tries:
                return text
            shorter = text[:start] + text[start + chunk_size :]
            if fails(shorter):
                text = shorter
            else:
                start += chunk_size
        if chunk_size == 1:
            break
    return text


def excerpt(value: Any) -> str:
    """Returns the `repr` of `value`, cut short enough for a message."""
    shown = repr(value)
    return shown if len(shown) <= _EXCERPT_CHARACTERS else f"{shown[:_EXCERPT_CHARACTERS]}…"


def comparison(text: Any, **answers: Any) -> str:
    """Returns a text and each of its `answers` on labelled lines, for a message."""
    rows = {"text": text} | answers
    return "\n".join(f"  {label + ':':<11}{excerpt(value)}" for label, value in rows.items())


def require(signature: str, text: Any, got: Any, wanted: Any) -> None:
    """Raises `VerificationError` unless a signature's answer for `text` is the wanted one."""
    if got != wanted:
        raise VerificationError(
            f"{signature} differs from its reference:\n"
            f"{comparison(text, export=got, reference=wanted)}"
        )
