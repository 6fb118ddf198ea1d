"""Calls each tokenizer signature, and compares it with the stored answers."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain

from tfexport.archive import contract
from tfexport.archive.contract import Tensors, trimmed
from tfexport.archive.manifest import Manifest
from tfexport.checks.expected import Expected
from tfexport.checks.parity import Served, ask, batches, check_ids, require, served_encoder
from tfexport.checks.references import Encode, decoding_reference, entries_of, pipeline_reference
from tfexport.errors import VerificationError
from tfexport.limits import BATCH_ROWS
from tfexport.tokenizer.pipeline import Pipeline


class TokenChecks:
    def __init__(
        self, served: Served, manifest: Manifest, expected: Expected, reference: Encode | None
    ) -> None:
        self._served, self._manifest = served, manifest
        self._expected, self._reference = expected, reference
        self._ids = dict(zip(expected.texts, expected.ids, strict=True))
        # Shortest first, so that the first difference is the easiest to read.
        self._texts = sorted(expected.texts, key=len)
        is_rebuilt = expected.pipeline and manifest.match != "keras-graph"
        self._entries = entries_of(expected.pipeline) if expected.pipeline and is_rebuilt else {}
        self._spelling = spelling_of(expected.pipeline, self._entries)

    def _replies(self, signature: str, texts: Sequence[str]) -> Iterator[tuple[str, Tensors]]:
        """Each text with its own row of every output."""
        for batch in batches(texts):
            takes_text = "text" in contract.INPUTS[signature]
            reply = ask(self._served, signature, [t if takes_text else self._ids[t] for t in batch])
            for row, text in enumerate(batch):
                yield text, {name: values[row] for name, values in reply.items()}

    def _decodable(self) -> list[str]:
        return [text for text in self._texts if min(self._ids[text], default=0) >= 0]

    def tokenize(self, signature: str = "tokenize") -> None:
        encode = served_encoder(self._served, signature)
        check_ids(encode, self._expected.texts, self._expected.ids, self._reference)
        if self._entries and signature == "tokenize":
            self._alone_and_in_shards()
        text = next(text for text in self._texts if text)
        reply = self._served.call(signature, contract.request(signature, [b"\xff", text]))
        codes = [error.partition(b":")[0] for error in reply["error"]]
        got = codes, trimmed(reply["token_ids"], reply["length"])
        require(signature, [b"\xff", text], got, ([b"invalid_utf8", b""], [[], self._ids[text]]))

    def _alone_and_in_shards(self) -> None:
        """A short request and a large one each take a way of their own through the graph."""
        longest = self._texts[-1]
        copies = min(600_000 // (len(longest) + 1) + 1, BATCH_ROWS // 2)
        large = [text for short in self._texts[-1 - copies : -1] for text in (longest, short)]
        for texts, requests in ((self._texts, _each_alone), (large, lambda texts: [texts])):
            encode = served_encoder(self._served, requests=requests)
            check_ids(encode, texts, [self._ids[text] for text in texts], self._reference)

    def serving_default(self) -> None:
        self.tokenize("serving_default")

    def tokenize_plain(self) -> None:
        assert self._expected.pipeline
        pipeline = self._expected.pipeline.without_special_tokens().after_special_token()
        plain = pipeline_reference(pipeline)
        encode = served_encoder(self._served, "tokenize_plain")
        check_ids(encode, self._texts, plain(self._texts), plain, "tokenize_plain")

    def info(self) -> None:
        (reply,) = ask(self._served, "info", [""])["manifest"]
        served = Manifest.from_json(reply, "the served model")
        if served != self._manifest:
            raise VerificationError(
                f"The served manifest is not this version's: it describes {served.name} with "
                f"match {served.match}, and other files. Deploy this version, or name the "
                "served one, as in OUT/1 or ADDRESS/versions/1."
            )

    def offsets(self) -> None:
        for text, row in self._replies("offsets", self._texts):
            ids, start, end = (
                row[n][: row["length"]].tolist() for n in ("token_ids", "start", "end")
            )
            require("offsets", text, ids, self._ids[text])
            edges = [0, *chain(*zip(start, end, strict=True)), len(text.encode())]
            require("offsets (in order)", text, edges, sorted(edges))
            if (ends := ends_of(text, ids, self._spelling)) is not None:
                require("offsets", text, (start, end), ([0, *ends][:-1], ends))

    def detokenize(self) -> None:
        pipeline = self._expected.pipeline if self._entries else None
        decode = pipeline and decoding_reference(pipeline)
        for text, row in self._replies("detokenize", self._decodable()):
            data, ids = bytes(row["text_bytes"]), self._ids[text]
            require("detokenize", text, bytes(row["text"]).decode(), data.decode(errors="replace"))
            if decode:
                require("detokenize", text, data, decode(ids).encode())
            elif self._entries:
                wanted = b"".join(self._entries[id_][1] for id_ in ids)
                require(
                    "detokenize",
                    text,
                    data,
                    wanted if self._spelling else wanted.removesuffix(b" "),
                )

    def pieces(self) -> None:
        for text, row in self._replies("pieces", self._decodable()):
            wanted = [self._entries[id_][0].encode() for id_ in self._ids[text]]
            require("pieces", text, row["pieces"][: len(wanted)].tolist(), wanted)

    def preprocess(self) -> None:
        for text, row in self._replies("preprocess", list(self._expected.features)):
            for name, wanted in self._expected.features[text].items():
                require(f"preprocess ({name})", text, row[name].tolist(), wanted)


Entries = dict[int, tuple[str, bytes]]


def _each_alone(texts: Sequence[str]) -> list[Sequence[str]]:
    return [[text] for text in texts]


def spelling_of(pipeline: Pipeline | None, entries: Entries) -> Entries:
    """The entries, if their bytes are just those that their tokens cover."""
    if pipeline and pipeline.is_byte_level:
        return {} if pipeline.config["model"].get("end_of_word_suffix") else entries
    return {}


def ends_of(text: str, ids: list[int], entries: Entries) -> list[int] | None:
    """Where each token ends, if together they spell exactly the text."""
    spelled = [entries[id_][1] if id_ in entries else b"" for id_ in ids]
    if b"".join(spelled) != text.encode() or not all(spelled):
        return None
    return list(accumulate(map(len, spelled)))
