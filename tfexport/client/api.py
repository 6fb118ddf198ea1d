"""`tfexport.Client`."""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

from tfexport.client import arguments
from tfexport.client.address import parse_address
from tfexport.client.in_process import LocalTransport
from tfexport.client.results import (
    Alignment,
    Classification,
    Embedding,
    Generation,
    GroupScores,
    Neighbours,
    Offsets,
    Score,
    TokenEmbeddings,
    plain,
    text_of,
    trim,
)
from tfexport.client.transport import Tls, Transport
from tfexport.contract import signatures as contract
from tfexport.contract.chat import ChatTemplate, Message
from tfexport.contract.limits import BATCH_ROWS
from tfexport.contract.manifest import Manifest
from tfexport.contract.signatures import Tensors
from tfexport.errors import InputError, RowError, ServerError
from tfexport.options import DEFAULT_MAX_NEW_TOKENS, check_count

PathLike = str | os.PathLike[str]
Texts = Iterable[str | bytes]
IdLists = Iterable[Iterable[int]]

_TOO_LARGE = b"request_too_large", b"output_too_large"


class Options(TypedDict, total=False):
    """Each is one value for all rows, or a list with one a row."""

    max_new_tokens: int | Sequence[int]
    temperature: float | Sequence[float]
    top_k: int | Sequence[int]
    top_p: float | Sequence[float]
    repetition_penalty: float | Sequence[float]
    seed: int | Sequence[int]
    stop: str | Sequence[str]


