"""Tokens' labels as entities, by the rules of Transformers' token-classification pipeline."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Any, Literal, NamedTuple

from tfexport.client.results import in_characters, text_of, trim
from tfexport.client.sender import Sender, is_error
from tfexport.format.manifest_sections import TokenHeadInfo
from tfexport.format.signatures import Tensors

Aggregation = Literal["simple", "first"]
_OUTSIDE = "O"


@dataclass(frozen=True)
class Entity:
    """`text` is `text[start:end]` of the row, and `score` the mean over its tokens or words."""

    label: str
    text: str
    start: int
    end: int
    score: float


class _Token(NamedTuple):
    id: int
    start: int
    end: int
    label: str
    score: float
    window: int


def entities(
    sender: Sender, rows: Sequence[Any], head: TokenHeadInfo, aggregation: Aggregation
) -> list[Any]:
    """`rows` are those of `tag_document`, and `head` is the manifest's `token_head`."""
    sizes: dict[int, int] = {}
    if aggregation == "first" and head.marks_subwords:
        ids = list({id_ for row in rows if not is_error(row) for id_ in trim(row, "token_ids")})
        (pieces,) = sender.strict.each(lambda row: trim(row, "pieces"), "pieces", [ids])
        sizes = {id_: len(text_of(piece)) for id_, piece in zip(ids, pieces, strict=True)}

    def of_row(row: Tensors) -> list[Entity]:
        text, found = text_of(row["text"]), list[Entity]()

        def continues(token: _Token) -> bool:
            if aggregation == "simple" or token.id == head.unknown_id:
                return False
            if head.marks_subwords:
                return sizes[token.id] != token.end - token.start
            return token.start > 0 and " " not in text[token.start - 1 : token.start + 1]

        windows = [list(own) for _, own in groupby(_tokens(row, head), lambda x: x.window)]
        for first, *others in windows:
            words = [first]
            for token in others:
                words.append(words.pop()._replace(end=token.end) if continues(token) else token)
            found += (entity for entity in _grouped(text, words) if entity.label != _OUTSIDE)
        return _merged(found) if len(windows) > 1 else found

    return [row if is_error(row) else of_row(row) for row in rows]


def _tokens(row: Tensors, head: TokenHeadInfo) -> Iterator[_Token]:
    start, end = (in_characters(row["text"], trim(row, name)) for name in ("start", "end"))
    labels = [head.labels[id_] for id_ in trim(row, "label_id")]
    ids, scores, windows = (trim(row, name) for name in ("token_ids", "probability", "window"))
    return map(_Token, ids, start, end, labels, scores, windows)


def _kind(word: _Token) -> str:
    return word.label[2:] if word.label.startswith(("B-", "I-")) else word.label


def _grouped(text: str, words: Sequence[_Token]) -> Iterator[Entity]:
    """Neighbours of one kind join, unless the second says that it begins an entity."""
    groups: list[list[_Token]] = []
    for word in words:
        if not groups or word.label.startswith("B-") or _kind(word) != _kind(groups[-1][-1]):
            groups.append([])
        groups[-1].append(word)
    for group in groups:
        start, end, label = group[0].start, group[-1].end, group[0].label.split("-", 1)[-1]
        yield Entity(label, text[start:end], start, end, fmean(word.score for word in group))


def _merged(found: Sequence[Entity]) -> list[Entity]:
    """Where windows overlap, the longer entity stays, and of two alike the likelier."""
    kept: list[Entity] = []
    for entity in sorted(found, key=lambda x: x.start):
        if kept and entity.start < kept[-1].end:
            entity = max(kept.pop(), entity, key=lambda x: (x.end - x.start, x.score))
        kept.append(entity)
    return kept
