"""Builds `generate` and `generate_ids`, and their `_until` forms with several stop strings."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.errors import InputError
from tfexport.exporting.signatures.base import DefaultRank, SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.continuations import (
    greedy_continuation,
    require_continuations,
    with_text,
)
from tfexport.exporting.signatures.shared.prompts import Prompts
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors, widest
from tfexport.format.manifest_sections import LanguageModelInfo
from tfexport.format.payloads import Tensors, batches, request, trimmed
from tfexport.format.signatures import SIGNATURES
from tfexport.models.decoding.output_processor import STOP_SEPARATOR, Completions, OutputProcessor
from tfexport.models.decoding.sampling import SamplingParams, draw_seeds
from tfexport.models.decoding.scheduler import Scheduler
from tfexport.models.tuned.weights import parameter_count
from tfexport.ops import utf8
from tfexport.ops.resources import resources_in
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.hard_texts import DISPUTED, PROMPTS, sample_texts
from tfexport.sources.references.models import Forward, features
from tfexport.sources.references.parity import ask, excerpt, require
from tfexport.sources.references.traced_model import CustomForward
from tfexport.tokenizer.detokenizer import Detokenizer, clean_up_spaces
from tfexport.tokenizer.reader import describe

# A row may have this many stop strings, of this many bytes each.
MAX_STOPS = 16
MAX_STOP_BYTES = 1024
# Empty strings may pad a row of stops. Past this many columns, all must be empty.
_STOP_COLUMNS = 4 * MAX_STOPS
# The checks compare at most this many greedy tokens for each prompt.
_GREEDY_STEPS = 12


class GenerateBuilder(SignatureBuilder):
    """Builds the signatures that continue a prompt, for a causal or sequence-to-sequence model."""

    signatures = ("generate", "generate_ids", "generate_until", "generate_ids_until")
    default_rank = DefaultRank.GENERATE
    runs_model = True

    def supported_signatures(self) -> Sequence[str]:
        return self.signatures if self.bundle.generation else ()

    def function(self, signature: str) -> Callable[..., Outputs]:
        return getattr(self, signature)

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self.plan)

    @cached_property
    def _output_processor(self) -> OutputProcessor:
        settings = self._prompts.settings
        return OutputProcessor(settings, self._detokenizer, self.plan.network.is_seq2seq)

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        target = self._prompts.settings.target_pipeline
        with tf.init_scope():
            return Detokenizer(describe(target)) if target else self.plan.tokenizer.detokenizer

    @cached_property
    def _scheduler(self) -> Scheduler:
        network = self.plan.network
        return Scheduler(network.stepper(self._output_processor), network.needs_optimizer)

    def resources(self) -> Sequence[Any]:
        return [*self._scheduler.variables, *resources_in(self._detokenizer)]

    @cached_property
    def _run(self) -> Any:
        """This is the decoding loop, traced once so that the archive holds one copy of it.

        It takes the prompts' ids `[rows, tokens]`, and then their lengths, the most new tokens, the
        joined stop strings and the sampling options, each `[rows]`.
        """
        output_processor = self._output_processor
        scheduler = self._scheduler

        def run(*request: Any) -> Completions:
            rows, source = output_processor.start(*request)
            return output_processor.completions(scheduler.generate(rows, source), rows.length)

        ints = tf.TensorSpec([None], tf.int32)
        floats = tf.TensorSpec([None], tf.float32)
        ids = tf.TensorSpec([None, None], tf.int32)
        stop = tf.TensorSpec([None], tf.string)
        return tf.function(
            run,
            input_signature=[
                ids,
                ints,
                ints,
                stop,
                SamplingParams(floats, ints, floats, floats, ints),
            ],
            autograph=False,
        )

    def serving_default(self, text: tf.Tensor) -> Outputs:
        """Runs `generate` greedily on `text` `[rows]`, with the export's `max_new_tokens`."""
        max_new_tokens = self.plan.options.max_new_tokens
        defaults = SIGNATURES["generate"].options | {"max_new_tokens": max_new_tokens}
        options = {name: tf.fill(tf.shape(text), value) for name, value in defaults.items()}
        return self.generate(text, **options)

    def generate(self, text: tf.Tensor, **options: tf.Tensor) -> Outputs:
        """Continues each prompt in `text` `[rows]`. Each option is `[rows]` too.

        Returns `token_ids` `[rows, new tokens]`, and `completion`, `length`, `prompt_length` and
        `finish_reason` `[rows]`.
        """
        errors = RowErrors(text, self.limits)
        settings = self._prompts.settings
        ids, length = self._prompts.from_text(errors, text, settings.prompt)
        if settings.start_id is not None and not self.plan.network.is_seq2seq:
            # As in Transformers, an empty prompt becomes the start token.
            ids = tf.where(length[:, None] > 0, tf.pad(ids, [[0, 0], [0, 1]]), settings.start_id)
            length = tf.maximum(length, 1)
        return self._continue(errors, ids, length, **options)

    def generate_ids(
        self, token_ids: tf.Tensor, length: tf.Tensor, **options: tf.Tensor
    ) -> Outputs:
        """Continues `token_ids` `[rows, tokens]` of `length` `[rows]`, adding no start token.

        The options and the outputs are those of `generate`.
        """
        return self._continue(RowErrors(length, self.limits), token_ids, length, **options)

    def generate_until(self, text: tf.Tensor, **options: tf.Tensor) -> Outputs:
        """Runs `generate` on `text` `[rows]`, with `stop` as `[rows, stops]`."""
        return self.generate(text, **options)

    def generate_ids_until(
        self, token_ids: tf.Tensor, length: tf.Tensor, **options: tf.Tensor
    ) -> Outputs:
        """Runs `generate_ids` on `token_ids` `[rows, tokens]`, with `stop` as `[rows, stops]`."""
        return self.generate_ids(token_ids, length, **options)

    def _continue(
        self,
        errors: RowErrors,
        ids: tf.Tensor,
        length: tf.Tensor,
        max_new_tokens: tf.Tensor,
        stop: tf.Tensor,
        **options: tf.Tensor,
    ) -> Outputs:
        """Checks the request, runs the decoding loop, and returns the outputs of `generate`.

        `ids` is `[rows, tokens]`, `stop` is `[rows]` or `[rows, stops]`, and the rest are `[rows]`.
        """
        ids, length = self._prompts.checked(errors, ids, length)
        errors.add(tf.equal(length, 0), "empty_prompt", "the prompt needs at least one token")
        sampling = SamplingParams(**options)
        _check_options(errors, max_new_tokens, sampling)
        stop = _joined_stops(errors, stop)
        # A sequence-to-sequence model's decoder holds only its start token, not the prompt.
        used_window = 1 if self.plan.network.is_seq2seq else length
        new_tokens = tf.minimum(max_new_tokens, self._prompts.window - used_window)
        limit = self.limits.new_token_limit
        message = f"a row may ask for at most {limit} new tokens; lower max_new_tokens"
        errors.add(new_tokens > limit, "too_many_new_tokens", message)
        errors.check_width(used_window + new_tokens)
        errors.check_model_tokens(length + new_tokens)
        length = errors.clear(length)
        new_tokens = errors.clear(new_tokens)
        sampling = sampling._replace(seed=draw_seeds(sampling.seed))
        # Outside an export, tracing would take longer than one call does.
        run = self._run.python_function if tf.executing_eagerly() else self._run
        completions: Completions = run(ids[:, : widest(length)], length, new_tokens, stop, sampling)
        text = utf8.repair(completions.data)
        if self._prompts.settings.strips_spaces:
            text = tf.strings.strip(text)
        return errors.reply(
            completion=clean_up_spaces(text) if self._prompts.settings.cleans_spaces else text,
            token_ids=completions.ids[:, : widest(completions.length)],
            length=completions.length,
            prompt_length=length,
            finish_reason=tf.where(
                errors.ok, tf.where(completions.stopped, "stop", "length"), "error"
            ),
        )

    def warm_up_request(self, signature: str) -> Tensors:
        if signature == "serving_default":
            # A row that is refused prepares the signature, without a whole generation.
            return request(signature, [b"\xff"])
        rows = [[0, 1, 2]] if "ids" in signature else PROMPTS[:1]
        return request(signature, rows, max_new_tokens=2, temperature=1.0, top_p=0.9)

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
            unapplied_defaults=self.bundle.model.unapplied_defaults,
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
        if self.bundle.model and (fault := self.bundle.model.generate_fault):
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

    @staticmethod
    def check_serving_default(run: CheckRun) -> None:
        assert run.manifest.model
        text, case = next(iter(run.expected.continuations.items()))
        reply = ask(run.served, "serving_default", [text])
        require_continuations(
            run, "serving_default", {text: case}, reply, run.manifest.model.max_new_tokens
        )

    @staticmethod
    def check_generate(run: CheckRun, signature: str = "generate") -> None:
        for cases in run.continuations():
            rows = list(cases) if signature == "generate" else [x.prompt for x in cases.values()]
            steps = [len(case.ids) for case in cases.values()]
            require_continuations(
                run, signature, cases, ask(run.served, signature, rows, max_new_tokens=steps)
            )

    @classmethod
    def check_generate_ids(cls, run: CheckRun) -> None:
        cls.check_generate(run, "generate_ids")

    @staticmethod
    def check_generate_until(run: CheckRun, signature: str = "generate_until") -> None:
        """Checks on two tokens that the stops arrive. The checks of `generate` cover the model."""
        text, case = next(iter(run.expected.continuations.items()))
        rows = [case.prompt if "ids" in signature else text]
        steps = min(len(case.ids), 2)
        reply = ask(run.served, signature, rows, max_new_tokens=steps)
        require_continuations(run, signature, {text: case}, reply, steps)
        assert run.manifest.model
        completion = reply["completion"][0].decode()
        model = run.manifest.model
        # Stop strings are looked for before special tokens and spaces are taken out.
        is_changed = (
            model.cleans_spaces or model.strips_spaces or {*case.ids[:steps]} & {*model.skipped_ids}
        )
        if completion and "\ufffd" not in completion and not is_changed:
            # The first stop never matches, so the second must be the one that cuts the text.
            stops = [["\0" + completion, completion[-1]]]
            reply = ask(run.served, signature, rows, max_new_tokens=steps, stop=stops)
            (cut,) = reply["completion"]
            wanted = completion[: completion.index(completion[-1])]
            require(f"{signature} (stop)", text, cut.decode(), wanted)

    @classmethod
    def check_generate_ids_until(cls, run: CheckRun) -> None:
        cls.check_generate_until(run, "generate_ids_until")