class Client:
    """Calls an export at `grpc://HOST:PORT/NAME[/versions/N]`, the same with `grpcs`, `http` or
    `https`, or in a folder. It may be shared between threads.

    Each method takes a list of rows and returns one result a row. `timeout` is in seconds, for
    each batch with its retries. A bad row raises `RowError`, and a failed request `ServerError`.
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
    ) -> None:
        check_count("retries", retries, least=0)
        check_count("batch_size", batch_size)
        if not 0 < timeout < 1e6:
            raise InputError(f"timeout is {timeout!r}. Give seconds, above 0 and below a million.")
        tls = Tls(*(None if p is None else Path(p) for p in (ca_cert, client_cert, client_key)))
        self._target, self._batch_size = os.fspath(target), batch_size
        address = parse_address(self._target) if "://" in self._target else None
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def signatures(self) -> list[str]:
        return self._transport.signatures()

    def info(self) -> dict[str, Any]:
        """The manifest of the version that answers now."""
        if isinstance(self._transport, LocalTransport):
            return asdict(self._transport.manifest)
        (row,) = self._rows("info", [""])
        return asdict(Manifest.from_json(bytes(row["manifest"]), self._target))

    def serving_default(self, texts: Texts) -> list[Any]:
        """As the first of `predict`, greedy `generate`, `classify`, `embed` and `tokenize`."""
        if "predict" in self.signatures():
            return self.predict(texts)
        rows = self._rows("serving_default", texts)
        kinds: dict[str, Any] = {
            "completion": Generation,
            "label": Classification,
            "embedding": Embedding,
        }
        for output, kind in kinds.items():
            if rows and output in rows[0]:
                return [kind.of(row) for row in rows]
        return [trim(row, "token_ids") for row in rows]

    def tokenize(self, texts: Texts) -> list[list[int]]:
        return [trim(row, "token_ids") for row in self._rows("tokenize", texts)]

    def tokenize_plain(self, texts: Texts) -> list[list[int]]:
        """With special tokens as plain text. Exports with a chat template have this."""
        return [trim(row, "token_ids") for row in self._rows("tokenize_plain", texts)]

    def offsets(self, texts: Texts) -> list[Offsets]:
        return [Offsets.of(row) for row in self._rows("offsets", texts)]

    def detokenize(self, token_ids: IdLists) -> list[str]:
        """Bytes that are not UTF-8 become U+FFFD."""
        return [text_of(row["text"]) for row in self._rows("detokenize", token_ids)]

    def detokenize_bytes(self, token_ids: IdLists) -> list[bytes]:
        return [bytes(row["text_bytes"]) for row in self._rows("detokenize", token_ids)]

    def pieces(self, token_ids: IdLists) -> list[list[str]]:
        return [list(map(text_of, trim(row, "pieces"))) for row in self._rows("pieces", token_ids)]

    def preprocess(self, texts: Texts) -> list[dict[str, Any]]:
        """The preprocessor's features at their full width, and `truncated`."""
        names = ("text", "error")
        rows = self._rows("preprocess", texts)
        return [{k: row[k].tolist() for k in sorted(row) if k not in names} for row in rows]

    def align(self, texts: Texts) -> list[Alignment]:
        return [Alignment.of(row) for row in self._rows("align", texts)]

    def align_ids(self, student_ids: IdLists, teacher_ids: IdLists) -> list[Alignment]:
        """Group ids that spell the same text. A start or end token on one side is in no group."""
        student, teacher = arguments.id_lists(student_ids), arguments.id_lists(teacher_ids)
        if len(student) != len(teacher):
            raise InputError(
                f"There are {len(student)} rows of student ids and {len(teacher)} of teacher ids. "
                "Give one of each for every text."
            )
        pairs = list(zip(student, teacher, strict=True))
        rows = self._send("align_ids", pairs, [max(map(len, pair)) for pair in pairs], {})
        return [Alignment.of(row) for row in rows]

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
        template = self._chat_template()
        names = [
            name for name in options if name not in Options.__annotations__ and template.takes(name)
        ]
        given = {name: options.pop(name) for name in names}
        return self.generate_ids(self._prompts(template, conversations, given), **options)

    def chat_prompts(
        self, conversations: Iterable[str | Sequence[Message]], **template_arguments: Any
    ) -> list[list[int]]:
        """The ids that `chat` sends. Special tokens inside a message stay plain text.

        As `apply_chat_template`, it takes `tools`, `add_generation_prompt` (here True by default)
        and the template's own arguments, such as `enable_thinking`.
        """
        return self._prompts(self._chat_template(), conversations, template_arguments)

    def _chat_template(self) -> ChatTemplate:
        if not (chat := self.info()["chat"]):
            raise InputError(f"{self._target} has no chat template. Use generate instead.")
        return ChatTemplate(chat)

    def _prompts(
        self, template: ChatTemplate, conversations: Any, given: dict[str, Any]
    ) -> list[list[int]]:
        prompts: list[list[int]] = []
        for conversation in arguments.listed(conversations, "conversations"):
            try:
                prompts.append(
                    template.prompt(conversation, self.tokenize, self.tokenize_plain, **given)
                )
            except RowError as error:
                raise RowError(len(prompts), error.args[1]) from None
        return prompts

    def score(self, texts: Texts) -> list[Score]:
        return [Score.of(row) for row in self._rows("score", texts)]

    def score_ids(self, token_ids: IdLists) -> list[Score]:
        return [Score.of(row) for row in self._rows("score_ids", token_ids)]

    def score_groups(self, texts: Iterable[str], teacher: "Client") -> list[GroupScores]:
        """This model's and `teacher`'s log-probabilities, summed over each group of `align`."""
        rows = arguments.texts(texts)
        results = []
        answers = zip(rows, self.align(rows), self.score(rows), teacher.score(rows), strict=True)
        for index, (text, groups, ours, theirs) in enumerate(answers):
            if (groups.student_ids, groups.teacher_ids) != (ours.token_ids, theirs.token_ids):
                raise InputError(
                    f"Row {index}: {teacher._target} does not tokenize as the teacher in "
                    f"{self._target} does. Export the student with --teacher and --teacher-match "
                    "set to the teacher's source and match."
                )
            results.append(GroupScores.of(text, groups, ours, theirs))
        return results

    def embed(self, texts: Texts) -> list[Embedding]:
        return [Embedding.of(row) for row in self._rows("embed", texts)]

    def inspect(self, texts: Texts) -> list[TokenEmbeddings]:
        """As `embed`, with the ids that the encoder saw and the hidden state of each."""
        return [TokenEmbeddings.of(row) for row in self._rows("inspect", texts)]

    def neighbours(self, token_ids: IdLists) -> list[Neighbours]:
        return [Neighbours.of(row) for row in self._rows("neighbours", token_ids)]

    def classify(self, texts: Texts) -> list[Classification]:
        return [Classification.of(row) for row in self._rows("classify", texts)]

    def classify_pair(self, texts: Texts, text_pairs: Texts) -> list[Classification]:
        """Each of `texts` with the one at its place in `text_pairs`."""
        rows = self._rows("classify_pair", texts, text_pair=arguments.texts(text_pairs))
        return [Classification.of(row) for row in rows]

    def predict(self, texts: Texts, **inputs: Any) -> list[dict[str, Any]]:
        """The outputs of a Keras model by name, and `truncated`.

        `inputs` are the model's others, by name, each with one value a row.
        """
        rows, predictor = arguments.texts(texts), self.info()["predictor"]
        if not predictor:
            raise self._lacking("predict")
        specs = contract.listed_inputs(predictor)
        columns = arguments.model_inputs(specs, inputs, len(rows)) | {"text": rows}
        widest = max(math.prod(output["shape"]) for output in predictor["outputs"].values())
        replies = self._replies(
            "predict",
            [max(len(row), widest) for row in rows],
            lambda part: contract.tensors_of(specs, {k: x[part] for k, x in columns.items()}),
        )
        names = predictor["outputs"] | {"truncated": {"dtype": "bool"}}
        return [
            {name: plain(row[name], output["dtype"]) for name, output in names.items()}
            for row in replies
        ]

    def _generate(self, signature: str, rows: Any, options: Options) -> list[Generation]:
        given = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, **options}
        return [Generation.of(row) for row in self._rows(signature, rows, **given)]

    def _rows(self, signature: str, rows: Any, **options: Any) -> list[Tensors]:
        """Each row's outputs, over its inputs."""
        takes_text = "text" in contract.INPUTS[signature]
        rows = arguments.texts(rows) if takes_text else arguments.id_lists(rows)
        columns = arguments.per_row(signature, options, len(rows))
        return self._send(signature, rows, [len(row) for row in rows], columns)

    def _send(
        self, signature: str, rows: list[Any], sizes: list[int], columns: dict[str, Any]
    ) -> list[Tensors]:
        def request(part: slice) -> Tensors:
            own = {name: column[part] for name, column in columns.items()}
            return contract.request(signature, rows[part], **own)

        return self._replies(signature, sizes, request)

    def _replies(
        self, signature: str, sizes: list[int], request_for: Callable[[slice], Tensors]
    ) -> list[Tensors]:
        """A batch that is too large for the export's limits is sent again in halves."""
        results: list[Tensors] = []
        waiting = list(contract.batches(sizes, self._batch_size))[::-1]
        while waiting:
            request = request_for(part := waiting.pop())
            reply = request | self._call(signature, request)
            middle = (part.start + part.stop) // 2
            if middle > part.start and any(bytes(e).startswith(_TOO_LARGE) for e in reply["error"]):
                waiting += slice(middle, part.stop), slice(part.start, middle)
                continue
            for index, error in enumerate(reply["error"]):
                if error:
                    raise RowError(len(results), text_of(error))
                results.append({name: values[index] for name, values in reply.items()})
        return results

    def _call(self, signature: str, request: Tensors) -> Tensors:
        try:
            reply = self._transport.call(signature, request)
        except ServerError as error:
            refused = error.code in ("FAILED_PRECONDITION", "INVALID_ARGUMENT")
            if refused and signature not in self.signatures():
                raise self._lacking(signature) from None
            raise
        if "error" not in reply:
            raise InputError(f"{self._target} is not a model that tfexport wrote.")
        return reply

    def _lacking(self, signature: str) -> InputError:
        known = ", ".join(self.signatures())
        return InputError(f"{self._target} has no signature {signature}. It has {known}.")
