"""These are the methods of `Client` that combine several requests, or choose among signatures."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from tfexport.client import arguments
from tfexport.client.chat import ChatPrompter, turn_stops
from tfexport.client.model import PinnedModel
from tfexport.client.results import (
    Alignment,
    Classification,
    Generation,
    GroupScores,
    Ranked,
    Score,
    plain,
)
from tfexport.client.sender import Sender, is_error
from tfexport.client.spelling import Speller
from tfexport.client.streaming import Piece
from tfexport.errors import InputError
from tfexport.format.chat_template import Message
from tfexport.format.manifest import Manifest
from tfexport.format.manifest_sections import ClassifierInfo, PredictorInfo
from tfexport.format.reranking import scorer
from tfexport.format.signatures import SIGNATURES, tensors_of

# No argument of a chat template can have one of these names.
_GENERATION_OPTIONS = (*SIGNATURES["generate"].options, "stop_strings")


def generate(sender: Sender, signature: str, rows: Any, options: Mapping[str, Any]) -> list[Any]:
    """Calls `generate` or `generate_ids`, or its `_until` form for several stop strings a row."""
    rows = arguments.listed(rows, "texts" if signature == "generate" else "lists of ids")
    inputs = dict(options)
    if "stop_strings" not in inputs:
        return sender.each(Generation.of, signature, rows, **inputs)
    stops = arguments.stop_lists(inputs.pop("stop", ""), inputs.pop("stop_strings"), len(rows))
    # An export may have only the signature for one stop string.
    if max(map(len, stops), default=0) <= 1:
        inputs["stop"] = [row_stops[0] if row_stops else "" for row_stops in stops]
        return sender.each(Generation.of, signature, rows, **inputs)
    return sender.each(Generation.of, f"{signature}_until", rows, stop=stops, **inputs)


def chat(
    sender: Sender, manifest: Manifest, conversations: Any, options: dict[str, Any]
) -> list[Any]:
    """Returns the assistant's next turn in each conversation."""
    prompter = ChatPrompter(sender, manifest)
    prompts = prompter.prompts(conversations, prompter.take_arguments(options, _GENERATION_OPTIONS))
    stop, stop_strings = options.pop("stop", ""), options.pop("stop_strings", [])
    turn_ends = turn_stops(manifest)
    options["stop_strings"] = [
        stops + turn_ends for stops in arguments.stop_lists(stop, stop_strings, len(prompts))
    ]
    # A prompt that failed goes as an empty one, so that options with one value a row still fit.
    rows: list[Any] = [[] if is_error(ids) else ids for ids in prompts]
    speller, replies = Speller(sender, manifest), list[Any]()
    for ids, reply in zip(prompts, generate(sender, "generate_ids", rows, options), strict=True):
        if not is_error(reply):
            reply = replace(reply, completion=speller.as_reply(reply.completion, reply.token_ids))
        replies.append(ids if is_error(ids) else reply)
    return replies


def stream(
    model: PinnedModel, prompt: str | Sequence[int] | Sequence[Message], options: dict[str, Any]
) -> Iterator[Piece]:
    """Returns the pieces of one completion, without those that bring nothing new."""
    streamer = model.streamer
    if isinstance(prompt, str | bytes):
        pieces = streamer.pieces(streamer.prompt_ids(prompt), options, "live")
    else:
        items = arguments.listed(prompt, "messages or ids")
        if all(isinstance(item, Integral) for item in items):
            pieces = streamer.pieces(arguments.id_lists([items])[0], options, "live")
        else:
            template_arguments = model.prompter.take_arguments(options, _GENERATION_OPTIONS)
            ids = model.prompter.prompt(items, template_arguments)
            pieces = streamer.reply(ids, options, "live")
    return (piece for piece in pieces if piece or piece.token_ids or piece.finish_reason)


def score_groups(student: Sender, teacher: Sender, texts: Iterable[str]) -> list[Any]:
    """Returns both models' log-probabilities of each text, by the student's `align` groups."""
    rows = arguments.texts(texts)
    alignments = student.each(Alignment.of, "align", rows)
    scores = [sender.each(Score.of, "score", rows) for sender in (student, teacher)]
    results: list[Any] = []
    for index, (text, groups, ours, theirs) in enumerate(
        zip(rows, alignments, *scores, strict=True)
    ):
        if error := next(filter(is_error, (groups, ours, theirs)), None):
            results.append(error)
            continue
        if (groups.student_ids, groups.teacher_ids) != (ours.token_ids, theirs.token_ids):
            raise InputError(
                f"Row {index}: {teacher.target} does not tokenize as the teacher in "
                f"{student.target} does. Export the student with --teacher and --teacher-match "
                "set to the teacher's source and match."
            )
        results.append(GroupScores.of(text, groups, ours, theirs))
    return results


def rerank(
    sender: Sender, classifier: ClassifierInfo, query: str, documents: Any, top_n: int | None
) -> list[Any]:
    """Returns the best `top_n` documents, and after them the errors of any that failed."""
    documents, score = arguments.texts(documents), scorer(classifier)
    queries = arguments.texts([query]) * len(documents)
    rows = sender.each(Classification.of, "classify_pair", queries, text_pair=documents)
    ranked = [
        Ranked(index, score(row.logits[0]), documents[index], row.truncated)
        for index, row in enumerate(rows)
        if not is_error(row)
    ]
    return [*sorted(ranked, key=lambda row: -row.score)[:top_n], *filter(is_error, rows)]


def predict(
    sender: Sender, predictor: PredictorInfo, texts: Any, inputs: Mapping[str, Any]
) -> list[Any]:
    """Returns the outputs of a Keras model, whose inputs only the manifest knows."""
    rows, specs = arguments.texts(texts), predictor.signature_inputs
    columns = arguments.model_inputs(specs, inputs, len(rows)) | {"text": rows}
    widest = max(math.prod(output.shape) for output in predictor.outputs.values())
    dtypes = {name: output.dtype for name, output in predictor.outputs.items()}
    dtypes["truncated"] = "bool"
    return sender.send(
        lambda row: {name: plain(row[name], dtype) for name, dtype in dtypes.items()},
        "predict",
        [max(len(row), widest) for row in rows],
        lambda part: tensors_of(specs, {name: column[part] for name, column in columns.items()}),
    )
