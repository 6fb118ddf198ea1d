"""Builds `tokenize` and `detokenize`, on the rebuilt tokenizer or on KerasHub's own graph."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, get_args

import tensorflow as tf

from tfexport.errors import InputError
from tfexport.exporting.plan import ExportPlan, KerasGraphTokenizer
from tfexport.exporting.signatures.base import DefaultRank, SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.format.limits import BATCH_ROWS
from tfexport.format.manifest_sections import TokenizerInfo
from tfexport.format.options import Match
from tfexport.format.payloads import request, trimmed
from tfexport.ops import utf8
from tfexport.ops.ragged import lengths_of, to_dense
from tfexport.progress import count, step
from tfexport.sources.references.drift import keras_hub_recipe
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import check_ids, differing, require, served_encoder
from tfexport.sources.references.pipelines import decoding_reference, pipeline_reference
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.pipeline import Pipeline

# A request of about this many characters is large enough for the graph to split it into shards.
_LARGE_REQUEST_CHARACTERS = 600_000


class TokenizeBuilder(SignatureBuilder):
    """Builds `tokenize` and `detokenize`, and stores the reference ids that other checks use."""

    signatures = ("tokenize", "detokenize")
    default_rank = DefaultRank.TOKENIZE

    def supported_signatures(self) -> Sequence[str]:
        if self.bundle.tokenizer.is_absent:
            return ()
        return ("tokenize",) if self.bundle.tokenizer.is_vectorizer else self.signatures

    def tokenize(self, text: tf.Tensor) -> Outputs:
        """Returns `token_ids` `[rows, tokens]` and `length` `[rows]` for `text` `[rows]`.

        No start or end token is added.
        """

        def with_checks() -> Outputs:
            errors = RowErrors(text, self.limits)
            return errors.ids_reply(*self.plan.tokenizer.ids(errors.checked_text(text)))

        def on_fast_path() -> Outputs:
            assert fast_path
            ids, splits = fast_path.ids(text)
            return {
                "token_ids": to_dense(ids, splits),
                "length": lengths_of(splits),
                "error": tf.fill(tf.shape(text), ""),
            }

        fast_path = self.plan.tokenizer.fast_path()
        if not fast_path:
            return with_checks()
        is_fast = fast_path.accepts_batch(text, self.limits.max_text_bytes)
        return tf.cond(is_fast, on_fast_path, with_checks)

    def detokenize(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        """Decodes `token_ids` `[rows, tokens]` of `length` `[rows]`.

        Returns `text_bytes` `[rows]`, which is exact, and `text` `[rows]`, which is valid UTF-8.
        """
        errors = RowErrors(length, self.limits)
        tokenizer: GraphTokenizer | KerasGraphTokenizer = self.plan.tokenizer
        if not isinstance(tokenizer, KerasGraphTokenizer):
            ids, length = errors.spellable_ids(token_ids, length, tokenizer.detokenizer)
            data = tokenizer.detokenizer.decode(ids, length)
        else:
            vocab_size = tokenizer.layer.vocabulary_size()
            ids, length = errors.checked_ids(
                token_ids, length, lambda ids: (ids >= 0) & (ids < vocab_size)
            )
            data = tokenizer.layer.detokenize(tf.RaggedTensor.from_tensor(ids, length))
        return errors.reply(text=utf8.repair(data), text_bytes=data)

    def manifest_fields(self) -> dict[str, Any]:
        tokenizer = self.bundle.tokenizer
        if not self.plan.is_rebuilt:
            layer = "TextVectorization" if tokenizer.is_vectorizer else None
            return {"tokenizer": TokenizerInfo(int(tokenizer.keras.vocabulary_size()), layer=layer)}
        class_name = (
            None if tokenizer.transformers is None else type(tokenizer.transformers).__name__
        )
        section = TokenizerInfo(
            vocabulary_size=len(tokenizer.pipeline.ids),
            fingerprint=_fingerprint(tokenizer.pipeline),
            prefix=self.bundle.template.prefix,
            end_id=tokenizer.end_id,
            transformers_class=class_name,
        )
        return {"tokenizer": section}

    def user_warnings(self) -> list[str]:
        source = self.bundle.source
        tokenizer = self.bundle.tokenizer
        if tokenizer.is_vectorizer:
            return []
        if not self.plan.is_rebuilt:
            return [
                "This export keeps KerasHub's own graph. Its cache grows with every new word for "
                "as long as the server runs, and it loses or forges text at ६, Ĵ and NUL."
            ]
        if source.match_warning and not self.plan.options.match:
            return [source.match_warning]
        return source.tokenizer_warnings(tokenizer)

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        tokenizer = self.bundle.tokenizer
        expected.texts = list(self.plan.reference_ids)
        expected.ids = list(self.plan.reference_ids.values())
        expected.pipeline = tokenizer.pipeline if tokenizer.pipeline.ids else None
        template = self.bundle.template.stored()
        if template and self.plan.is_rebuilt and self.bundle.source.frames_text:
            tokens = tokenizer.special_tokens_map
            expected.preprocessor = {"template": template, "special_tokens_map": tokens}
        if (
            tokenizer.keras is not None
            and tokenizer.pipeline.is_byte_level
            and tokenizer.match != "original"
        ):
            expected.keras_hub = keras_hub_recipe(tokenizer.keras, tokenizer.parse_special)

    def check_at_export(self, run: CheckRun) -> None:
        """Compares the ids with the reference's on the user's corpus, if one was given."""
        if corpus := self.plan.corpus:
            step(f"Comparing ids on {count(len(corpus), 'text')} of the corpus")
            reference = self.bundle.tokenizer.reference
            check_ids(served_encoder(run.served), corpus, reference(corpus), reference)

    @staticmethod
    def check_tokenize(run: CheckRun, signature: str = "tokenize") -> None:
        """Checks the ids of every stored text, and that a bad row does not fail its neighbour."""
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
                if not run.spelling:
                    wanted = wanted.removesuffix(b" ")
                require("detokenize", text, data, wanted)


def _check_alone_and_in_shards(run: CheckRun) -> None:
    """Checks requests of one text and one large request, which take other paths in the graph."""
    encode_alone = served_encoder(run.served, requests=lambda texts: [[text] for text in texts])
    check_ids(encode_alone, run.texts, [run.ids[text] for text in run.texts], run.reference)

    longest = run.texts[-1]
    copies = min(_LARGE_REQUEST_CHARACTERS // (len(longest) + 1) + 1, BATCH_ROWS // 2)
    large_request = []
    for shorter in run.texts[-1 - copies : -1]:
        large_request += [longest, shorter]
    encode_together = served_encoder(run.served, requests=lambda texts: [texts])
    wanted = [run.ids[text] for text in large_request]
    check_ids(encode_together, large_request, wanted, run.reference)


def other_matches(plan: ExportPlan) -> dict[str, int]:
    """Counts, for each other `--match` that the source has, the texts that get other ids."""
    texts = list(plan.reference_ids)
    tokenizer = plan.bundle.tokenizer
    counts = {}
    if not (tokenizer.is_vectorizer or tokenizer.is_absent):
        for match in get_args(Match):
            if match == tokenizer.match:
                continue
            # A source need not have every match.
            with suppress(InputError):
                other = plan.bundle.source.tokenizer(match, tokenizer.parse_special)
                ids = pipeline_reference(other.pipeline)(texts)
                counts[match] = len(differing(texts, ids, list(plan.reference_ids.values())))
    plan.bundle.source.forget_tokenizers()
    return counts


def _fingerprint(pipeline: Pipeline) -> str:
    """Returns a hash of the vocabulary and merges, whatever order a file lists the tokens in."""
    model = pipeline.config["model"]
    scores = model["vocab"] if isinstance(model["vocab"], list) else model.get("proto")
    content = [sorted(pipeline.ids.items()), model.get("merges", scores)]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
