"""These are the methods of `Client` that combine several requests, or choose among signatures."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

from tfexport.client import arguments, constrained, generation
from tfexport.client.chat import ChatPrompter, end_of_turn_stops
from tfexport.client.generation import RowOptions
from tfexport.client.grammars import pop_grammar
from tfexport.client.model import Model, PinnedModel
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
from tfexport.errors import InputError, RowError
from tfexport.format.chat_template import Message
from tfexport.format.manifest_sections import ClassifierInfo, PredictorInfo
from tfexport.format.payloads import tensors_of
from tfexport.format.reranking import scorer

# This returns the model, held to the version that answers now.
Pin = Callable[[], PinnedModel]


def generate(
    sender: Sender[Failure],
    model: Model,
    pin: Pin,
    signature: str,
    rows: Any,
    options: Mapping[str, Any],
) -> list[Generation | Failure]:
    """Continues texts for the `signature` "generate", or lists of ids for "generate_ids"."""
    rows = arguments.texts(rows) if signature == "generate" else arguments.id_lists(rows)
    options = dict(options)
    grammar = pop_grammar(options)
    by_row = generation.options_by_row(options, len(rows))
    if grammar:
        return _constrained(sender, pin(), grammar, rows, by_row)
    return generation.send(sender, model.signatures(), signature, rows, by_row)


def _constrained(
    sender: Sender[Failure],
    model: PinnedModel,
    grammar: str,
    rows: Sequence[Any],
    options: Sequence[RowOptions],
) -> list[Generation | Failure]:
    """Continues each text or list of ids under `grammar`."""
    streamer = model.streamer
    results: dict[int, Generation | RowError] = {}
    for start in range(0, len(rows), constrained.MAX_ROWS):
        running = {}
        for index, row in enumerate(rows[start : start + constrained.MAX_ROWS], start):
            try:
                prompt = row if isinstance(row, list) else streamer.prompt_ids(row)
                running[index] = streamer.constrained_row(prompt, options[index], grammar)
            except RowError as error:
                results[index] = error
        for _ in constrained.steps(model.sender().lenient, list(running.values())):
            pass
        for index, done in running.items():
            text = b"".join(streamer.token_decoder.bytes_of(done.ids)).decode(errors="replace")
            reason = done.finish_reason or "error"
            results[index] = done.error or Generation(text, done.ids, len(done.prompt), reason)
    return [
        result if isinstance(result, Generation) else sender.failed(index, result.message)
        for index, result in sorted(results.items())
    ]


def chat(
    sender: Sender[Failure], model: Model, pin: Pin, conversations: Any, options: dict[str, Any]
) -> list[Generation | Failure]:
    """Returns the assistant's next turn in each conversation."""
    manifest = model.manifest()
    prompter = ChatPrompter(sender, manifest)
    template_arguments = prompter.take_arguments(options, generation.KEYWORDS)
    prompts = prompter.prompts(conversations, template_arguments)
    grammar = pop_grammar(options)
    by_row = generation.options_by_row(options, len(prompts))
    # A prompt that failed goes as an empty one, so that options with one value a row still fit.
    rows: list[Any] = [[] if is_error(ids) else ids for ids in prompts]
    if grammar:
        generated = _constrained(sender, pin(), grammar, rows, by_row)
    else:
        turn_ends = end_of_turn_stops(manifest)
        by_row = [x | {"stop": x["stop"] + turn_ends} for x in by_row]
        generated = generation.send(sender, manifest.signatures, "generate_ids", rows, by_row)
    keeps_space = grammar or template_arguments.get("continue_final_message")
    token_decoder = TokenDecoder(sender, manifest)
    replies: list[Generation | Failure] = []
    for ids, reply in zip(prompts, generated, strict=True):
        if isinstance(reply, Generation) and not keeps_space:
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
        pieces = streamer.pieces_of_text(prompt, options, "live")
    else:
        items = arguments.listed(prompt, "messages or ids")
        if all(isinstance(item, Integral) for item in items):
            pieces = streamer.pieces(arguments.id_lists([items])[0], options, "live")
        else:
            template_arguments = model.prompter.take_arguments(options, generation.KEYWORDS)
            ids = model.prompter.prompt(items, template_arguments)
            continues = bool(template_arguments.get("continue_final_message"))
            pieces = streamer.reply(ids, options, "live", continues)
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
