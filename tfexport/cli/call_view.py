"""Prints what `tfexport call` got. Spans are marked with brackets too, which a pipe keeps."""

import json
from collections.abc import Iterable
from dataclasses import asdict, is_dataclass
from typing import Any

from rich.text import Text

from tfexport.cli.terminal import console, end_step, printable, say, say_result

# The characters of a long context that are shown on each side of an answer.
_AROUND = 200


def plain(value: Any) -> Any:
    if isinstance(value, list):
        return [plain(part) for part in value]
    if hasattr(value, "_asdict"):
        return value._asdict()
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


def print_rows(method: str, inputs: list[Any], results: list[Any]) -> None:
    for index, row in enumerate(results):
        if method == "entities":
            _highlight(
                inputs[0][index], ((x.start, x.end, f"{x.label} {x.score:.2f}") for x in row)
            )
        elif method == "answer":
            _answer(inputs[1][index], row)
        elif method == "rerank":
            say(f"{row.score:9.4f}  #{row.index}  {row.document}{_cut(row)}")
        elif method == "fill_mask":
            say(inputs[0][index] + _cut(row), "bold")
            for pieces, chances in zip(row.pieces, row.probabilities, strict=True):
                say("  " + "  ".join(f"{a} {b:.3f}" for a, b in zip(pieces, chances, strict=True)))
        else:
            shown = getattr(row, "completion", row)
            text = shown if isinstance(shown, str) else json.dumps(plain(row), ensure_ascii=False)
            say_result(text)


def print_stream(pieces: Iterable[Any], as_json: bool) -> None:
    for piece in pieces:
        end_step()
        if as_json:
            print(json.dumps({"completion": piece} | vars(piece)), flush=True)
        else:
            say_result(piece, "\n" if piece.finish_reason else "")


def _cut(row: Any) -> str:
    return "  (cut to the window)" * row.truncated


def _answer(context: str, row: Any) -> None:
    if not row.answer:
        say(f"No answer ({row.score:.2f})", "yellow")
        return
    start, end = max(row.start - _AROUND, 0), row.end + _AROUND
    opening, closing = "…" * (start > 0), "…" * (end < len(context))
    span = (x - start + len(opening) for x in (row.start, row.end))
    _highlight(opening + context[start:end] + closing, [(*span, f"{row.score:.2f}")])


def _highlight(text: str, spans: Iterable[tuple[Any, ...]]) -> None:
    line, done = Text(), 0
    for start, end, note in spans:
        line.append(printable(text[done:start]))
        line.append(f"[{printable(text[start:end])}]", "bold reverse")
        line.append(f"({printable(note)})", "cyan")
        done = end
    console().print(line.append(printable(text[done:])))
