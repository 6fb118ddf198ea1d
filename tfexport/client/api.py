"""`tfexport.Client`."""

import copy
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack

from tfexport.client import arguments
from tfexport.client.address import is_folder, parse_address
from tfexport.client.chat import ChatPrompter, turn_stops
from tfexport.client.chunks import Span, chunks, room_of
from tfexport.client.entities import Aggregation, Entity, entities
from tfexport.client.in_process import LocalTransport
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
    Tags,
    TokenEmbeddings,
    TopLogprobs,
    plain,
    text_of,
    token_ids_of,
    trim,
)
from tfexport.client.sender import Sender, is_error
from tfexport.client.spelling import Speller
from tfexport.client.streaming import Piece, Streamer
from tfexport.client.transport import Tls, Transport
from tfexport.errors import InputError
from tfexport.format import signatures as contract
from tfexport.format.chat_template import Message
from tfexport.format.limits import BATCH_ROWS
from tfexport.format.manifest import Manifest
from tfexport.format.options import DEFAULT_MAX_NEW_TOKENS, check_choice, check_count
from tfexport.format.reranking import scorer
from tfexport.format.signatures import DEFAULT_OVERLAP, DEFAULT_TOP_K, Tensors

PathLike = str | os.PathLike[str]
Texts = Iterable[str | bytes]
IdLists = Iterable[Iterable[int]]

Errors = Literal["raise", "return"]


class Options(TypedDict, total=False):
    """Each is one value for all rows, or a list with one a row."""

    max_new_tokens: int | Sequence[int]
    temperature: float | Sequence[float]
    top_k: int | Sequence[int]
    top_p: float | Sequence[float]
    repetition_penalty: float | Sequence[float]
    seed: int | Sequence[int]
    stop: str | Sequence[str]
    # Several for each row: one list for all rows, or a list of lists.
    stop_strings: Sequence[str] | Sequence[Sequence[str]]


_GENERATING = Options.__annotations__.keys()


