"""Builds `encode`, which gives the embedding of `SentenceTransformer.encode`, prompts included."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import DefaultRank, SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.exporting.signatures.shared.text_encoder import TextEncoder, json_ready
from tfexport.format.manifest_sections import SentenceInfo
from tfexport.models.hidden_states import HiddenStates
from tfexport.models.tuned.heads import sentence_embedding
from tfexport.models.tuned.weights import SentenceHead
from tfexport.sources.preprocessors import Case
from tfexport.sources.references import heads
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.hard_texts import PROMPTS
from tfexport.sources.references.models import Forward, SentenceReference
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.pipeline import Pipeline, flatten_sequence
from tfexport.tokenizer.reader import describe

# Only this many named prompts are checked, since some models have dozens.
_CHECKED_PROMPTS = 6


def lower_cases(plan: ExportPlan) -> bool:
    """Tells whether the model's `do_lower_case` is set, and its tokenizer does not lower-case."""
    normalizers = flatten_sequence(
        plan.bundle.tokenizer.pipeline.config["normalizer"], "normalizers"
    )
    tokenizer_does = any(
        part["type"] == "Lowercase" or part.get("lowercase") for part in normalizers
    )
    return bool(
        plan.network.sentence and plan.network.sentence.settings.lower_case and not tokenizer_does
    )


def embed_gives_sentence(plan: ExportPlan) -> bool:
    """Tells whether `embed` runs the same ids as `encode`, and so can give its embedding too."""
    head = plan.network.sentence
    return bool(head and not (head.settings.default_prompt or lower_cases(plan)))


def sentence_transformers_of(plan: ExportPlan, forward: Forward) -> SentenceReference | None:
    """Returns sentence-transformers as a reference, if it is there and tokenizes as we do."""
    reads_alike = (
        plan.bundle.tokenizer.match == "original" and plan.options.special_tokens == "parse"
    )
    return getattr(forward, "sentence_transformers", None) if reads_alike else None


