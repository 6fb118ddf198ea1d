"""Groups tokens' labels into entities, as Transformers' token-classification pipeline does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from statistics import fmean
from typing import Literal, NamedTuple

from tfexport.client.results import text_of, to_character_offsets, trim
from tfexport.client.sender import Failure, Sender
from tfexport.format.manifest_sections import TokenHeadInfo
from tfexport.format.payloads import Tensors

Aggregation = Literal["simple", "first"]
_OUTSIDE = "O"


@dataclass(frozen=True)
class Entity:
    """This is an entity that covers the characters from `start` to `end` of a text.

    `text` is those characters, and `score` is the mean over its tokens or words.
    """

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
    sender: Sender[Failure],
    rows: Sequence[Tensors | Failure],
    head: TokenHeadInfo,
    aggregation: Aggregation,
) -> list[list[Entity] | Failure]:
    """Returns the entities in each row of `tag_document`, whose outputs are `[tokens]`."""
    piece_lengths: dict[int, int] = {}
    if aggregation == "first" and head.marks_subwords:
        valid_rows = [row for row in rows if isinstance(row, dict)]
        ids = list({id_ for row in valid_rows for id_ in trim(row, "token_ids")})
        (pieces,) = sender.strict.each(lambda row: trim(row, "pieces"), "pieces", [ids])
        piece_lengths = {id_: len(text_of(piece)) for id_, piece in zip(ids, pieces, strict=True)}

    def continues_word(token: _Token, text: str) -> bool:
        if aggregation == "simple" or token.id == head.unknown_id:
            return False
        if head.marks_subwords:
            # A mark such as `##` makes a piece longer than the text that it covers.
            return piece_lengths[token.id] != token.end - token.start
        return token.start > 0 and " " not in text[token.start - 1 : token.start + 1]

    def entities_of(row: Tensors) -> list[Entity]:
        text = text_of(row["text"])
        windows = [list(tokens) for _, tokens in groupby(_tokens(row, head), lambda x: x.window)]
        row_entities: list[Entity] = []
        for first, *others in windows:
            # A word has the label and the score of its first token.
            words = [first]
            for token in others:
                if continues_word(token, text):
                    words[-1] = words[-1]._replace(end=token.end)
                else:
                    words.append(token)
            row_entities += [x for x in _group_words(text, words) if x.label != _OUTSIDE]
        return _resolve_overlaps(row_entities) if len(windows) > 1 else row_entities

    return [entities_of(row) if isinstance(row, dict) else row for row in rows]


def _tokens(row: Tensors, head: TokenHeadInfo) -> Iterator[_Token]:
    """Returns the tokens of a row whose outputs are `[tokens]`, with offsets in characters."""
    start, end = (to_character_offsets(row["text"], trim(row, name)) for name in ("start", "end"))
    labels = [head.labels[id_] for id_ in trim(row, "label_id")]
    ids, scores, windows = (trim(row, name) for name in ("token_ids", "probability", "window"))
    return map(_Token, ids, start, end, labels, scores, windows)


def _entity_type(word: _Token) -> str:
    return word.label[2:] if word.label.startswith(("B-", "I-")) else word.label


def _group_words(text: str, words: Sequence[_Token]) -> Iterator[Entity]:
    """Joins neighbouring words of one type into an entity, unless the second has a `B-` label."""
    groups: list[list[_Token]] = []
    for word in words:
        if (
            not groups
            or word.label.startswith("B-")
            or _entity_type(word) != _entity_type(groups[-1][-1])
        ):
            groups.append([])
        groups[-1].append(word)
    for group in groups:
        start, end = group[0].start, group[-1].end
        label = group[0].label.split("-", 1)[-1]
        yield Entity(label, text[start:end], start, end, fmean(word.score for word in group))


def _resolve_overlaps(candidates: Sequence[Entity]) -> list[Entity]:
    """Keeps the longer of two entities that overlap, or the likelier if they are equally long."""
    kept: list[Entity] = []
    for entity in sorted(candidates, key=lambda x: x.start):
        if kept and entity.start < kept[-1].end:
            entity = max(kept.pop(), entity, key=lambda x: (x.end - x.start, x.score))
        kept.append(entity)
    return kept
