"""Splits documents into overlapping windows of tokens, each with its place in the text."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.shared.row_errors import RowErrors
from tfexport.exporting.signatures.shared.text_encoder import TextEncoder
from tfexport.ops import utf8
from tfexport.ops.batching.columns import take_rows
from tfexport.ops.ragged import (
    gather_ragged,
    lengths_of,
    positions,
    row_of,
    spans,
    splits_of,
    to_bytes,
)
from tfexport.sources.references.expected import Answers
from tfexport.sources.references.models import Features, features
from tfexport.tokenizer.framing import FramedTexts, TokenRows
from tfexport.tokenizer.input_template import FIRST, SECOND
from tfexport.tokenizer.pipeline import flatten_sequence
from tfexport.tokenizer.text import Tokens

# In the place of an overlap, this asks for one window alone, with the text cut to fit.
SINGLE_WINDOW = -1
# The checks use these documents, and windows that overlap by this many tokens.
_DOCUMENTS = ("Ada Lovelace met Zoë in 東京 🤦.", "The ferry to Oslo leaves at seven.")
_CHECKED_OVERLAP = 2


class Windows(NamedTuple):
    """Holds the windows of all the documents of a request, in order."""

    # The documents' tokens, with the offsets that Transformers gives.
    tokens: Tokens
    # Whether each document was cut, `[rows]`.
    truncated: tf.Tensor
    # The byte at which each token starts if it is the first of a window, `[tokens]`.
    opening: tf.Tensor
    # Where each document's windows start, `[rows + 1]`.
    splits: tf.Tensor
    # The index in `tokens` of each window's first token, `[windows]`.
    first: tf.Tensor
    # How many of its document's tokens each window has, `[windows]`.
    size: tf.Tensor
    # Where those tokens start in the window's row of `framed`, `[windows]`.
    offset: tf.Tensor
    # The model's input: a row for each window, with the special tokens and any question.
    framed: TokenRows

    def edges(
        self, first: tf.Tensor, last: tf.Tensor, opens: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the bytes at which spans of tokens start and end, each `[spans]`.

        `first` and `last` index `tokens`, and `opens` tells whether `first` opens its window. All
        are `[spans]`. The index after the last token gives an empty span.
        """
        offsets = self.opening, self.tokens.start, self.tokens.end
        opening, start, end = (tf.pad(column, [[0, 1]]) for column in offsets)
        return tf.where(opens, *take_rows((opening, start), first)), tf.gather(end, last)


def checked_overlap(errors: RowErrors, overlap: tf.Tensor) -> tf.Tensor:
    """Returns a caller's `overlap` `[rows]`, after failing the rows where it is negative."""
    errors.add(overlap < 0, "invalid_option", "overlap must be 0 or more")
    return overlap


