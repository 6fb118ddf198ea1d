"""`tokenize` and `detokenize`, in the rebuilt graph or in KerasHub's own."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, get_args

import tensorflow as tf

from tfexport.errors import InputError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import Task
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs
from tfexport.format.limits import BATCH_ROWS
from tfexport.format.manifest_sections import TokenizerInfo
from tfexport.format.options import Match
from tfexport.format.signatures import request, trimmed
from tfexport.ops import utf8
from tfexport.ops.ragged import lengths_of, to_dense
from tfexport.progress import count, step
from tfexport.sources.references.drift import keras_hub_recipe
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import check_ids, differing, require, served_encoder
from tfexport.sources.references.pipelines import decoding_reference, pipeline_reference
from tfexport.tokenizer.pipeline import Pipeline


class Tokenization(Task):
    signatures = ("tokenize", "detokenize")
    default_rank = 1

    def available(self) -> Sequence[str]:
        if self.bundle.tokenizer.is_absent:
            return ()
        return self.signatures[:1] if self.bundle.tokenizer.is_vectorizer else self.signatures

    def tokenize(self, text: tf.Tensor) -> Outputs:
        def whole_way() -> Outputs:
            errors = Errors(text, self.limits)
            return errors.ids_reply(*self.plan.tokenizer.ids(errors.checked_text(text)))

        def quickly() -> Outputs:
            ids, splits = fast_path.ids(text)
            dense = {"token_ids": to_dense(ids, splits), "length": lengths_of(splits)}
            return dense | {"error": tf.fill(tf.shape(text), "")}

        if not (fast_path := self.plan.tokenizer.fast_path()):
            return whole_way()
        return tf.cond(fast_path.takes(text, self.limits.max_text_bytes), quickly, whole_way)

    def detokenize(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors, tokenizer = Errors(length, self.limits), self.plan.tokenizer
        if self.plan.is_rebuilt:
            ids, length = errors.spellable_ids(token_ids, length, tokenizer.detokenizer)
            data = tokenizer.detokenizer.decode(ids, length)
        else:
            size = tokenizer.layer.vocabulary_size()
            ids, length = errors.checked_ids(token_ids, length, lambda x: (x >= 0) & (x < size))
            data = tokenizer.layer.detokenize(tf.RaggedTensor.from_tensor(ids, length))
        return errors.reply(text=utf8.repair(data), text_bytes=data)

    def facts(self) -> dict[str, Any]:
        own = self.bundle.tokenizer
        if not self.plan.is_rebuilt:
            layer = "TextVectorization" if own.is_vectorizer else None
            return {"tokenizer": TokenizerInfo(int(own.keras.vocabulary_size()), layer=layer)}
        tokenizer = TokenizerInfo(
            vocabulary_size=len(own.pipeline.ids),
            fingerprint=_fingerprint(own.pipeline),
            prefix=self.bundle.template.prefix,
            end_id=own.end_id,
            transformers_class=None
            if own.transformers is None
            else type(own.transformers).__name__,
        )
        return {"tokenizer": tokenizer}

    def cautions(self) -> list[str]:
        source, own = self.bundle.source, self.bundle.tokenizer
        if own.is_vectorizer:
            return []
        if not self.plan.is_rebuilt:
            return [
                "This export keeps KerasHub's own graph. Its cache grows with every new word for "
                "as long as the server runs, and it loses or forges text at ६, Ĵ and NUL."
            ]
        if source.match_caution and not self.plan.options.match:
            return [source.match_caution]
        return source.tokenizer_cautions(own)

    def record(self, expected: Expected, forward: Forward) -> None:
        own, ids = self.bundle.tokenizer, self.plan.reference_ids
        expected.texts, expected.ids = list(ids), list(ids.values())
        expected.pipeline = own.pipeline if own.pipeline.ids else None
        template = self.bundle.template.stored()
        if template and self.plan.is_rebuilt and self.bundle.source.frames_text:
            tokens = own.special_tokens_map
            expected.preprocessor = {"template": template, "special_tokens_map": tokens}
        if own.keras is not None and own.pipeline.is_byte_level and own.match != "original":
            expected.keras_hub = keras_hub_recipe(own.keras, own.parse_special)

    def check_live(self, run: CheckRun) -> None:
        if corpus := self.plan.corpus:
            step(f"Comparing ids on {count(len(corpus), 'text')} of the corpus")
            reference = self.bundle.tokenizer.reference
            check_ids(served_encoder(run.served), corpus, reference(corpus), reference)

    @staticmethod
    def check_tokenize(run: CheckRun, signature: str = "tokenize") -> None:
        encode = served_encoder(run.served, signature)
        check_ids(encode, run.expected.texts, run.expected.ids, run.reference)
        if run.pipeline and signature == "tokenize":
            _check_alone_and_in_shards(run)
        text = next(text for text in run.texts if text)
        reply = run.served.call(signature, request(signature, [b"\xff", text]))
        codes = [error.partition(b":")[0] for error in reply["error"]]
        got = codes, trimmed(reply["token_ids"], reply["length"])
        require(signature, [b"\xff", text], got, ([b"invalid_utf8", b""], [[], run.ids[text]]))

    @classmethod
    def check_serving_default(cls, run: CheckRun) -> None:
        cls.check_tokenize(run, "serving_default")

    @staticmethod
    def check_detokenize(run: CheckRun) -> None:
        decode = run.pipeline and decoding_reference(run.pipeline)
        for text, row in run.replies("detokenize", run.decodable):
            data, ids = bytes(row["text_bytes"]), run.ids[text]
            require("detokenize", text, bytes(row["text"]).decode(), data.decode(errors="replace"))
            if decode:
                require("detokenize", text, data, decode(ids).encode())
            elif run.pipeline:
                wanted = b"".join(run.entries[id_][1] for id_ in ids)
                require(
                    "detokenize", text, data, wanted if run.spelling else wanted.removesuffix(b" ")
                )


def _check_alone_and_in_shards(run: CheckRun) -> None:
    """A short request and a large one each take a way of their own through the graph."""
    longest = run.texts[-1]
    copies = min(600_000 // (len(longest) + 1) + 1, BATCH_ROWS // 2)
    large = [text for short in run.texts[-1 - copies : -1] for text in (longest, short)]
    for texts, requests in (
        (run.texts, lambda all_: [[t] for t in all_]),
        (large, lambda all_: [all_]),
    ):
        encode = served_encoder(run.served, requests=requests)
        check_ids(encode, texts, [run.ids[text] for text in texts], run.reference)


def other_matches(plan: ExportPlan) -> dict[str, int]:
    """For each other mode that the source has, on how many of the texts it gives other ids."""
    counts, texts, own = {}, list(plan.reference_ids), plan.bundle.tokenizer
    for match in () if own.is_vectorizer or own.is_absent else get_args(Match):
        with suppress(InputError):
            if match != own.match:
                other = plan.bundle.source.tokenizer(match, own.parse_special)
                ids = pipeline_reference(other.pipeline)(texts)
                counts[match] = len(differing(texts, ids, list(plan.reference_ids.values())))
    plan.bundle.source.forget_tokenizers()
    return counts


def _fingerprint(pipeline: Pipeline) -> str:
    """Equal for equal entries and merges, whatever order a file lists the entries in."""
    model = pipeline.config["model"]
    scores = model["vocab"] if isinstance(model["vocab"], list) else model.get("proto")
    content = [sorted(pipeline.ids.items()), model.get("merges", scores)]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