class Client:
    """Calls an export at `grpc://HOST:PORT/NAME[/versions/N]`, the same with `grpcs`, `http` or
    `https`, or in a folder. It may be shared between threads.

    Each method takes a list of rows and returns one result a row. `timeout` is in seconds, for
    each batch with its retries. A failed request raises `ServerError`. A bad row raises
    `RowError`, or with `errors="return"` has that error in the place of its result.
    """

    def __init__(
        self,
        target: PathLike,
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
        tls = Tls(*(None if p is None else Path(p) for p in (ca_cert, client_cert, client_key)))
        self._target = os.fspath(target)
        address = None if is_folder(self._target) else parse_address(self._target)
        if tls != Tls() and not (address and address.uses_tls):
            raise InputError("Certificates need a grpcs:// or https:// address.")
        # The version that the address pins, if it does.
        self.version = address.version if address else None
        self._transport: Transport
        if address is None:
            self._transport = LocalTransport(Path(target).expanduser(), timeout)
        elif address.scheme.startswith("grpc"):
            from tfexport.client.over_grpc import GrpcTransport

            self._transport = GrpcTransport(address, timeout, retries, tls)
        else:
            from tfexport.client.over_rest import RestTransport

            self._transport = RestTransport(address, timeout, retries, tls)
        self._sender = Sender(self._transport, self._target, batch_size, errors == "return")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def _pinned(self, version: int | None = None) -> Self:
        """This client, held to one version: by default, that which answers now."""
        twin = copy.copy(self)
        twin._transport, twin.version = self._transport.pinned(version)
        twin._sender = replace(self._sender, transport=twin._transport)
        # A version never changes.
        twin.info = cache(partial(Client.info, twin))  # type: ignore[method-assign]
        return twin

    def signatures(self) -> list[str]:
        return self._transport.signatures()

    def info(self) -> dict[str, Any]:
        """The manifest of the version that answers now."""
        if isinstance(self._transport, LocalTransport):
            return asdict(self._transport.manifest)
        (text,) = self._sender.strict.each(lambda row: bytes(row["manifest"]), "info", [""])
        return asdict(Manifest.from_json(text, self._target))

    def serving_default(self, texts: Texts) -> list[Any]:
        """Does the model's own task, which the manifest names as its `default_signature`."""
        task = self.info()["default_signature"] if "info" in self.signatures() else "tokenize"
        if task == "predict":
            return self.predict(texts)
        if task == "answer":
            raise InputError(f"{self._target} answers questions from contexts. Call answer.")
        return self._sender.each(_by_its_outputs, "serving_default", texts)

    def tokenize(self, texts: Texts) -> list[list[int]]:
        return self._sender.each(token_ids_of, "tokenize", texts)

    def tokenize_plain(self, texts: Texts) -> list[list[int]]:
        """With special tokens as plain text. Exports with a chat template have this."""
        return self._sender.each(token_ids_of, "tokenize_plain", texts)

    def offsets(self, texts: Texts) -> list[Offsets]:
        return self._sender.each(Offsets.of, "offsets", texts)

    def detokenize(self, token_ids: IdLists) -> list[str]:
        """Bytes that are not UTF-8 become U+FFFD."""
        return self._sender.each(lambda row: text_of(row["text"]), "detokenize", token_ids)

    def detokenize_bytes(self, token_ids: IdLists) -> list[bytes]:
        return self._sender.each(lambda row: bytes(row["text_bytes"]), "detokenize", token_ids)

    def pieces(self, token_ids: IdLists) -> list[list[str]]:
        return self._sender.each(
            lambda row: list(map(text_of, trim(row, "pieces"))), "pieces", token_ids
        )

    def preprocess(self, texts: Texts) -> list[dict[str, Any]]:
        """The preprocessor's features at their full width, and `truncated`."""
        return self._sender.each(_features, "preprocess", texts)

    def align(self, texts: Texts) -> list[Alignment]:
        return self._sender.each(Alignment.of, "align", texts)

    def align_ids(self, student_ids: IdLists, teacher_ids: IdLists) -> list[Alignment]:
        """Group ids that spell the same text. A start or end token on one side is in no group."""
        student, teacher = arguments.id_lists(student_ids), arguments.id_lists(teacher_ids)
        if len(student) != len(teacher):
            raise InputError(
                f"There are {len(student)} rows of student ids and {len(teacher)} of teacher ids. "
                "Give one of each for every text."
            )
        pairs = list(zip(student, teacher, strict=True))
        sizes = [max(map(len, pair)) for pair in pairs]
        return self._sender.send(
            Alignment.of,
            "align_ids",
            sizes,
            lambda part: contract.request("align_ids", pairs[part]),
        )

    def generate(self, texts: Texts, **options: Unpack[Options]) -> list[Generation]:
        """By default 64 new tokens, greedily."""
        return self._generate("generate", texts, options)

    def generate_ids(self, token_ids: IdLists, **options: Unpack[Options]) -> list[Generation]:
        return self._generate("generate_ids", token_ids, options)

    def chat(
        self, conversations: Iterable[str | Sequence[Message]], **options: Any
    ) -> list[Generation]:
        """The assistant's next turn in each conversation. A string is one message from the user.

        It takes the options of `generate`, and the arguments of `chat_prompts`.
        """
        prompter = self._prompter()
        prompts = prompter.prompts(conversations, prompter.take_arguments(options, _GENERATING))
        stops = options.pop("stop", ""), options.pop("stop_strings", [])
        # Without a model, `generate_ids` says what is missing.
        ends = turn_stops(manifest) if (manifest := self.info())["model"] else []
        options["stop_strings"] = [own + ends for own in arguments.stop_lists(*stops, len(prompts))]
        # A prompt that failed goes as an empty one, so that options with one value a row still fit.
        made = self.generate_ids([[] if is_error(ids) else ids for ids in prompts], **options)
        speller, replies = Speller(self._sender, manifest), list[Any]()
        for ids, row in zip(prompts, made, strict=True):
            if not is_error(row):
                row = replace(row, completion=speller.as_reply(row.completion, row.token_ids))
            replies.append(ids if is_error(ids) else row)
        return replies

    def stream(
        self, prompt: str | Sequence[int] | Sequence[Message], **options: Any
    ) -> Iterator[Piece]:
        """One completion as it is made, of a text, of ids or of a list of messages.

        It takes the options of `generate` or `chat`, and stays on one version. A piece is a `str`
        with `token_ids`, `prompt_length` and, in the last, a `finish_reason`.
        """
        client = self._pinned()
        streamer = Streamer(client._sender, client.info())
        if isinstance(prompt, str | bytes):
            pieces = streamer.pieces(streamer.prompt_ids(prompt), options, "live")
        else:
            items = arguments.listed(prompt, "messages or ids")
            if all(isinstance(item, Integral) for item in items):
                pieces = streamer.pieces(arguments.id_lists([items])[0], options, "live")
            else:
                prompter = client._prompter()
                ids = prompter.prompt(items, prompter.take_arguments(options, _GENERATING))
                pieces = streamer.reply(ids, options, "live")
        return (piece for piece in pieces if piece or piece.token_ids or piece.finish_reason)

    def chat_prompts(
        self, conversations: Iterable[str | Sequence[Message]], **template_arguments: Any
    ) -> list[list[int]]:
        """The ids that `chat` sends. Special tokens inside a message stay plain text.

        As `apply_chat_template`, it takes `tools`, `add_generation_prompt` (here True by default)
        and the template's own arguments, such as `enable_thinking`.
        """
        return self._prompter().prompts(conversations, template_arguments)

    def _prompter(self) -> ChatPrompter:
        if not (chat := self.info()["chat"]):
            raise InputError(
                f"{self._target} has no chat template, or was exported without generate_ids. Use "
                "generate instead."
            )
        return ChatPrompter(self._sender, chat)

    def score(self, texts: Texts) -> list[Score]:
        return self._sender.each(Score.of, "score", texts)

    def score_ids(self, token_ids: IdLists) -> list[Score]:
        return self._sender.each(Score.of, "score_ids", token_ids)

    def top_logprobs(
        self, token_ids: IdLists, k: int | Sequence[int] = DEFAULT_TOP_K
    ) -> list[TopLogprobs]:
        """As `score_ids`, with the `k` likeliest tokens at each place."""
        return self._sender.each(TopLogprobs.of, "top_logprobs", token_ids, k=k)

    def score_groups(self, texts: Iterable[str], teacher: "Client") -> list[GroupScores]:
        """This model's and `teacher`'s log-probabilities, summed over each group of `align`."""
        rows = arguments.texts(texts)
        results: list[Any] = []
        answers = zip(rows, self.align(rows), self.score(rows), teacher.score(rows), strict=True)
        for index, (text, groups, ours, theirs) in enumerate(answers):
            if error := next(filter(is_error, (groups, ours, theirs)), None):
                results.append(error)
                continue
            if (groups.student_ids, groups.teacher_ids) != (ours.token_ids, theirs.token_ids):
                raise InputError(
                    f"Row {index}: {teacher._target} does not tokenize as the teacher in "
                    f"{self._target} does. Export the student with --teacher and --teacher-match "
                    "set to the teacher's source and match."
                )
            results.append(GroupScores.of(text, groups, ours, theirs))
        return results

    def embed(self, texts: Texts) -> list[Embedding]:
        return self._sender.each(Embedding.of, "embed", texts)

    def inspect(self, texts: Texts) -> list[TokenEmbeddings]:
        """As `embed`, with the ids that the encoder saw and the hidden state of each."""
        return self._sender.each(TokenEmbeddings.of, "inspect", texts)

    def neighbours(self, token_ids: IdLists) -> list[Neighbours]:
        return self._sender.each(Neighbours.of, "neighbours", token_ids)

    def classify(self, texts: Texts) -> list[Classification]:
        return self._sender.each(Classification.of, "classify", texts)

    def classify_pair(self, texts: Texts, text_pairs: Texts) -> list[Classification]:
        """Each of `texts` with the one at its place in `text_pairs`."""
        pairs = arguments.texts(text_pairs)
        return self._sender.each(Classification.of, "classify_pair", texts, text_pair=pairs)

    def rerank(self, query: str, documents: Texts, top_n: int | None = None) -> list[Ranked]:
        """The documents from the most relevant down, as `CrossEncoder.rank` orders and scores them.

        With `errors="return"`, the errors follow the ranking.
        """
        if top_n is not None:
            check_count("top_n", top_n)
        rows, score = arguments.texts(documents), scorer(self._facts("classifier", "classify_pair"))
        found = self.classify_pair(arguments.texts([query]) * len(rows), rows)
        ranked = [
            Ranked(index, score(row.logits[0]), rows[index], row.truncated)
            for index, row in enumerate(found)
            if not is_error(row)
        ]
        errors: list[Any] = list(filter(is_error, found))
        return sorted(ranked, key=lambda row: -row.score)[:top_n] + errors

    def encode(
        self,
        texts: Texts,
        prompt_name: str | Sequence[str] | None = None,
        truncate_dim: int | None = None,
    ) -> list[list[float]]:
        """What `SentenceTransformer.encode` gives: the vectors to store and search."""
        if truncate_dim is not None:
            most = self._facts("sentence", "encode")["dimensions"]
            check_count("truncate_dim", truncate_dim, most=most)
        name = "" if prompt_name is None else prompt_name
        return self._sender.each(
            lambda row: row["embedding"][:truncate_dim].tolist(), "encode", texts, prompt_name=name
        )

    def chunks(
        self, texts: Texts, max_tokens: int | None = None, overlap: int = 0
    ) -> list[list[Span]]:
        """Spans that cover each text, each of at most `max_tokens` when it is tokenized alone.

        By default, that is what the model's window has room for. Neighbours share at most
        `overlap` tokens.
        """
        most = room_of(self.info()) if max_tokens is None else max_tokens
        check_count("max_tokens", most)
        check_count("overlap", overlap, least=0, most=most - 1)
        return chunks(self._sender, arguments.texts(texts), most, overlap)

    def tag(self, texts: Texts) -> list[Tags]:
        """Each token's label, as far as the window reaches. `entities` reads all of a text."""
        return self._sender.each(Tags.of, "tag", texts)

    def entities(
        self, texts: Texts, aggregation: Aggregation = "simple", overlap: int = DEFAULT_OVERLAP
    ) -> list[list[Entity]]:
        """Those of Transformers' token-classification pipeline, with `overlap` as its stride."""
        check_choice("aggregation", aggregation, Aggregation)
        check_count("overlap", overlap, least=0)
        head = self._facts("token_head", "tag_document")
        rows = self._sender.each(dict, "tag_document", texts, overlap=overlap)
        return entities(self._sender, rows, head, aggregation)

    def answer(
        self, questions: Texts, contexts: Texts, overlap: int = DEFAULT_OVERLAP
    ) -> list[Answer]:
        """Each question from the context at its place, which is read in overlapping windows."""
        check_count("overlap", overlap, least=0)
        given = {"text_pair": arguments.texts(contexts), "overlap": overlap}
        return self._sender.each(Answer.of, "answer_document", questions, **given)

    def fill_mask(self, texts: Texts) -> list[FilledMasks]:
        return self._sender.each(FilledMasks.of, "fill_mask", texts)

    def predict(self, texts: Texts, **inputs: Any) -> list[dict[str, Any]]:
        """The outputs of a Keras model by name, and `truncated`.

        `inputs` are the model's others, by name, each with one value a row.
        """
        rows, predictor = arguments.texts(texts), self.info()["predictor"]
        if not predictor:
            raise self._sender.lacking("predict")
        specs = contract.listed_inputs(predictor)
        columns = arguments.model_inputs(specs, inputs, len(rows)) | {"text": rows}
        widest = max(math.prod(output["shape"]) for output in predictor["outputs"].values())
        names = predictor["outputs"] | {"truncated": {"dtype": "bool"}}
        return self._sender.send(
            lambda row: {name: plain(row[name], port["dtype"]) for name, port in names.items()},
            "predict",
            [max(len(row), widest) for row in rows],
            lambda part: contract.tensors_of(specs, {k: x[part] for k, x in columns.items()}),
        )

    def _generate(self, signature: str, rows: Any, options: Options) -> list[Generation]:
        rows = arguments.listed(rows, "texts" if signature == "generate" else "lists of ids")
        given: dict[str, Any] = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, **options}
        if "stop_strings" not in given:
            return self._sender.each(Generation.of, signature, rows, **given)
        stops = arguments.stop_lists(given.pop("stop", ""), given.pop("stop_strings"), len(rows))
        # Older exports have only the signature for one stop string.
        if max(map(len, stops), default=0) <= 1:
            given["stop"] = [own[0] if own else "" for own in stops]
            return self._sender.each(Generation.of, signature, rows, **given)
        return self._sender.each(Generation.of, f"{signature}_until", rows, stop=stops, **given)

    def _facts(self, name: str, signature: str) -> dict[str, Any]:
        """A field of the manifest, of an export that has `signature`."""
        if signature not in (manifest := self.info())["signatures"]:
            raise self._sender.lacking(signature)
        return manifest[name]


def _features(row: Tensors) -> dict[str, Any]:
    return {name: row[name].tolist() for name in sorted(row.keys() - {"text", "error"})}


def _by_its_outputs(row: Tensors) -> Any:
    kinds: Any = {"completion": Generation, "label": Classification, "embedding": Embedding}
    kinds |= {"probability": Tags, "mask_count": FilledMasks}
    return next((kind.of for output, kind in kinds.items() if output in row), token_ids_of)(row)