def _joined_stops(errors: RowErrors, stop: tf.Tensor) -> tf.Tensor:
    """Checks `stop`, which is `[rows]` or `[rows, stops]`, and joins each row's stop strings.

    Returns strings `[rows]`, in which `STOP_SEPARATOR` follows each stop string.
    """
    stops = stop[:, None] if stop.shape.rank == 1 else stop
    too_many = f"a row may have {MAX_STOPS} stop strings"
    errors.add(
        tf.reduce_any(tf.not_equal(stops[:, _STOP_COLUMNS:], ""), 1), "invalid_option", too_many
    )
    stops = stops[:, :_STOP_COLUMNS]
    is_valid = utf8.is_valid(stops) & (tf.strings.length(stops) <= MAX_STOP_BYTES)
    message = f"stop must be valid UTF-8 of at most {MAX_STOP_BYTES} bytes"
    errors.add(~tf.reduce_all(is_valid, 1), "invalid_option", message)
    num_stops = tf.reduce_sum(tf.cast(tf.not_equal(stops, ""), tf.int32), 1)
    errors.add(num_stops > MAX_STOPS, "invalid_option", too_many)
    terminated = tf.where(tf.equal(stops, ""), stops, stops + STOP_SEPARATOR)
    return errors.clear(tf.strings.reduce_join(terminated, 1))


def _check_options(errors: RowErrors, max_new_tokens: tf.Tensor, sampling: SamplingParams) -> None:
    """Fails each row that has an option out of range. Each option is `[rows]`."""
    temperature, top_k, top_p, penalty, _ = sampling
    infinity = float("inf")
    # Each test is false for NaN.
    rules = {
        "max_new_tokens must be 0 or more": max_new_tokens >= 0,
        "temperature must be finite and 0 or more": (temperature >= 0) & (temperature < infinity),
        "top_k must be 0 or more": top_k >= 0,
        "top_p must be above 0 and at most 1": (top_p > 0) & (top_p <= 1),
        "repetition_penalty must be finite and above 0": (penalty > 0) & (penalty < infinity),
    }
    for message, holds in rules.items():
        errors.add(~holds, "invalid_option", message)
