"""`encode`: the embedding that `SentenceTransformer.encode` gives, prompts and all."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import Task
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.pooled_states import TextEncoder, plain
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs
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
from tfexport.tokenizer.pipeline import Pipeline, flattened
from tfexport.tokenizer.reader import describe

# Some models have a prompt for each of dozens of tasks.
_CHECKED_PROMPTS = 6


def lower_cases(plan: ExportPlan) -> bool:
    """Whether the folder's `do_lower_case` does something that its tokenizer does not."""
    parts = flattened(plan.bundle.tokenizer.pipeline.config["normalizer"], "normalizers")
    is_done = any(part["type"] == "Lowercase" or part.get("lowercase") for part in parts)
    return bool(plan.network.sentence and plan.network.sentence.settings.lower_case and not is_done)


def embed_gives_sentence(plan: ExportPlan) -> bool:
    """Tells whether the model's own embedding is one of the very ids that `embed` runs."""
    head = plan.network.sentence
    return bool(head and not (head.settings.default_prompt or lower_cases(plan)))


def sentence_transformers_of(plan: ExportPlan, forward: Forward) -> SentenceReference | None:
    """Returns that library as a reference, if it is there and reads text as the export does."""
    reads_alike = (
        plan.bundle.tokenizer.match == "original" and plan.options.special_tokens == "parse"
    )
    return getattr(forward, "sentence_transformers", None) if reads_alike else None


