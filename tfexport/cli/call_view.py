"""Prints the results of `tfexport call`. Spans get brackets too, since a pipe loses colour."""

import json
from collections.abc import Iterable
from dataclasses import asdict, is_dataclass
from typing import TYPE_CHECKING, Any

from rich.text import Text

from tfexport.cli.terminal import console, end_step, printable, say, say_result

if TYPE_CHECKING:
    from tfexport.client.results import Answer, FilledMasks, Ranked
    from tfexport.client.streaming import Piece

# This many characters of a long context are shown on each side of an answer.
_CONTEXT_CHARACTERS = 200


def to_json(value: Any) -> Any:
    """Turns the named tuples and dataclasses that `Client` returns into dicts."""
    if isinstance(value, list):
        return [to_json(part) for part in value]
    if hasattr(value, "_asdict"):
        return value._asdict()
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else value


def print_rows(method: str, inputs: list[Any], results: list[Any]) -> None:
    """Prints each row's result. `inputs` holds the positional arguments that `method` was given."""
    for index, row in enumerate(results):
        if method == "entities":
            spans = [(x.start, x.end, f"{x.label} {x.score:.2f}") for x in row]
            _highlight(inputs[0][index], spans)
        elif method == "answer":
            _print_answer(inputs[1][index], row)
        elif method == "rerank":
            say(f"{row.score:9.4f}  #{row.index}  {row.document}{_truncation_note(row)}")
        elif method == "fill_mask":
            say(inputs[0][index] + _truncation_note(row), "bold")
            for pieces, probabilities in zip(row.pieces, row.probabilities, strict=True):
                candidates = zip(pieces, probabilities, strict=True)
                say("  " + "  ".join(f"{piece} {p:.3f}" for piece, p in candidates))
        else:
            shown = getattr(row, "completion", row)
            text = shown if isinstance(shown, str) else json.dumps(to_json(row), ensure_ascii=False)
            say_result(text)


def print_stream(pieces: Iterable["Piece"], as_json: bool) -> None:
    for piece in pieces:
        end_step()
        if as_json:
            print(json.dumps({"completion": piece} | vars(piece)), flush=True)
        else:
            say_result(piece, "\n" if piece.finish_reason else "")


def _truncation_note(row: "Ranked | FilledMasks") -> str:
    return "  (cut to the window)" if row.truncated else ""


def _print_answer(context: str, row: "Answer") -> None:
    if not row.answer:
        say(f"No answer ({row.score:.2f})", "yellow")
        return
    start = max(row.start - _CONTEXT_CHARACTERS, 0)
    end = row.end + _CONTEXT_CHARACTERS
    opening = "…" if start > 0 else ""
    closing = "…" if end < len(context) else ""
    shift = len(opening) - start
    span = (row.start + shift, row.end + shift, f"{row.score:.2f}")
    _highlight(opening + context[start:end] + closing, [span])


def _highlight(text: str, spans: Iterable[tuple[int, int, str]]) -> None:
    """Prints `text` with its spans marked. Each has a start, an end and a note to put after it."""
    line = Text()
    position = 0
    for start, end, note in spans:
        line.append(printable(text[position:start]))
        line.append(f"[{printable(text[start:end])}]", "bold reverse")
        line.append(f"({printable(note)})", "cyan")
        position = end
    console().print(line.append(printable(text[position:])))
