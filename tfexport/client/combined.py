"""These are the methods of `Client` that combine several requests, or choose among signatures."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from tfexport.client import arguments
from tfexport.client.chat import ChatPrompter, end_of_turn_stops
from tfexport.client.model import PinnedModel
from tfexport.client.results import (
    Alignment,
    Classification,
    Generation,
    GroupScores,
    Ranked,
    Score,
    to_python,
)
from tfexport.client.sender import Failure, Sender, is_error
from tfexport.client.streaming import Piece
from tfexport.client.token_decoder import TokenDecoder
from tfexport.errors import InputError
from tfexport.format.chat_template import Message
from tfexport.format.manifest import Manifest
from tfexport.format.manifest_sections import ClassifierInfo, PredictorInfo
from tfexport.format.payloads import tensors_of
from tfexport.format.reranking import scorer
from tfexport.format.signatures import SIGNATURES

# No argument of a chat template can have one of these names.
_GENERATION_OPTIONS = (*SIGNATURES["generate"].options, "stop_strings")


def generate(
    sender: Sender[Failure], signature: str, rows: Any, options: Mapping[str, Any]
) -> list[Generation | Failure]:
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
    sender: Sender[Failure], manifest: Manifest, conversations: Any, options: dict[str, Any]
) -> list[Generation | Failure]:
    """Returns the assistant's next turn in each conversation."""
    prompter = ChatPrompter(sender, manifest)
    prompts = prompter.prompts(conversations, prompter.take_arguments(options, _GENERATION_OPTIONS))
    stop, stop_strings = options.pop("stop", ""), options.pop("stop_strings", [])
    turn_ends = end_of_turn_stops(manifest)
    options["stop_strings"] = [
        stops + turn_ends for stops in arguments.stop_lists(stop, stop_strings, len(prompts))
    ]
    # A prompt that failed goes as an empty one, so that options with one value a row still fit.
    rows: list[Any] = [[] if is_error(ids) else ids for ids in prompts]
    token_decoder = TokenDecoder(sender, manifest)
    replies: list[Generation | Failure] = []
    for ids, reply in zip(prompts, generate(sender, "generate_ids", rows, options), strict=True):
        if isinstance(reply, Generation):
            reply = replace(
                reply, completion=token_decoder.as_reply(reply.completion, reply.token_ids)
            )
        replies.append(reply if isinstance(ids, list) else ids)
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


def score_groups(
    student: Sender[Failure], teacher: Sender[Failure], texts: Iterable[str]
) -> list[GroupScores | Failure]:
    """Returns both models' log-probabilities of each text, by the student's `align` groups."""
    rows = arguments.texts(texts)
    alignments = student.each(Alignment.of, "align", rows)
    student_scores = student.each(Score.of, "score", rows)
    teacher_scores = teacher.each(Score.of, "score", rows)
    results: list[GroupScores | Failure] = []
    for index, (text, groups, student_score, teacher_score) in enumerate(
        zip(rows, alignments, student_scores, teacher_scores, strict=True)
    ):
        # A row that failed anywhere gets the first of its errors.
        if not isinstance(groups, Alignment):
            results.append(groups)
        elif not isinstance(student_score, Score):
            results.append(student_score)
        elif not isinstance(teacher_score, Score):
            results.append(teacher_score)
        elif (
            groups.student_ids != student_score.token_ids
            or groups.teacher_ids != teacher_score.token_ids
        ):
            raise InputError(
                f"Row {index}: {teacher.target} does not tokenize as the teacher in "
                f"{student.target} does. Export the student with --teacher and --teacher-match "
                "set to the teacher's source and match."
            )
        else:
            results.append(GroupScores.of(text, groups, student_score, teacher_score))
    return results


def rerank(
    sender: Sender[Failure],
    classifier: ClassifierInfo,
    query: str,
    documents: Any,
    top_n: int | None,
) -> list[Ranked | Failure]:
    """Returns the best `top_n` documents, and after them the errors of any that failed."""
    documents = arguments.texts(documents)
    score_of = scorer(classifier)
    queries = arguments.texts([query]) * len(documents)
    rows = sender.each(Classification.of, "classify_pair", queries, text_pair=documents)
    ranked: list[Ranked] = []
    errors: list[Failure] = []
    for index, row in enumerate(rows):
        if isinstance(row, Classification):
            ranked.append(Ranked(index, score_of(row.logits[0]), documents[index], row.truncated))
        else:
            errors.append(row)
    ranked.sort(key=lambda result: -result.score)
    return [*ranked[:top_n], *errors]


def predict(
    sender: Sender[Failure], predictor: PredictorInfo, texts: Any, inputs: Mapping[str, Any]
) -> list[dict[str, Any] | Failure]:
    """Returns the outputs of a Keras model, whose inputs only the manifest knows."""
    rows = arguments.texts(texts)
    specs = predictor.signature_inputs
    columns = arguments.model_inputs(specs, inputs, len(rows)) | {"text": rows}
    largest_output = max(math.prod(output.shape) for output in predictor.outputs.values())
    dtypes = {name: output.dtype for name, output in predictor.outputs.items()}
    dtypes["truncated"] = "bool"
    return sender.send(
        lambda row: {name: to_python(row[name], dtype) for name, dtype in dtypes.items()},
        "predict",
        [max(len(row), largest_output) for row in rows],
        lambda batch: tensors_of(specs, {name: column[batch] for name, column in columns.items()}),
    )
