"""Builds `complete` and `complete_ids`, and the `generate` signatures, whose options are fixed."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.errors import InputError, UnsupportedError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import DefaultRank, SignatureBuilder
from tfexport.exporting.signatures.shared import checkpoint_defaults, generation_checks, row_options
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.continuations import greedy_continuation, with_text
from tfexport.exporting.signatures.shared.generator import Generator
from tfexport.exporting.signatures.shared.prompts import Prompts
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.exporting.signatures.shared.row_options import RowOptions
from tfexport.format.manifest_sections import LanguageModelInfo
from tfexport.format.payloads import Tensors, batches, request, trimmed
from tfexport.format.signatures import OPEN_FORMS, SIGNATURES
from tfexport.models.tuned.weights import parameter_count
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.hard_texts import DISPUTED, PROMPTS, sample_texts
from tfexport.sources.references.models import Forward, features
from tfexport.sources.references.parity import excerpt
from tfexport.sources.references.traced_model import CustomForward

# The checks compare at most this many greedy tokens for each prompt.
_GREEDY_STEPS = 12


class GenerateBuilder(SignatureBuilder):
    """Builds the signatures that continue a prompt, for a causal or sequence-to-sequence model."""

    signatures = (*OPEN_FORMS, "complete", "complete_ids")
    default_rank = DefaultRank.GENERATE
    runs_model = True

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan)
        # These are the checkpoint's settings, as the options that a row of `complete` leaves out.
        self._defaults: dict[str, Any] = {}
        model = self.bundle.model
        if model and self.exported_signatures() and not self._ignores_settings:
            self._defaults = checkpoint_defaults.defaults_of(model.generation_config)
            self._require_valid_defaults()

    @property
    def _ignores_settings(self) -> bool:
        assert self.bundle.model
        return self.plan.options.ignore_generation_config or self.bundle.model.ignores_config

    def supported_signatures(self) -> Sequence[str]:
        return self.signatures if self.bundle.generation else ()

    def exported_signatures(self) -> list[str]:
        """Adds `complete` where the checkpoint has settings, since `Client` follows them by it."""
        names = super().exported_signatures()
        if self._defaults:
            names += [OPEN_FORMS[name] for name in names if name in OPEN_FORMS]
        return list(dict.fromkeys(names))

    def function(self, signature: str) -> Callable[..., Outputs]:
        return getattr(self, signature)

    @cached_property
    def _generator(self) -> Generator:
        is_open = not set(self.exported_signatures()) <= OPEN_FORMS.keys()
        return Generator(self.plan, searches_beams=is_open)

    @property
    def _prompts(self) -> Prompts:
        return self._generator.prompts

    def resources(self) -> Sequence[Any]:
        return self._generator.resources()

    def _require_valid_defaults(self) -> None:
        """Refuses settings with which every request would fail."""
        if not self._defaults:
            return
        errors = RowErrors(tf.constant([""]), self.limits)
        self._from_json(errors, tf.constant([""]))
        problem = errors.messages.numpy()[0].decode().partition(": ")[2]
        if not problem and self._defaults.get("num_beams", 1) > self._generator.max_beams:
            problem = f"num_beams may be at most {self._generator.max_beams} on this model's graph"
        if problem:
            raise UnsupportedError(
                f"tfexport cannot follow this model's generation config: {problem}.",
                checkpoint_defaults.IGNORE_THEM,
            )

    @property
    def _forced_first(self) -> dict[str, int]:
        """This is the one option that the `generate` signatures take from the checkpoint."""
        token_id = self._prompts.settings.forced_first_id
        return {} if token_id is None else {"forced_bos_token_id": token_id}

    def _from_json(self, errors: RowErrors, options: tf.Tensor) -> RowOptions:
        defaults = self._defaults | self._forced_first
        end_ids = self._prompts.settings.end_ids
        return row_options.from_json(errors, options, defaults, self._generator.vocab_size, end_ids)

    def serving_default(self, text: tf.Tensor) -> Outputs:
        """Runs `complete` on `text` `[rows]` with no options, and returns `generate`'s outputs."""
        if checkpoint_defaults.changes_greedy_output(self._defaults):
            outputs = self.complete(text, tf.zeros_like(text))
            return {name: x for name, x in outputs.items() if name != "truncated"}
        # This gives the same, and keeps beam search out of an export that has no other use for it.
        max_new_tokens = self.plan.options.max_new_tokens
        defaults = SIGNATURES["generate"].options | {"max_new_tokens": max_new_tokens}
        options = {name: tf.fill(tf.shape(text), value) for name, value in defaults.items()}
        return self.generate(text, **options)

    def complete(self, text: tf.Tensor, options: tf.Tensor) -> Outputs:
        """Continues each prompt in `text` `[rows]`, by its JSON object in `options` `[rows]`.

        Returns the outputs of `generate`, and `truncated` `[rows]`.
        """
        errors = RowErrors(text, self.limits)
        parsed = self._from_json(errors, options)
        may_cut = parsed.numbers["truncation"] > 0
        room = tf.where(may_cut, self._generator.prompt_room(parsed.numbers), tf.int32.max)
        ids, length, was_cut = self._prompts.for_generation(errors, text, room)
        outputs = self._generator(errors, ids, length, parsed, has_all_options=True)
        return outputs | {"truncated": was_cut & errors.ok}

    def complete_ids(self, token_ids: tf.Tensor, length: tf.Tensor, options: tf.Tensor) -> Outputs:
        """Does as `generate_ids`, with the options of `complete`."""
        errors = RowErrors(length, self.limits)
        parsed = self._from_json(errors, options)
        message = "truncation needs a text; cut the ids before you send them"
        errors.add(parsed.numbers["truncation"] > 0, "invalid_option", message)
        return self._generator(errors, token_ids, length, parsed, has_all_options=True)

    def generate(self, text: tf.Tensor, **options: tf.Tensor) -> Outputs:
        """Continues each prompt in `text` `[rows]`. Each option is `[rows]` too.

        Returns `token_ids` `[rows, new tokens]`, and `completion`, `length`, `prompt_length` and
        `finish_reason` `[rows]`.
        """
        errors = RowErrors(text, self.limits)
        ids, length, _ = self._prompts.for_generation(errors, text, tf.int32.max)
        parsed = row_options.from_tensors(errors, options, self._forced_first)
        return self._generator(errors, ids, length, parsed)

    def generate_ids(
        self, token_ids: tf.Tensor, length: tf.Tensor, **options: tf.Tensor
    ) -> Outputs:
        """Continues `token_ids` `[rows, tokens]` of `length` `[rows]`, adding no start token.

        The options and the outputs are those of `generate`.
        """
        errors = RowErrors(length, self.limits)
        parsed = row_options.from_tensors(errors, options, self._forced_first)
        return self._generator(errors, token_ids, length, parsed)

    def generate_until(self, text: tf.Tensor, **options: tf.Tensor) -> Outputs:
        """Runs `generate` on `text` `[rows]`, with `stop` as `[rows, stops]`."""
        return self.generate(text, **options)

    def generate_ids_until(
        self, token_ids: tf.Tensor, length: tf.Tensor, **options: tf.Tensor
    ) -> Outputs:
        """Runs `generate_ids` on `token_ids` `[rows, tokens]`, with `stop` as `[rows, stops]`."""
        return self.generate_ids(token_ids, length, **options)

    def warm_up_request(self, signature: str) -> Tensors:
        if signature == "serving_default":
            # A row that is refused prepares the signature, without a whole generation.
            return request(signature, [b"\xff"])
        rows = [[0, 1, 2]] if "ids" in signature else PROMPTS[:1]
        # The signatures share one decoder, so only the first needs to run it.
        new_tokens = 2 if signature == self.exported_signatures()[0] else 0
        options = {"max_new_tokens": new_tokens, "temperature": 1.0, "top_p": 0.9}
        return request(signature, rows, options=json.dumps(options), **options)

    def manifest_fields(self) -> dict[str, Any]:
        return {"model": self._model_info()}

    def _model_info(self) -> LanguageModelInfo:
        settings = self._prompts.settings
        network = self.plan.network
        assert self.bundle.model
        return LanguageModelInfo(
            architecture=self.bundle.model.architecture,
            parameters=network.parameters - parameter_count(network.sentence),
            context_window=self._prompts.window,
            max_new_tokens=self.plan.options.max_new_tokens,
            prompt_prefix=settings.prompt.prefix,
            prompt_suffix=settings.prompt.suffix,
            end_ids=list(settings.end_ids),
            decoder_start_id=settings.start_id if network.is_seq2seq else None,
            empty_prompt_id=None if network.is_seq2seq else settings.start_id,
            forced_first_id=settings.forced_first_id,
            skipped_ids=list(settings.skipped_ids),
            cleans_spaces=settings.cleans_spaces,
            strips_spaces=settings.strips_spaces,
            unapplied_defaults=self.bundle.model.generation_config
            if self._ignores_settings
            else {},
            generation_defaults=self._defaults,
            max_beams=self._generator.max_beams,
        )

    def user_warnings(self) -> list[str]:
        model = self._model_info()
        messages = []
        if defaults := model.unapplied_defaults:
            listed = ", ".join(f"{name}={excerpt(value)}" for name, value in defaults.items())
            messages.append(
                "generate is greedy unless a request's own options say otherwise, so these "
                f"defaults of the checkpoint do not apply: {listed}."
            )
        assert self.bundle.model
        lengths = self.bundle.model.generation_config
        own_length = lengths.get("max_new_tokens", lengths.get("max_length", 0))
        if self.plan.network.is_seq2seq and own_length > model.max_new_tokens:
            messages.append(
                f"The checkpoint generates up to {own_length} tokens, and this export "
                f"{model.max_new_tokens} unless a request says otherwise. "
                "--max-new-tokens sets that."
            )
        if fault := self.bundle.model.generate_fault:
            messages.append(
                f"KerasHub's generate() {fault}, so its completions differ from this export's, "
                "which follow the model's forward pass."
            )
        if model.prompt_suffix and not self.plan.network.is_seq2seq:
            messages.append(
                f"This tokenizer ends every text with the ids {model.prompt_suffix}, so "
                "generate does too, as in Transformers. To do without them, use generate_ids."
            )
        return messages

    def prepare(self) -> None:
        """Drafts greedy continuations, which a reference can then check in one forward pass."""
        template = self._prompts.settings.prompt
        window = self._prompts.window
        steps = min(_GREEDY_STEPS, window // 4 + 1)
        vocab_size = self.plan.network.vocab_size
        room = window - steps - len(template.prefix) - len(template.suffix)

        def usable_prompts(texts: Sequence[str]) -> dict[str, list[int]]:
            """Maps each of the texts that the model can take to its prompt's ids."""
            texts = [text for text in texts if len(text.encode()) <= self.limits.max_text_bytes]
            usable = {}
            for text, text_ids in zip(texts, self.bundle.tokenizer.reference(texts), strict=True):
                ids = [*template.prefix, *text_ids, *template.suffix]
                if 0 < len(text_ids) <= room and min(ids) >= 0 and max(ids) < vocab_size:
                    usable[text] = ids
            return usable

        prompts = usable_prompts(PROMPTS)
        if not prompts:
            prompts = dict(list(usable_prompts(sample_texts()).items())[: len(PROMPTS)])
        if not prompts:
            raise InputError(
                f"The model has {vocab_size:,} embeddings and a window of {window}, and takes none "
                "of this tokenizer's prompts. Attach the tokenizer that the model was trained with."
            )
        prompts |= usable_prompts([DISPUTED, *self.plan.long_texts(room), *self.plan.sample])
        # This maps each text to its prompt's ids and its draft's.
        self._drafts: dict[str, tuple[list[int], list[int]]] = {}
        cases = list(prompts.items())
        sizes = [len(ids) + steps for _, ids in cases]
        for batch in batches(sizes, area=self.limits.max_model_tokens // 4):
            drafts = self._draft([ids for _, ids in cases[batch]], steps)
            for (text, prompt), draft in zip(cases[batch], drafts, strict=True):
                self._drafts[text] = prompt, draft

    def _draft(self, prompts: list[list[int]], steps: int) -> list[list[int]]:
        """Returns the export's greedy ids for each prompt, to check at most `steps` steps.

        A draft is one id short, since the reference's pass gives the step after its last id too.
        """
        # One pass cannot check the steps on both sides of the length at which LongRoPE changes.
        short_length = self.plan.network.short_length or 0
        num_steps = [
            min(steps, max(short_length - len(ids), 1)) if len(ids) <= short_length else steps
            for ids in prompts
        ]
        tensors = request("generate_ids", prompts, max_new_tokens=[n - 1 for n in num_steps])
        reply = self.generate_ids(**{k: tf.constant(v) for k, v in tensors.items()})
        return trimmed(reply["token_ids"].numpy(), reply["length"].numpy())

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        settings = self._prompts.settings
        rows = []
        for prompt, draft in self._drafts.values():
            if self.plan.network.is_seq2seq:
                assert settings.start_id is not None
                rows.append(features(prompt, decoder_ids=[settings.start_id, *draft]))
            else:
                rows.append(features(prompt + draft))
        counts = [len(draft) + 1 for _, draft in self._drafts.values()]
        # Both have an array `[steps, vocabulary]` for each row. `score` must give the first, and
        # decoding chooses by the second.
        all_logprobs = forward.next_tokens(rows, counts)
        all_scores = all_logprobs
        if isinstance(forward, CustomForward):
            all_scores = forward.generation_steps(rows, counts)
        cases = zip(self._drafts.items(), all_scores, all_logprobs, strict=True)
        for (text, (prompt, draft)), scores, logprobs in cases:
            if settings.forced_first_id is not None:
                is_forced = np.arange(scores.shape[1]) == settings.forced_first_id
                scores[0] = np.where(is_forced, 0, -1e9)
            case = greedy_continuation(prompt, draft, scores, logprobs)
            expected.continuations[text] = with_text(case, settings, self.plan.network.is_seq2seq)
        if self._generator.max_beams > 1 or self._defaults:
            prompts = {text: prompt for text, (prompt, _) in self._drafts.items()}
            generation_checks.record_generated(
                expected, forward, prompts, self._model_info(), self.plan
            )

    check_serving_default = staticmethod(generation_checks.check_serving_default)

    @staticmethod
    def check_complete(run: CheckRun) -> None:
        generation_checks.check_open(run, "complete")

    @staticmethod
    def check_complete_ids(run: CheckRun) -> None:
        generation_checks.check_open(run, "complete_ids")

    @staticmethod
    def check_generate(run: CheckRun) -> None:
        generation_checks.check_greedy(run, "generate")

    @staticmethod
    def check_generate_ids(run: CheckRun) -> None:
        generation_checks.check_greedy(run, "generate_ids")

    @staticmethod
    def check_generate_until(run: CheckRun) -> None:
        generation_checks.check_stops(run, "generate_until")

    @staticmethod
    def check_generate_ids_until(run: CheckRun) -> None:
        generation_checks.check_stops(run, "generate_ids_until")
