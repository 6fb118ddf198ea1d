"""A document as overlapping windows of tokens, each with its place in the text."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.shared.pooled_states import TextEncoder
from tfexport.exporting.signatures.shared.row_errors import Errors
from tfexport.ops import utf8
from tfexport.ops.batching.columns import take_rows
from tfexport.ops.ragged import (
    gather_runs,
    lengths_of,
    positions,
    row_of,
    spans,
    splits_of,
    to_bytes,
)
from tfexport.sources.references.expected import Answers
from tfexport.sources.references.models import Features, features
from tfexport.tokenizer.framing import Templated, TokenRows
from tfexport.tokenizer.input_template import FIRST, SECOND
from tfexport.tokenizer.pipeline import flattened
from tfexport.tokenizer.text import Tokens

# In the place of an overlap, this asks for one window alone.
CUT = -1
_DOCUMENTS = ("Ada Lovelace met Zoë in 東京 🤦.", "The ferry to Oslo leaves at seven.")
_CHECKED_OVERLAP = 2


class Windows(NamedTuple):
    # The documents' tokens, with the offsets that Transformers gives, and which were cut.
    tokens: Tokens
    truncated: tf.Tensor
    # Each token's start, if it opens a window.
    opening: tf.Tensor
    # Where each document's windows start.
    splits: tf.Tensor
    # For each window: its first token in `tokens`, how many it has, and where they start in its
    # row of `framed`.
    first: tf.Tensor
    size: tf.Tensor
    offset: tf.Tensor
    framed: TokenRows

    def edges(self, first: tf.Tensor, last: tf.Tensor, opens: tf.Tensor) -> tuple[Any, Any]:
        """The bytes of spans of tokens. The place after the last token is an empty span."""
        opening, start, end = (tf.pad(x, [[0, 1]]) for x in (self.opening, *self.tokens[2:]))
        return tf.where(opens, *take_rows((opening, start), first)), tf.gather(end, last)


def checked_overlap(errors: Errors, overlap: tf.Tensor) -> tf.Tensor:
    errors.add(overlap < 0, "invalid_option", "overlap must be 0 or more")
    return overlap


def windows_of(
    plan: ExportPlan,
    errors: Errors,
    document: tf.Tensor,
    overlap: tf.Tensor,
    question: tf.Tensor | None = None,
    has_token_outputs: bool = False,
) -> Windows:
    """A `question` opens each window."""
    encoder = plan.shared(TextEncoder)
    template, document = encoder.template, errors.checked_text(document)
    tokens, opening = _in_characters(plan, document, plan.tokenizer.encode(document))
    encoder.check_ids(errors, tokens.ids, tokens.splits)
    length, asked = lengths_of(tokens.splits), []
    room = tf.fill([errors.rows], template.room(1 if question is None else 2))
    if question is not None:
        asked = [plan.tokenizer.ids(errors.checked_text(question))]
        encoder.check_ids(errors, *asked[0])
        size = lengths_of(asked[0][1])
        errors.add(
            (size > room // 2) & (size + length > room),
            "question_too_long",
            "the question takes more than half of the window, and the context does not fit",
        )
        room = tf.maximum(room - size, 1)

    # With more overlap than this, a short request could ask for any amount of work.
    step = room - tf.clip_by_value(overlap, 0, room // 2)
    is_cut, more = (overlap == CUT) & (length > room), tf.maximum(length - room, 0)
    count = tf.where(is_cut, 1, 1 + (more + step - 1) // step)
    total = tf.where(is_cut, room, length + (count - 1) * (room - step))
    errors.check_model_tokens(total + count * (template.length - room))
    if has_token_outputs:
        errors.check_width(total)

    splits = splits_of(errors.clear(count))
    row = row_of(splits)
    skipped = (tf.range(tf.size(row)) - tf.gather(splits, row)) * tf.gather(step, row)
    if template.truncation_side == "left":
        skipped += tf.gather(tf.where(is_cut, more, 0), row)
    first = tf.gather(tokens.splits, row) + skipped
    size = tf.minimum(tf.gather(length, row) - skipped, tf.gather(room, row))
    own = tf.gather(tokens.ids, spans(first, first + size)), splits_of(size)
    framed = Templated(template, [*(gather_runs(ids, rows, row) for ids, rows in asked), own])
    offset, rows = framed.offset_of(SECOND if asked else FIRST), framed.rows(size > 0)
    return Windows(tokens, is_cut & errors.ok, opening, splits, first, size, offset, rows)


def _in_characters(plan: ExportPlan, text: tf.Tensor, tokens: Tokens) -> tuple[Tokens, tf.Tensor]:
    """As in Transformers, a token covers all of each character that it has a part of."""
    data, sizes = to_bytes(tf.strings.reduce_join(text)), tf.strings.length(text)
    row = row_of(tokens.splits)
    base, size = tf.gather(splits_of(sizes), row), tf.gather(sizes, row)
    is_lead = tf.concat([utf8.is_lead(data), [True]], 0)
    start = opening = _previous(is_lead, base + tokens.start)
    end = _next(is_lead, base + tf.minimum(tf.maximum(tokens.end, tokens.start + 1), size))

    processors = flattened(plan.bundle.tokenizer.whole.config["post_processor"], "processors")
    if trimming := next((part for part in processors if part.get("trim_offsets")), None):
        is_solid = tf.not_equal(data, ord(" "))
        trimmed = tf.minimum(_next(tf.concat([is_solid, [True]], 0), start), end)
        # `tokenizers` takes one space that opens a window for the one that it adds.
        is_kept = (trimmed == start + 1) & bool(trimming.get("add_prefix_space"))
        opening = tf.where(is_kept, start, trimmed)
        start = tf.where(start == base, opening, trimmed)
        end = tf.maximum(_previous(tf.concat([[True], is_solid], 0), end), start)
    return tokens._replace(start=start - base, end=end - base), opening - base


def _next(mask: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    """The first place from `at` on where `mask` holds."""
    return tf.gather(positions(mask), tf.gather(splits_of(tf.cast(mask, tf.int32)), at))


def _previous(mask: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    """The last place up to `at` where `mask` holds."""
    return tf.gather(positions(mask), tf.gather(tf.cumsum(tf.cast(mask, tf.int32)), at) - 1)


class ReferenceWindow(NamedTuple):
    row: Features
    # For each token of the document: its place in the row, and its start and end in bytes.
    places: list[int]
    spans: list[tuple[int, int]]


def reference_cases(
    plan: ExportPlan, signature: str, *question: str
) -> Iterator[tuple[str, Answers, list[ReferenceWindow]]]:
    """For `signature` and its form for documents: the start of each answer, and its windows."""
    encoder, tokenizer = plan.shared(TextEncoder), plan.bundle.tokenizer
    room = encoder.template.room(1 + len(question))
    if sum(map(len, tokenizer.reference(question))) > room // 2:
        question = ("",)
    asked = sum(map(len, tokenizer.reference(question)))
    overlap = min(_CHECKED_OVERLAP, (room - asked) // 2)
    longest = plan.long_texts(room - asked)
    others = [text for text in (*longest, *plan.sample) if tokenizer.reference([text])[0]]
    # A text that overflows is checked in windows alone, since a whole window takes long.
    cases = [(signature, CUT, text) for text in (*_DOCUMENTS, *others)]
    for text in (_DOCUMENTS[0], *encoder.overflowing()):
        cases.append((f"{signature}_document", overlap, text))
    for name, overlap, text in cases:
        texts = *question, text
        windows = _reference_windows(plan, overlap, *texts)
        if all(window.row["token_ids"].max() < encoder.entries for window in windows):
            case = encoder.case(texts) | {"overlap": overlap}
            yield name, case | {"truncated": case["truncated"] and overlap == CUT}, windows


def _backend(plan: ExportPlan) -> Any:
    return plan.bundle.tokenizer.pipeline.tokenizer()


def _reference_windows(plan: ExportPlan, overlap: int, *texts: str) -> list[ReferenceWindow]:
    """As Transformers' tokenizer cuts the last of `texts`."""
    template, backend = plan.bundle.model_template, plan.shared(_backend)
    strategy = "only_second" if len(texts) == 2 else "longest_first"
    side = template.truncation_side if overlap == CUT else "right"
    backend.enable_truncation(
        template.length, stride=max(overlap, 0), strategy=strategy, direction=side
    )
    whole, found = backend.encode(*texts), []
    has_segments = any(slot.segment for slot in template.pair)
    for window in [whole, *(() if overlap == CUT else whole.overflowing)]:
        marks = zip(window.sequence_ids, window.special_tokens_mask, strict=True)
        places = [
            i for i, (text, added) in enumerate(marks) if text == len(texts) - 1 and not added
        ]
        edges = (window.offsets[place] for place in places)
        sizes = [(len(texts[-1][:a].encode()), len(texts[-1][:b].encode())) for a, b in edges]
        segments = [segment * has_segments for segment in window.type_ids]
        found.append(ReferenceWindow(features(window.ids, segment_ids=segments), places, sizes))
    return found