def windows_of(
    plan: ExportPlan,
    errors: RowErrors,
    document: tf.Tensor,
    overlap: tf.Tensor,
    question: tf.Tensor | None = None,
    has_token_outputs: bool = False,
) -> Windows:
    """Splits each `document` into windows that share `overlap` tokens, or into a `SINGLE_WINDOW`.

    `document`, `overlap` and `question` are `[rows]`. A `question` opens each window of its row,
    and a bad row gets no window. `has_token_outputs` says that the reply has a value for each token
    of each window, whose number must then fit an output.
    """
    encoder = plan.shared(TextEncoder)
    template = encoder.template
    document = errors.checked_text(document)
    tokens, opening = _character_offsets(plan, document, plan.tokenizer.encode(document))
    encoder.check_ids(errors, tokens.ids, tokens.splits)
    length = lengths_of(tokens.splits)
    # This holds the ids and the splits of the questions, or nothing.
    questions = []
    room = tf.fill([errors.rows], template.room(1 if question is None else 2))
    if question is not None:
        questions = [plan.tokenizer.ids(errors.checked_text(question))]
        encoder.check_ids(errors, *questions[0])
        question_length = lengths_of(questions[0][1])
        errors.add(
            (question_length > room // 2) & (question_length + length > room),
            "question_too_long",
            "the question takes more than half of the window, and the context does not fit",
        )
        room = tf.maximum(room - question_length, 1)

    # With more overlap than this, a short request could ask for any amount of work.
    step = room - tf.clip_by_value(overlap, 0, room // 2)
    is_cut = (overlap == SINGLE_WINDOW) & (length > room)
    excess = tf.maximum(length - room, 0)
    num_windows = tf.where(is_cut, 1, 1 + (excess + step - 1) // step)
    total_tokens = tf.where(is_cut, room, length + (num_windows - 1) * (room - step))
    errors.check_model_tokens(total_tokens + num_windows * (template.length - room))
    if has_token_outputs:
        errors.check_width(total_tokens)

    splits = splits_of(errors.clear(num_windows))
    row = row_of(splits)
    skipped = (tf.range(tf.size(row)) - tf.gather(splits, row)) * tf.gather(step, row)
    if template.truncation_side == "left":
        skipped += tf.gather(tf.where(is_cut, excess, 0), row)
    first = tf.gather(tokens.splits, row) + skipped
    size = tf.minimum(tf.gather(length, row) - skipped, tf.gather(room, row))
    window_tokens = tf.gather(tokens.ids, spans(first, first + size)), splits_of(size)
    window_questions = [gather_ragged(ids, id_splits, row) for ids, id_splits in questions]
    framed = FramedTexts(template, [*window_questions, window_tokens])
    offset = framed.offset_of(SECOND if questions else FIRST)
    rows = framed.rows(size > 0)
    return Windows(tokens, is_cut & errors.ok, opening, splits, first, size, offset, rows)


def _character_offsets(
    plan: ExportPlan, text: tf.Tensor, tokens: Tokens
) -> tuple[Tokens, tf.Tensor]:
    """Gives the tokens of `text` `[rows]` the offsets that Transformers does, but in bytes.

    A token covers all of each character that it has a part of, less any spaces that the
    post-processor trims. The second result is each token's start if it opens a window, `[tokens]`.
    """
    data, sizes = to_bytes(tf.strings.reduce_join(text)), tf.strings.length(text)
    row = row_of(tokens.splits)
    row_start, row_size = tf.gather(splits_of(sizes), row), tf.gather(sizes, row)
    is_lead = tf.concat([utf8.is_lead(data), [True]], 0)
    start = opening = _previous(is_lead, row_start + tokens.start)
    end = _next(is_lead, row_start + tf.minimum(tf.maximum(tokens.end, tokens.start + 1), row_size))

    processors = flatten_sequence(
        plan.bundle.tokenizer.full_pipeline.config["post_processor"], "processors"
    )
    if trimming := next((part for part in processors if part.get("trim_offsets")), None):
        is_not_space = tf.not_equal(data, ord(" "))
        trimmed = tf.minimum(_next(tf.concat([is_not_space, [True]], 0), start), end)
        # `tokenizers` takes one space that opens a window for the one that it adds.
        keeps_space = (trimmed == start + 1) & bool(trimming.get("add_prefix_space"))
        opening = tf.where(keeps_space, start, trimmed)
        start = tf.where(start == row_start, opening, trimmed)
        end = tf.maximum(_previous(tf.concat([[True], is_not_space], 0), end), start)
    return tokens._replace(start=start - row_start, end=end - row_start), opening - row_start


def _next(mask: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    """Returns, for each of `at` `[tokens]`, the first index from it on where `mask` holds."""
    return tf.gather(positions(mask), tf.gather(splits_of(tf.cast(mask, tf.int32)), at))


def _previous(mask: tf.Tensor, at: tf.Tensor) -> tf.Tensor:
    """Returns, for each of `at` `[tokens]`, the last index up to it where `mask` holds."""
    return tf.gather(positions(mask), tf.gather(tf.cumsum(tf.cast(mask, tf.int32)), at) - 1)


class ReferenceWindow(NamedTuple):
    """This is one window as the reference tokenizer cuts it."""

    row: Features
    # The index in `row` of each of the document's tokens.
    places: list[int]
    # The bytes of the document at which each of those tokens starts and ends.
    spans: list[tuple[int, int]]


def reference_cases(
    plan: ExportPlan, signature: str, *question: str
) -> Iterator[tuple[str, Answers, list[ReferenceWindow]]]:
    """Yields the cases to check for `signature` and for its form for documents.

    Each is the name of the signature, the start of the stored answer, and the reference's windows.
    """
    encoder, tokenizer = plan.shared(TextEncoder), plan.bundle.tokenizer
    room = encoder.template.room(1 + len(question))
    if sum(map(len, tokenizer.reference(question))) > room // 2:
        question = ("",)
    question_length = sum(map(len, tokenizer.reference(question)))
    overlap = min(_CHECKED_OVERLAP, (room - question_length) // 2)
    long_texts = plan.long_texts(room - question_length)
    others = [text for text in (*long_texts, *plan.sample) if tokenizer.reference([text])[0]]
    # A text that overflows is checked in windows alone, since a whole window takes long.
    cases = [(signature, SINGLE_WINDOW, text) for text in (*_DOCUMENTS, *others)]
    for text in (_DOCUMENTS[0], *encoder.overflowing()):
        cases.append((f"{signature}_document", overlap, text))
    for name, overlap, text in cases:
        texts = *question, text
        windows = _reference_windows(plan, overlap, *texts)
        if all(window.row["token_ids"].max() < encoder.vocab_size for window in windows):
            case = encoder.case(texts) | {"overlap": overlap}
            yield (
                name,
                case | {"truncated": case["truncated"] and overlap == SINGLE_WINDOW},
                windows,
            )


def _tokenizers_backend(plan: ExportPlan) -> Any:
    """Returns a `tokenizers.Tokenizer` of the plan's pipeline."""
    return plan.bundle.tokenizer.pipeline.tokenizer()


def _reference_windows(plan: ExportPlan, overlap: int, *texts: str) -> list[ReferenceWindow]:
    """Returns the windows into which Transformers' tokenizer cuts the last of `texts`."""
    template = plan.bundle.model_template
    backend = plan.shared(_tokenizers_backend)
    strategy = "only_second" if len(texts) == 2 else "longest_first"
    side = template.truncation_side if overlap == SINGLE_WINDOW else "right"
    backend.enable_truncation(
        template.length, stride=max(overlap, 0), strategy=strategy, direction=side
    )
    encodings = [backend.encode(*texts)]
    if overlap != SINGLE_WINDOW:
        encodings += encodings[0].overflowing
    document = texts[-1]
    has_segments = any(slot.segment for slot in template.pair)
    windows = []
    for encoding in encodings:
        marks = zip(encoding.sequence_ids, encoding.special_tokens_mask, strict=True)
        places = [
            place
            for place, (sequence, is_special) in enumerate(marks)
            if sequence == len(texts) - 1 and not is_special
        ]
        character_spans = (encoding.offsets[place] for place in places)
        byte_spans = [
            (len(document[:start].encode()), len(document[:end].encode()))
            for start, end in character_spans
        ]
        segments = encoding.type_ids if has_segments else [0] * len(encoding.type_ids)
        row = features(encoding.ids, segment_ids=segments)
        windows.append(ReferenceWindow(row, places, byte_spans))
    return windows