def prompted(
    errors: RowErrors, text: tf.Tensor, prompt_name: tf.Tensor, prompts: dict[str, str]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns each checked text after its prompt, and that prompt's index. All are `[rows]`."""
    text = errors.checked_text(text)
    matches_name = tf.equal(prompt_name[:, None], list(prompts))
    message = "prompt_name must be empty"
    if names := [name for name in prompts if name]:
        message += f", or one of {', '.join(names)}"
    errors.add(~tf.reduce_any(matches_name, 1), "invalid_option", message)
    prompt_index = tf.argmax(tf.cast(matches_name, tf.int32), 1)
    return errors.clear(tf.gather(list(prompts.values()), prompt_index) + text), prompt_index


class EncodeBuilder(SignatureBuilder):
    """Builds `encode`, for a model that has a pooling of its own, as in sentence-transformers."""

    signatures = ("encode",)
    default_rank = DefaultRank.ENCODE
    builds_on = "embed"
    runs_model = True

    def function(self, signature: str) -> Callable[..., Outputs]:
        return getattr(self, signature)

    def supported_signatures(self) -> Sequence[str]:
        return self.signatures if self.bundle.model and self.plan.network.sentence else ()

    @property
    def _head(self) -> SentenceHead:
        """This describes the head. Its weights are not read yet."""
        assert self.plan.network.sentence
        return self.plan.network.sentence

    @cached_property
    def _lower_tokenizer(self) -> GraphTokenizer | None:
        """This is the tokenizer with lower-casing added, if the model needs that.

        sentence-transformers adds it as a normalizer, so special tokens keep their case.
        """
        if not lower_cases(self.plan):
            return None
        config = self.bundle.tokenizer.pipeline.config
        steps = [{"type": "Lowercase"}, *flatten_sequence(config["normalizer"], "normalizers")]
        lowered = config | {"normalizer": {"type": "Sequence", "normalizers": steps}}
        return GraphTokenizer(describe(Pipeline.from_config(lowered)), self.plan.tokenizer)

    @cached_property
    def _encoder(self) -> TextEncoder:
        if self._lower_tokenizer:
            return TextEncoder(self.plan, self._lower_tokenizer)
        return self.plan.shared(TextEncoder)

    def resources(self) -> Sequence[Any]:
        return self._lower_tokenizer.resources if self._lower_tokenizer else ()

    @property
    def _prompts(self) -> dict[str, str]:
        return self._head.settings.by_name

    def _with_model_case(self, text: str) -> str:
        """Lower-cases `text`, which has no special token, for the references if the graph does."""
        return "".join(map(str.lower, text)) if lower_cases(self.plan) else text

    def _prompt_ids(self, prompt: str) -> list[int]:
        return self.bundle.tokenizer.reference([self._with_model_case(prompt)])[0]

    def _num_unpooled_tokens(self, prompt: str) -> int:
        """Returns how many leading tokens the pooling leaves out for `prompt`.

        sentence-transformers tokenizes the prompt alone, and does not count a special last token.
        """
        if self._head.settings.pools_prompt or not prompt:
            return 0
        template = self.bundle.model_template
        ids = [*template.prefix, *self._prompt_ids(prompt)[: template.room()], *template.suffix]
        ends_in_special = ids[-1] in self.bundle.tokenizer.control_tokens.values()
        return len(ids) - 1 if ends_in_special else len(ids)

    def encode(self, text: tf.Tensor, prompt_name: tf.Tensor) -> Outputs:
        """Embeds each of `text` after the prompt that `prompt_name` names. Both are `[rows]`.

        Returns `embedding` `[rows, dimensions]` and `truncated` `[rows]`.
        """
        errors = RowErrors(text, self.limits)
        _, vectors, truncated = self._run(errors, text, prompt_name)
        return errors.reply(embedding=vectors[:, : self._dimensions], truncated=truncated)

    def serving_default(self, text: tf.Tensor) -> Outputs:
        """Embeds `text` `[rows]` with the default prompt.

        Returns the outputs of `embed`, with `encode`'s vector `[rows, dimensions]` as `embedding`.
        """
        errors = RowErrors(text, self.limits, padded_outputs=2)
        states, vectors, truncated = self._run(errors, text, tf.zeros_like(text))
        optional = {"sentence_embedding": vectors} if embed_gives_sentence(self.plan) else {}
        return errors.reply(
            embedding=vectors[:, : self._dimensions],
            distance_from_unknown=self._encoder.distance_from_unknown(errors, states),
            truncated=truncated,
            **optional,
        )

    def _run(
        self, errors: RowErrors, text: tf.Tensor, prompt_name: tf.Tensor
    ) -> tuple[HiddenStates, tf.Tensor, tf.Tensor]:
        """Runs the model on each prompt and text. `text` and `prompt_name` are `[rows]`.

        Returns the hidden states, the vectors `[rows, width]` before `truncate_dim` cuts them, and
        which texts were truncated, `[rows]`.
        """
        head = self.plan.network.loaded_weights().sentence
        prompts = self._prompts
        text, prompt_index = prompted(errors, text, prompt_name, prompts)
        # The tokenizers that these two use must be built and run outside the trace.
        with tf.init_scope():
            unpooled = [self._num_unpooled_tokens(prompt) for prompt in prompts.values()]
            encoder = self._encoder
        skipped = tf.gather(unpooled, prompt_index)
        states, truncated = encoder.encode(errors, [text], skipped=skipped)
        assert head
        vectors = sentence_embedding(head, states.pools)
        return states, encoder.in_row_order(errors, states, vectors), truncated

    @property
    def _dimensions(self) -> int:
        """This is the size of `encode`'s vector, after any dense layers and `truncate_dim`."""
        head = self._head
        network = self.plan.network
        width = network.head_output_width or network.width * len(head.poolings)
        width = head.dense_widths[-1] if head.dense_widths else width
        return min(width, head.settings.truncate_dim or width)

    def manifest_fields(self) -> dict[str, Any]:
        settings = self._head.settings
        sentence = SentenceInfo(
            dimensions=self._dimensions,
            pooling=list(self._head.poolings),
            normalize=self._head.normalize,
            prompts=settings.prompts,
            default_prompt_name=settings.default_prompt_name,
            include_prompt=settings.pools_prompt,
            do_lower_case=settings.lower_case,
            prompt_tokens=max(len(self._prompt_ids(text)) for text in self._prompts.values()),
        )
        return {"sentence": sentence}

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        encoder = self.plan.shared(TextEncoder)
        library = sentence_transformers_of(self.plan, forward)
        texts = [*PROMPTS, *encoder.long_texts(), *self.plan.sample]
        if lower_cases(self.plan) and not library:
            tokens = self.bundle.tokenizer.control_tokens
            texts = [text for text in texts if not any(token in text for token in tokens)]
        named = [name for name, prompt in self._prompts.items() if prompt and name]
        requests = [(text, "") for text in texts]
        requests += [(PROMPTS[0], name) for name in named[:_CHECKED_PROMPTS]]
        # This maps the text that the model reads to the request's text and prompt name.
        cases: dict[Case, tuple[str, str]] = {}
        for text, name in requests:
            cases[(self._with_model_case(self._prompts[name] + text),)] = text, name
        skipped = {
            case: self._num_unpooled_tokens(self._prompts[name])
            for case, (_, name) in cases.items()
        }
        rows = encoder.rows_of(list(cases))
        # The graph refuses a row that has no token left to pool.
        rows = {case: row for case, row in rows.items() if skipped[case] < len(row["token_ids"])}
        if library:
            window = self.plan.options.sequence_length
            vectors = library.embed([cases[case] for case in rows], window)
        else:
            encoded = zip(rows.items(), forward.encode(list(rows.values())), strict=True)
            vectors = [
                heads.sentence_embedding(self._head, row, states, skipped[case])[: self._dimensions]
                for (case, row), states in encoded
            ]
        expected.encoder["encode"] = []
        for case, vector in zip(rows, vectors, strict=True):
            text, name = cases[case]
            answer = json_ready({"text": text, "prompt_name": name, "embedding": vector})
            expected.encoder["encode"].append(encoder.case(case) | answer)

    @staticmethod
    def check_encode(run: CheckRun) -> None:
        for case, row in run.answers("encode", "encode"):
            run.require_close("encode", "embedding", case, row["embedding"])

    @staticmethod
    def check_serving_default(run: CheckRun) -> None:
        cases = [case for case in run.expected.encoder["encode"] if not case["prompt_name"]]
        for case, row in run.replies_to("serving_default", cases):
            run.require_close("serving_default", "embedding", case, row["embedding"])
