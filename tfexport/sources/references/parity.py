"""Compares token ids with a reference's, and reduces a difference to its shortest text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol

from tfexport.errors import VerificationError
from tfexport.format import signatures as contract
from tfexport.format.signatures import Tensors
from tfexport.sources.references.pipelines import Encode


class Served(Protocol):
    """An export that can be called: in a child process, or on a live server."""

    def call(self, signature: str, tensors: Tensors) -> Tensors: ...


def ask(served: Served, signature: str, rows: Sequence[Any], **options: Any) -> Tensors:
    """Call a signature on rows that should all succeed."""
    reply = served.call(signature, contract.request(signature, rows, **options))
    for row, error in zip(rows, reply["error"], strict=True):
        if error:
            raise VerificationError(f"{signature} refused {excerpt(row)}: {error.decode()}")
    return reply


def batches(texts: Sequence[str]) -> Iterator[Sequence[str]]:
    return (texts[part] for part in contract.batches([len(t) for t in texts], area=200_000))


def served_encoder(
    served: Served,
    signature: str = "tokenize",
    side: str = "",
    requests: Callable[[Sequence[str]], Iterable[Sequence[str]]] = batches,
) -> Encode:
    ids, length = (f"{side}_ids", f"{side}_length") if side else ("token_ids", "length")

    def encode(texts: Sequence[str]) -> list[list[int]]:
        replies = (ask(served, signature, batch) for batch in requests(texts))
        return [row for reply in replies for row in contract.trimmed(reply[ids], reply[length])]

    return encode


def differing(texts: Sequence[str], a: Sequence[Any], b: Sequence[Any]) -> list[int]:
    """Indices where two lists of answers differ, shortest text first."""
    wrong = [i for i, (x, y) in enumerate(zip(a, b, strict=True)) if x != y]
    return sorted(wrong, key=lambda i: len(texts[i]))


def check_ids(
    encode: Encode,
    texts: Sequence[str],
    wanted: Sequence[list[int]],
    reference: Encode | None,
    what: str = "The export",
) -> None:
    got = encode(texts)
    if not (wrong := differing(texts, got, wanted)):
        return
    text, ours, theirs = texts[wrong[0]], got[wrong[0]], wanted[wrong[0]]
    # Shorten only a difference that shows alone, and with a reference that still agrees.
    if reference and reference([text]) == [theirs] != encode([text]):
        text = shrink(text, lambda part: encode([part]) != reference([part]))
        (ours,), (theirs,) = encode([text]), reference([text])
    raise VerificationError(
        f"{what} differs from its reference on {len(wrong):,} of {len(texts):,} texts. "
        f"The shortest failing text:\n{comparison(text, export=ours, reference=theirs)}"
    )


def shrink(text: str, fails: Callable[[str], bool], tries: int = 300) -> str:
    """Drop ever smaller chunks for as long as the text still fails."""
    size = len(text)
    while (size := (size + 1) // 2) and tries:
        start = 0
        while start < len(text) and (tries := tries - 1):
            shorter = text[:start] + text[start + size :]
            text, start = (shorter, start) if fails(shorter) else (text, start + size)
        if size == 1:
            break
    return text


def excerpt(value: Any) -> str:
    shown = repr(value)
    return shown if len(shown) <= 240 else f"{shown[:240]}…"


def comparison(text: Any, **answers: Any) -> str:
    rows = {"text": text} | answers
    return "\n".join(f"  {label + ':':<11}{excerpt(value)}" for label, value in rows.items())


def require(signature: str, text: Any, got: Any, wanted: Any) -> None:
    if got != wanted:
        raise VerificationError(
            f"{signature} differs from its reference:\n"
            f"{comparison(text, export=got, reference=wanted)}"
        )
