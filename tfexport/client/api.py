"""This is `tfexport.Client`, with a method for each thing that an export can do."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, Generic, Literal, Never, Self, Unpack, overload

from tfexport.client import arguments, combined
from tfexport.client.chat import ChatPrompter
from tfexport.client.chunks import Span, chunks, max_chunk_tokens
from tfexport.client.entities import Aggregation, Entity, entities
from tfexport.client.generation import Options
from tfexport.client.model import Model, PinnedModel, open_model
from tfexport.client.results import (
    Alignment,
    Answer,
    Classification,
    Embedding,
    FilledMasks,
    Generation,
    GroupScores,
    Neighbours,
    Offsets,
    Ranked,
    Score,
    SparseVector,
    Tags,
    TokenEmbeddings,
    TopLogprobs,
    ZeroShot,
    text_of,
    token_ids_of,
    trim,
    unpadded,
)
from tfexport.client.sender import Failure, Sender
from tfexport.client.streaming import Piece
from tfexport.client.transport import Tls
from tfexport.client.zero_shot import DEFAULT_HYPOTHESIS, zero_shot
from tfexport.errors import InputError, RowError
from tfexport.format.chat_template import Message
from tfexport.format.limits import BATCH_ROWS
from tfexport.format.options import check_choice, check_count
from tfexport.format.payloads import Tensors
from tfexport.format.signatures import DEFAULT_OVERLAP, DEFAULT_TOP_K, SIGNATURES

PathLike = str | os.PathLike[str]
Texts = Iterable[str | bytes]
IdLists = Iterable[Iterable[int]]
Conversations = Iterable[str | Sequence[Message]]

Errors = Literal["raise", "return"]


class Client(Generic[Failure]):
    """This calls an export at an address or in a folder. Threads may share it.

    An address is `grpc://HOST:PORT/NAME[/versions/N]`, or the same with `grpcs`, `http` or `https`.
    Each method takes a list of rows and returns one result a row. `timeout` is in seconds, for
    each batch with its retries. A failed request raises `ServerError`. A bad row raises
    `RowError`, or with `errors="return"` has that error in the place of its result.
    """

    @overload
    def __init__(
        self: "Client[RowError]", target: PathLike | Model, *, errors: Literal["return"], **_: Any
    ) -> None: ...

    @overload
    def __init__(
        self: "Client[Never]", target: PathLike | Model, *, errors: Literal["raise"] = ..., **_: Any
    ) -> None: ...

    def __init__(  # type: ignore[misc]
        self,
        target: PathLike | Model,
        *,
        timeout: float = 120,
        retries: int = 4,
        batch_size: int = BATCH_ROWS,
        ca_cert: PathLike | None = None,
        client_cert: PathLike | None = None,
        client_key: PathLike | None = None,
        errors: Errors = "raise",
    ) -> None:
        check_choice("errors", errors, Errors)
        check_count("retries", retries, least=0)
        check_count("batch_size", batch_size)
        if not 0 < timeout < 1e6:
            raise InputError(f"timeout is {timeout!r}. Give seconds, above 0 and below a million.")
        if not isinstance(target, Model):
            files = (None if x is None else Path(x) for x in (ca_cert, client_cert, client_key))
            target = open_model(target, timeout, retries, Tls(*files), batch_size)
        self.model: Model = target
        # This is the version that the address names, if it names one.
        self.version = target.version
        self._sender: Sender[Failure] = target.sender(returns_errors=errors == "return")
        self._last_pinned: PinnedModel | None = None

    def _pinned(self) -> PinnedModel:
        """Returns the version that answers now. An unchanged one keeps the vocabulary it read."""
        last, pinned = self._last_pinned, self.model.pinned()
        if last and (last.version, last.pinned_manifest) == (
            pinned.version,
            pinned.pinned_manifest,
        ):
            return last
        self._last_pinned = pinned
        return pinned

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connection, or frees a folder's model."""
        self.model.transport.close()

    def signatures(self) -> list[str]:
        """Returns the names of the signatures of the version that answers now."""
        return self.model.signatures()

    def info(self) -> dict[str, Any]:
        """Returns the manifest of the version that answers now."""
        return asdict(self.model.manifest())

    def call(
        self, signature: str, rows: Iterable[Any], **inputs: Any
    ) -> list[dict[str, Any] | Failure]:
        """Returns the outputs of any signature by name, with no padding.

        `rows` are texts, lists of ids, or for `align_ids` pairs of such lists. Each of the other
        `inputs` is one value, or a list with one for each row.
        """
        if signature not in SIGNATURES:
            raise self._sender.missing_signature_error(signature)
        record = SIGNATURES[signature]
        if signature == "serving_default" and (manifest := self.model.find_manifest()):
            signature, record = manifest.default_signature, manifest.signature(signature)
        if signature == "predict":
            return self.predict(rows, **inputs)
        return self._sender.each(partial(unpadded, record), record, rows, **inputs)

    def serving_default(self, texts: Texts) -> list[Any]:
        """Does the model's own task, and returns what the method of that task returns."""
        manifest = self.model.find_manifest()
        task = manifest.default_signature if manifest else "tokenize"
        if task == "predict":
            return self.predict(texts)
        if task == "answer":
            raise InputError(f"{self.model.name} answers questions from contexts. Call answer.")
        parse_row = _DEFAULT_RESULTS[task].of if task in _DEFAULT_RESULTS else token_ids_of
        return self._sender.each(parse_row, "serving_default", texts)

    def tokenize(self, texts: Texts) -> list[list[int] | Failure]:
        """Returns each text's ids, with no start or end token added."""
        return self._sender.each(token_ids_of, "tokenize", texts)

    def tokenize_plain(self, texts: Texts) -> list[list[int] | Failure]:
        """Tokenizes with special tokens as plain text. Only exports with a chat template can."""
        return self._sender.each(token_ids_of, "tokenize_plain", texts)

    def offsets(self, texts: Texts) -> list[Offsets | Failure]:
        """Returns each text's ids, and the bytes of the text that each token covers."""
        return self._sender.each(Offsets.of, "offsets", texts)

    def detokenize(self, token_ids: IdLists) -> list[str | Failure]:
        """Returns the text of each list of ids. Bytes that are not UTF-8 become U+FFFD."""
        return self._sender.each(lambda row: text_of(row["text"]), "detokenize", token_ids)

    def detokenize_bytes(self, token_ids: IdLists) -> list[bytes | Failure]:
        """Returns the exact bytes that each list of ids stands for."""
        return self._sender.each(lambda row: bytes(row["text_bytes"]), "detokenize", token_ids)

    def pieces(self, token_ids: IdLists) -> list[list[str] | Failure]:
        """Returns each id's token as the vocabulary spells it, as `convert_ids_to_tokens` does."""
        return self._sender.each(_pieces, "pieces", token_ids)

    def preprocess(self, texts: Texts) -> list[dict[str, Any] | Failure]:
        """Returns the preprocessor's features at their full width, and `truncated`."""
        return self.call("preprocess", texts)

    def align(self, texts: Texts) -> list[Alignment | Failure]:
        """Returns the student's and the teacher's tokens, in groups that cover the same text."""
        return self._sender.each(Alignment.of, "align", texts)

    def align_ids(self, student_ids: IdLists, teacher_ids: IdLists) -> list[Alignment | Failure]:
        """Groups ids that spell the same text. A start or end token on one side is in no group."""
        student, teacher = arguments.id_lists(student_ids), arguments.id_lists(teacher_ids)
        if len(student) != len(teacher):
            raise InputError(
                f"There are {len(student)} rows of student ids and {len(teacher)} of teacher ids. "
                "Give one of each for every text."
            )
        return self._sender.each(Alignment.of, "align_ids", zip(student, teacher, strict=True))

    def generate(self, texts: Texts, **options: Unpack[Options]) -> list[Generation | Failure]:
        """Continues each text, by default as `model.generate(do_sample=False)` does."""
        return combined.generate(self._sender, self.model, self._pinned, "generate", texts, options)

    def generate_ids(
        self, token_ids: IdLists, **options: Unpack[Options]
    ) -> list[Generation | Failure]:
        """Continues each list of ids, to which nothing is added first."""
        return combined.generate(
            self._sender, self.model, self._pinned, "generate_ids", token_ids, options
        )

    def chat(self, conversations: Conversations, **options: Any) -> list[Generation | Failure]:
        """Returns the assistant's next turn in each conversation. A string is a user's message.

        It takes the options of `generate`, and the arguments of `chat_prompts`.
        """
        return combined.chat(self._sender, self.model, self._pinned, conversations, options)

    def stream(
        self, prompt: str | Sequence[int] | Sequence[Message], **options: Any
    ) -> Iterator[Piece]:
        """Yields one completion as it is made, of a text, of ids or of a list of messages.

        It takes the options of `generate` or `chat`, and stays on one version. A piece is a `str`
        with `token_ids`, `prompt_length` and, in the last, a `finish_reason`.
        """
        return combined.stream(self._pinned(), prompt, options)

    def chat_prompts(
        self, conversations: Conversations, **template_arguments: Any
    ) -> list[list[int] | Failure]:
        """Returns the ids that `chat` sends. Special tokens inside a message stay plain text.

        As `apply_chat_template` does, it takes `tools`, `add_generation_prompt` (here True by
        default), `continue_final_message` and the template's own, such as `enable_thinking`.
        """
        prompter = ChatPrompter(self._sender, self.model.manifest())
        return prompter.prompts(conversations, template_arguments)

    def score(self, texts: Texts) -> list[Score | Failure]:
        """Returns the log-probability of each token of each text."""
        return self._sender.each(Score.of, "score", texts)

    def score_ids(self, token_ids: IdLists) -> list[Score | Failure]:
        """Returns the log-probability of each id, with no start token added."""
        return self._sender.each(Score.of, "score_ids", token_ids)

    def top_logprobs(
        self, token_ids: IdLists, k: int | Sequence[int] = DEFAULT_TOP_K
    ) -> list[TopLogprobs | Failure]:
        """Returns what `score_ids` does, and the `k` likeliest tokens at each position."""
        return self._sender.each(TopLogprobs.of, "top_logprobs", token_ids, k=k)

    def score_groups(
        self, texts: Iterable[str], teacher: "Client[Failure]"
    ) -> list[GroupScores | Failure]:
        """Returns this model's and `teacher`'s log-probabilities, summed over `align`'s groups."""
        return combined.score_groups(self._sender, teacher._sender, texts)

    def embed(self, texts: Texts) -> list[Embedding | Failure]:
        """Returns the mean of each text's hidden states. For search, call `encode`."""
        return self._sender.each(Embedding.of, "embed", texts)

    def inspect(self, texts: Texts) -> list[TokenEmbeddings | Failure]:
        """Returns what `embed` does, the ids that the encoder saw and the hidden state of each."""
        return self._sender.each(TokenEmbeddings.of, "inspect", texts)

    def neighbours(self, token_ids: IdLists) -> list[Neighbours | Failure]:
        """Returns for each id the five tokens whose input embeddings are nearest to its own."""
        return self._sender.each(Neighbours.of, "neighbours", token_ids)

    def classify(self, texts: Texts) -> list[Classification | Failure]:
        """Returns each text's label, with the logits and probabilities of all labels."""
        return self._sender.each(Classification.of, "classify", texts)

    def classify_pair(self, texts: Texts, text_pairs: Texts) -> list[Classification | Failure]:
        """Classifies each of `texts` together with the one at its index in `text_pairs`."""
        pairs = arguments.texts(text_pairs)
        return self._sender.each(Classification.of, "classify_pair", texts, text_pair=pairs)

    def zero_shot(
        self,
        texts: Texts,
        labels: str | Sequence[str] = (),
        hypothesis_template: str = DEFAULT_HYPOTHESIS,
        multi_label: bool = False,
    ) -> list[ZeroShot | Failure]:
        """Ranks `labels` for each text with an NLI model, as Transformers' pipeline does.

        The scores add up to 1, unless `multi_label` has each label scored on its own.
        """
        manifest = self.model.manifest_with("classify_pair")
        return zero_shot(self._sender, manifest, texts, labels, hypothesis_template, multi_label)

    def rerank(
        self, query: str, documents: Texts, top_n: int | None = None
    ) -> list[Ranked | Failure]:
        """Returns the documents from the most relevant down, as `CrossEncoder.rank` does.

        With `errors="return"`, the errors follow the ranking.
        """
        if top_n is not None:
            check_count("top_n", top_n)
        classifier = self.model.manifest_with("classify_pair").classifier
        assert classifier
        return combined.rerank(self._sender, classifier, query, documents, top_n)

    def encode(
        self,
        texts: Texts,
        prompt_name: str | Sequence[str] | None = None,
        truncate_dim: int | None = None,
    ) -> list[list[float] | Failure]:
        """Returns what `SentenceTransformer.encode` gives: the vectors to store and search."""
        if truncate_dim is not None:
            sentence = self.model.manifest_with("encode").sentence
            assert sentence
            check_count("truncate_dim", truncate_dim, most=sentence.dimensions)
        name = "" if prompt_name is None else prompt_name
        return self._sender.each(
            lambda row: row["embedding"][:truncate_dim].tolist(), "encode", texts, prompt_name=name
        )

    def encode_sparse(
        self, texts: Texts, prompt_name: str | Sequence[str] | None = None
    ) -> list[SparseVector | Failure]:
        """Returns what `SparseEncoder.encode` gives for a SPLADE model."""
        name = "" if prompt_name is None else prompt_name
        return self._sender.each(SparseVector.of, "encode_sparse", texts, prompt_name=name)

    def chunks(
        self, texts: Texts, max_tokens: int | None = None, overlap: int = 0
    ) -> list[list[Span] | Failure]:
        """Returns spans that cover each text, each of at most `max_tokens` when tokenized alone.

        By default, that is what the model's window has room for. Neighbours share at most
        `overlap` tokens.
        """
        if max_tokens is None:
            max_tokens = max_chunk_tokens(self.model.manifest())
        check_count("max_tokens", max_tokens)
        check_count("overlap", overlap, least=0, most=max_tokens - 1)
        return chunks(self._sender, arguments.texts(texts), max_tokens, overlap)

    def tag(self, texts: Texts) -> list[Tags | Failure]:
        """Returns each token's label in one window. `entities` reads all of a text."""
        return self._sender.each(Tags.of, "tag", texts)

    def entities(
        self, texts: Texts, aggregation: Aggregation = "simple", overlap: int = DEFAULT_OVERLAP
    ) -> list[list[Entity] | Failure]:
        """Returns what Transformers' token-classification pipeline does with `stride=overlap`."""
        check_choice("aggregation", aggregation, Aggregation)
        check_count("overlap", overlap, least=0)
        head = self.model.manifest_with("tag_document").token_head
        assert head
        rows = self._sender.each(dict, "tag_document", texts, overlap=overlap)
        return entities(self._sender, rows, head, aggregation)

    def answer(
        self, questions: Texts, contexts: Texts, overlap: int = DEFAULT_OVERLAP
    ) -> list[Answer | Failure]:
        """Answers each question from the context at its index, read in overlapping windows."""
        check_count("overlap", overlap, least=0)
        inputs = {"text_pair": arguments.texts(contexts), "overlap": overlap}
        return self._sender.each(Answer.of, "answer_document", questions, **inputs)

    def fill_mask(self, texts: Texts) -> list[FilledMasks | Failure]:
        """Returns the five likeliest tokens for each mask in each text."""
        return self._sender.each(FilledMasks.of, "fill_mask", texts)

    def predict(self, texts: Texts, **inputs: Any) -> list[dict[str, Any] | Failure]:
        """Returns the outputs of a Keras model by name, and `truncated`.

        `inputs` are the model's others, by name, each with one value a row.
        """
        predictor = self.model.manifest_with("predict").predictor
        assert predictor
        return combined.predict(self._sender, predictor, texts, inputs)


# This is the class of the results of `serving_default` for each task but `tokenize`.
_DEFAULT_RESULTS: dict[str, Any] = {
    "generate": Generation,
    "classify": Classification,
    "encode": Embedding,
    "encode_sparse": SparseVector,
    "embed": Embedding,
    "tag": Tags,
    "fill_mask": FilledMasks,
}


def _pieces(row: Tensors) -> list[str]:
    """Returns the row's `pieces`, `[tokens]`, as strings."""
    return [text_of(piece) for piece in trim(row, "pieces")]