class SentenceEncoding(Task):
    signatures = ("encode",)
    default_rank, builds_on, runs_model = 5, "embed", True

    def function(self, signature: str) -> Callable[..., Outputs]:
        return getattr(self, signature)

    def available(self) -> Sequence[str]:
        return self.signatures if self.bundle.model and self.plan.network.sentence else ()

    @property
    def _head(self) -> SentenceHead:
        """With its weights unread."""
        assert self.plan.network.sentence
        return self.plan.network.sentence

    @cached_property
    def _lower_tokenizer(self) -> GraphTokenizer | None:
        """sentence-transformers adds this normalizer, so special tokens keep their case."""
        if not lower_cases(self.plan):
            return None
        config = self.bundle.tokenizer.pipeline.config
        steps = [{"type": "Lowercase"}, *flattened(config["normalizer"], "normalizers")]
        lowered = config | {"normalizer": {"type": "Sequence", "normalizers": steps}}
        return GraphTokenizer(describe(Pipeline.from_config(lowered)), self.plan.tokenizer)

    @cached_property
    def _encoder(self) -> TextEncoder:
        own = self._lower_tokenizer
        return TextEncoder(self.plan, own) if own else self.plan.shared(TextEncoder)

    def resources(self) -> Sequence[Any]:
        return self._lower_tokenizer.resources if self._lower_tokenizer else ()

    @cached_property
    def _prompts(self) -> dict[str, str]:
        """The empty name stands for the default."""
        return self._head.settings.prompts | {"": self._head.settings.default_prompt}

    def _as_read(self, text: str) -> str:
        """For the references, and only for texts with no special token."""
        return "".join(map(str.lower, text)) if lower_cases(self.plan) else text

    def _prompt_ids(self, prompt: str) -> list[int]:
        return self.bundle.tokenizer.reference([self._as_read(prompt)])[0]

    def _skipped(self, prompt: str) -> int:
        """sentence-transformers counts the prompt's tokens alone, less a special last one."""
        if self._head.settings.pools_prompt or not prompt:
            return 0
        template = self.bundle.model_template
        ids = [*template.prefix, *self._prompt_ids(prompt)[: template.room()], *template.suffix]
        return len(ids) - (ids[-1] in self.bundle.tokenizer.control_tokens.values())

    def encode(self, text: tf.Tensor, prompt_name: tf.Tensor) -> Outputs:
        errors = Errors(text, self.limits)
        _, vectors, truncated = self._run(errors, text, prompt_name)
        return errors.reply(embedding=vectors[:, : self._dimensions], truncated=truncated)

    def serving_default(self, text: tf.Tensor) -> Outputs:
        """Gives the outputs of `embed`, with `encode`'s vector `[B, D]` as the `embedding`."""
        errors = Errors(text, self.limits, padded_outputs=2)
        states, vectors, truncated = self._run(errors, text, tf.zeros_like(text))
        return errors.reply(
            embedding=vectors[:, : self._dimensions],
            distance_from_unknown=self._encoder.distance_from_unknown(errors, states),
            truncated=truncated,
            **{"sentence_embedding": vectors} if embed_gives_sentence(self.plan) else {},
        )

    def _run(
        self, errors: Errors, text: tf.Tensor, prompt_name: tf.Tensor
    ) -> tuple[HiddenStates, tf.Tensor, tf.Tensor]:
        """Returns the states, the uncut vectors `[B, D]`, and which texts were truncated, `[B]`."""
        head, prompts = self.plan.network.heads(), self._prompts
        text = errors.checked_text(text)
        is_named = tf.equal(prompt_name[:, None], list(prompts))
        names = ", ".join(filter(None, prompts))
        message = f"prompt_name must be empty{f', or one of {names}' * bool(names)}"
        errors.add(~tf.reduce_any(is_named, 1), "invalid_option", message)
        which = tf.argmax(tf.cast(is_named, tf.int32), 1)
        text = errors.clear(tf.gather(list(prompts.values()), which) + text)
        with tf.init_scope():
            counts, encoder = [self._skipped(prompt) for prompt in prompts.values()], self._encoder
        states, truncated = encoder.encode(errors, [text], skipped=tf.gather(counts, which))
        assert head.sentence
        vectors = sentence_embedding(head.sentence, states.pools)
        return states, encoder.by_row(errors, states, vectors), truncated

    @property
    def _dimensions(self) -> int:
        head, network = self._head, self.plan.network
        width = network.own_width or network.width * len(head.poolings)
        width = head.dense_widths[-1] if head.dense_widths else width
        return min(width, head.settings.truncate_dim or width)

    def facts(self) -> dict[str, Any]:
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

    def record(self, expected: Expected, forward: Forward) -> None:
        encoder = self.plan.shared(TextEncoder)
        library = sentence_transformers_of(self.plan, forward)
        texts = [*PROMPTS, *encoder.long_texts(), *self.plan.sample]
        if lower_cases(self.plan) and not library:
            tokens = self.bundle.tokenizer.control_tokens
            texts = [text for text in texts if not any(token in text for token in tokens)]
        named = [name for name, prompt in self._prompts.items() if prompt and name]
        asked = [(text, "") for text in texts]
        asked += [(PROMPTS[0], name) for name in named[:_CHECKED_PROMPTS]]
        cases: dict[Case, tuple[str, str]]
        cases = {(self._as_read(self._prompts[name] + text),): (text, name) for text, name in asked}
        skipped = {case: self._skipped(self._prompts[name]) for case, (_, name) in cases.items()}
        rows = encoder.rows_of(list(cases))
        rows = {case: row for case, row in rows.items() if skipped[case] < len(row["token_ids"])}
        if library:
            window = self.plan.options.sequence_length
            vectors = library.embed([cases[case] for case in rows], window)
        else:
            found = zip(rows.items(), forward.encode(list(rows.values())), strict=True)
            vectors = [
                heads.sentence_embedding(self._head, row, states, skipped[case])[: self._dimensions]
                for (case, row), states in found
            ]
        expected.encoder["encode"] = [
            encoder.case(case)
            | plain({"text": cases[case][0], "prompt_name": cases[case][1], "embedding": vector})
            for case, vector in zip(rows, vectors, strict=True)
        ]

    @staticmethod
    def check_encode(run: CheckRun) -> None:
        for case, row in run.answers("encode", "encode"):
            run.require_close("encode", "embedding", case, row["embedding"])

    @staticmethod
    def check_serving_default(run: CheckRun) -> None:
        cases = [case for case in run.expected.encoder["encode"] if not case["prompt_name"]]
        for case, row in run.replies_to("serving_default", cases):
            run.require_close("serving_default", "embedding", case, row["embedding"])
