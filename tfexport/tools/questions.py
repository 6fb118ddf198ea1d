"""What `compare` asks of each signature, and how it measures the two answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tfexport.client.api import Client
from tfexport.client.results import Answer, Generation, Tags
from tfexport.client.sender import is_error
from tfexport.format.signatures import listed_inputs, request
from tfexport.sources.references.samples import sample_rows
from tfexport.tools import gaps
from tfexport.tools.gaps import Gap

# These are enough to show another decoder, and few enough for a whole dataset.
_NEW_TOKENS = 16


@dataclass
class Rows:
    """These are the inputs for one batch of texts. Both sides get the same, made by side A."""

    texts: list[str]
    client: Client

    @cached_property
    def ids(self) -> list[list[int]]:
        """A text that cannot be tokenized gets an id that every signature refuses."""
        return [[-1] if is_error(ids) else ids for ids in self.client.tokenize(self.texts)]

    @cached_property
    def aligned_ids(self) -> tuple[list[list[int]], list[list[int]]]:
        rows = self.client.align(self.texts)
        sides = "student_ids", "teacher_ids"
        student, teacher = ([getattr(row, side, [-1]) for row in rows] for side in sides)
        return student, teacher

    @property
    def next_texts(self) -> list[str]:
        return self.texts[1:] + self.texts[:1]

    @property
    def questions(self) -> list[str]:
        return [f"What about {' '.join(text[:40].split()[:4])}?" for text in self.texts]

    @cached_property
    def masked(self) -> list[str]:
        mask = self.client.info()["token_head"]["mask_token"]
        return [text if mask in text else f"{mask} {text}" for text in self.texts]

    @cached_property
    def model_inputs(self) -> dict[str, list[Any]]:
        """A dataset gives texts alone, so the other inputs of `predict` are seeded values."""
        predictor = self.client.info()["predictor"]
        inputs = listed_inputs(predictor)
        rows = sample_rows(inputs, self.texts, predictor.get("examples", {}))
        columns = {name: [row[name] for row in rows] for name in inputs}
        return (
            columns if "text" in predictor.get("examples", {}) else columns | {"text": self.texts}
        )


def _predict(client: Client, rows: Rows) -> Sequence[Any]:
    inputs = dict(rows.model_inputs)
    return client.predict(inputs.pop("text"), **inputs)


def _until(signature: str) -> Callable[[Client, Rows], Sequence[Any]]:
    def ask(client: Client, rows: Rows) -> Sequence[Any]:
        given = rows.ids if "ids" in signature else rows.texts
        options = {"max_new_tokens": _NEW_TOKENS, "stop": [[".", "\n"]] * len(given)}
        return client._sender.each(Generation.of, signature, given, **options)

    return ask


ASK: dict[str, Callable[[Client, Rows], Sequence[Any]]] = {
    "tokenize": lambda client, rows: client.tokenize(rows.texts),
    "tokenize_plain": lambda client, rows: client.tokenize_plain(rows.texts),
    "offsets": lambda client, rows: client.offsets(rows.texts),
    "preprocess": lambda client, rows: client.preprocess(rows.texts),
    "detokenize": lambda client, rows: client.detokenize_bytes(rows.ids),
    "pieces": lambda client, rows: client.pieces(rows.ids),
    "align": lambda client, rows: client.align(rows.texts),
    "align_ids": lambda client, rows: client.align_ids(*rows.aligned_ids),
    "generate": lambda client, rows: client.generate(rows.texts, max_new_tokens=_NEW_TOKENS),
    "generate_ids": lambda client, rows: client.generate_ids(rows.ids, max_new_tokens=_NEW_TOKENS),
    "generate_until": _until("generate_until"),
    "generate_ids_until": _until("generate_ids_until"),
    "score": lambda client, rows: client.score(rows.texts),
    "score_ids": lambda client, rows: client.score_ids(rows.ids),
    "top_logprobs": lambda client, rows: client.top_logprobs(rows.ids, k=1),
    "embed": lambda client, rows: client.embed(rows.texts),
    "inspect": lambda client, rows: client.inspect(rows.texts),
    "neighbours": lambda client, rows: client.neighbours([ids[:4] for ids in rows.ids]),
    "encode": lambda client, rows: client.encode(rows.texts),
    "classify": lambda client, rows: client.classify(rows.texts),
    "classify_pair": lambda client, rows: client.classify_pair(rows.texts, rows.next_texts),
    "tag": lambda client, rows: client.tag(rows.texts),
    "tag_document": lambda client, rows: client._sender.each(
        _tags, "tag_document", rows.texts, overlap=0
    ),
    "answer": lambda client, rows: client._sender.each(
        Answer.of, "answer", rows.questions, text_pair=rows.texts
    ),
    "answer_document": lambda client, rows: client.answer(rows.questions, rows.texts, overlap=0),
    "fill_mask": lambda client, rows: client.fill_mask(rows.masked),
    "predict": _predict,
}


def ask_default(client: Client, rows: Rows, task: str) -> Sequence[Any]:
    """Calls `serving_default`, whose inputs depend on the `task` that it does."""
    if task == "answer":
        questions, sizes = rows.questions, list(map(len, rows.texts))
        return client._sender.send(
            Answer.of,
            "serving_default",
            sizes,
            lambda part: request("answer", questions[part], text_pair=rows.texts[part]),
        )
    if task == "predict":
        return _predict(client, rows)
    return client.serving_default(rows.masked if task == "fill_mask" else rows.texts)


def _tags(row: Any) -> Tags:
    return Tags.of({"truncated": False} | row)


class Question(NamedTuple):
    """`threshold` names a field of `Thresholds`."""

    signature: str
    threshold: str
    gap: Callable[[Any, Any], Gap | None]
    # Whether it runs what another signature has run on every text, so that one batch is enough.
    is_variant: bool = False


# The keys are the names of the measures.
QUESTIONS = {
    "ids": Question("tokenize", "ids", gaps.in_ids),
    "labels": Question("classify", "labels", gaps.in_labels),
    "probabilities": Question("classify", "outputs", gaps.in_probabilities),
    "pair labels": Question("classify_pair", "labels", gaps.in_labels),
    "pair scores": Question("classify_pair", "outputs", gaps.in_probabilities),
    "embeddings": Question("embed", "embeddings", gaps.in_embeddings),
    "encode": Question("encode", "embeddings", gaps.by_cosine),
    "tags": Question("tag", "labels", gaps.in_tags),
    "answers": Question("answer_document", "labels", gaps.in_spans),
    "answer scores": Question(
        "answer_document", "outputs", lambda a, b: gaps.in_values(a.score, b.score)
    ),
    "masks": Question("fill_mask", "labels", gaps.in_masks),
    "mask scores": Question(
        "fill_mask", "outputs", lambda a, b: gaps.in_values(a.probabilities, b.probabilities)
    ),
    "completions": Question("generate", "completions", gaps.in_completions),
    "logprobs": Question("score", "logprobs", gaps.in_logprobs),
    "outputs": Question("predict", "outputs", gaps.in_outputs),
} | {
    signature: Question(signature, threshold, gap, is_variant=True)
    for signatures, threshold, gap in (
        (["tokenize_plain"], "ids", gaps.in_ids),
        (
            ["offsets", "preprocess", "detokenize", "pieces", "align", "align_ids"],
            "ids",
            gaps.in_anything,
        ),
        (
            ["generate_ids", "generate_until", "generate_ids_until"],
            "completions",
            gaps.in_completions,
        ),
        (["score_ids", "top_logprobs"], "logprobs", gaps.in_logprobs),
        (["inspect"], "embeddings", gaps.in_states),
        (["neighbours"], "embeddings", lambda a, b: gaps.in_values(a.similarity, b.similarity)),
        (["tag_document"], "labels", gaps.in_tags),
        (["answer"], "labels", gaps.in_spans),
    )
    for signature in signatures
}


def default_question(task_a: str, task_b: str) -> Question:
    """Returns the question for `serving_default`, which does these tasks on the two sides."""
    if task_a != task_b:
        return Question("serving_default", "ids", lambda *_: Gap(1, task_a, task_b), True)
    if task_a == "encode":
        return Question("serving_default", "embeddings", gaps.in_embeddings, True)
    *_, last = (question for question in QUESTIONS.values() if question.signature == task_a)
    return last._replace(signature="serving_default", is_variant=True)
