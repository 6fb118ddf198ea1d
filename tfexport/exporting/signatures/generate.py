"""`generate` and `generate_ids`, each with one stop string a row or several."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.errors import InputError
from tfexport.exporting.signatures.base import Task
from tfexport.exporting.signatures.shared.checks import CheckRun
from tfexport.exporting.signatures.shared.continuations import compare, greedy, with_text
from tfexport.exporting.signatures.shared.prompts import Prompts
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs, widest
from tfexport.format.manifest_sections import LanguageModelInfo
from tfexport.format.signatures import SIGNATURES, Tensors, batches, request, trimmed
from tfexport.models.decoding.rows import STOP_SEPARATOR, Completions, Transcriber
from tfexport.models.decoding.sampling import Sampling, draw_seeds
from tfexport.models.decoding.scheduler import Scheduler
from tfexport.models.tuned.weights import parameter_count
from tfexport.ops import utf8
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.hard_texts import DISPUTED, PROMPTS, sample_texts
from tfexport.sources.references.models import Forward, features
from tfexport.sources.references.parity import ask, excerpt, require
from tfexport.sources.references.traced_model import CustomForward
from tfexport.tokenizer.detokenizer import cleaned_up

MAX_STOP_BYTES, MAX_STOPS = 1024, 16
# Empty strings may pad a row of stops. Past this many columns, nothing else may stand.
_STOP_COLUMNS = 4 * MAX_STOPS
_GREEDY_STEPS = 12


class GenerationTask(Task):
    signatures = ("generate", "generate_ids", "generate_until", "generate_ids_until")
    default_rank, runs_model = 4, True

    def available(self) -> Sequence[str]:
        return self.signatures if self.bundle.generation else ()

    def function(self, signature: str) -> Callable[..., Outputs]:
        return getattr(self, signature)

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self.plan)

    @cached_property
    def _transcriber(self) -> Transcriber:
        detokenizer = self.plan.tokenizer.detokenizer
        return Transcriber(self._prompts.settings, detokenizer, self.plan.network.is_seq2seq)

    @cached_property
    def _scheduler(self) -> Scheduler:
        network = self.plan.network
        return Scheduler(network.stepper(self._transcriber), network.is_traced)

    def resources(self) -> Sequence[Any]:
        return self._scheduler.variables

    @cached_property
    def _run(self) -> Any:
        """Traced once and shared, so that the archive holds one copy of the loop."""
        transcriber, scheduler = self._transcriber, self._scheduler

        def run(*request: Any) -> Completions:
            rows, source = transcriber.start(*request)
            return transcriber.completions(scheduler.generate(rows, source), rows.length)

        ints, floats = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None], tf.float32)
        ids, stop = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.string)
        return tf.function(
            run,
            input_signature=[ids, ints, ints, stop, Sampling(floats, ints, floats, floats, ints)],
            autograph=False,
        )

    def serving_default(self, text: tf.Tensor) -> Outputs:
        options = SIGNATURES["generate"].options | {
            "max_new_tokens": self.plan.options.max_new_tokens
        }
        return self.generate(text, **{k: tf.fill(tf.shape(text), v) for k, v in options.items()})

    def generate(self, text: tf.Tensor, **options: tf.Tensor) -> Outputs:
        errors, settings = Errors(text, self.limits), self._prompts.settings
        ids, length = self._prompts.of_text(errors, text, settings.prompt)
        if settings.start_id is not None and not self.plan.network.is_seq2seq:
            ids = tf.where(length[:, None] > 0, tf.pad(ids, [[0, 0], [0, 1]]), settings.start_id)
            length = tf.maximum(length, 1)
        return self._continue(errors, ids, length, **options)

    def generate_ids(
        self, token_ids: tf.Tensor, length: tf.Tensor, **options: tf.Tensor
    ) -> Outputs:
        return self._continue(Errors(length, self.limits), token_ids, length, **options)

    def generate_until(self, text: tf.Tensor, **options: tf.Tensor) -> Outputs:
        return self.generate(text, **options)

    def generate_ids_until(
        self, token_ids: tf.Tensor, length: tf.Tensor, **options: tf.Tensor
    ) -> Outputs:
        return self.generate_ids(token_ids, length, **options)

    def _continue(
        self,
        errors: Errors,
        ids: tf.Tensor,
        length: tf.Tensor,
        max_new_tokens: tf.Tensor,
        stop: tf.Tensor,
        **options: tf.Tensor,
    ) -> Outputs:
        ids, length = self._prompts.checked(errors, ids, length)
        errors.add(tf.equal(length, 0), "empty_prompt", "the prompt needs at least one token")
        sampling = Sampling(**options)
        _check_options(errors, max_new_tokens, sampling)
        stop = _joined_stops(errors, stop)
        held = 1 if self.plan.network.is_seq2seq else length
        new_tokens = tf.minimum(max_new_tokens, self._prompts.window - held)
        most = self.limits.new_token_limit
        message = f"a row may ask for at most {most} new tokens; lower max_new_tokens"
        errors.add(new_tokens > most, "too_many_new_tokens", message)
        errors.check_width(held + new_tokens)
        errors.check_model_tokens(length + new_tokens)
        length, new_tokens = errors.clear(length), errors.clear(new_tokens)
        sampling = sampling._replace(seed=draw_seeds(sampling.seed))
        # Outside an export, tracing would take longer than one call does.
        run = self._run.python_function if tf.executing_eagerly() else self._run
        made: Completions = run(ids[:, : widest(length)], length, new_tokens, stop, sampling)
        text = utf8.repair(made.data)
        return errors.reply(
            completion=cleaned_up(text) if self._prompts.settings.cleans_spaces else text,
            token_ids=made.ids[:, : widest(made.length)],
            length=made.length,
            prompt_length=length,
            finish_reason=tf.where(errors.ok, tf.where(made.stopped, "stop", "length"), "error"),
        )

    def warm_up(self, signature: str) -> Tensors:
        if signature == "serving_default":
            # A row that is refused prepares the signature, without a whole generation.
            return request(signature, [b"\xff"])
        rows = [[0, 1, 2]] if "ids" in signature else PROMPTS[:1]
        return request(signature, rows, max_new_tokens=2, temperature=1.0, top_p=0.9)

    def facts(self) -> dict[str, Any]:
        return {"model": self._model_info()}

    def _model_info(self) -> LanguageModelInfo:
        settings, network = self._prompts.settings, self.plan.network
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
            unapplied_defaults=self.bundle.model.unapplied_defaults,
        )

    def cautions(self) -> list[str]:
        model, found = self._model_info(), []
        if defaults := model.unapplied_defaults:
            listed = ", ".join(f"{name}={excerpt(value)}" for name, value in defaults.items())
            found.append(
                "generate is greedy unless a request's own options say otherwise, so these "
                f"defaults of the checkpoint do not apply: {listed}."
            )
        if fault := self.bundle.model and self.bundle.model.generate_fault:
            found.append(
                f"KerasHub's generate() {fault}, so its completions differ from this export's, "
                "which follow the model's forward pass."
            )
        if model.prompt_suffix and not self.plan.network.is_seq2seq:
            found.append(
                f"This tokenizer ends every text with the ids {model.prompt_suffix}, so "
                "generate does too, as in Transformers. To do without them, use generate_ids."
            )
        return found

    def prepare(self) -> None:
        """Drafts greedy continuations, which a reference can then check in one forward pass."""
        template, window = self._prompts.settings.prompt, self._prompts.window
        steps, size = min(_GREEDY_STEPS, window // 4 + 1), self.plan.network.entries
        room = window - steps - len(template.prefix) - len(template.suffix)

        def framed(texts: Sequence[str]) -> dict[str, list[int]]:
            """Returns the prompts of those texts that the model can take."""
            texts = [text for text in texts if len(text.encode()) <= self.limits.max_text_bytes]
            found = {
                text: [*template.prefix, *ids, *template.suffix]
                for text, ids in zip(texts, self.bundle.tokenizer.reference(texts), strict=True)
                if 0 < len(ids) <= room
            }
            return {text: ids for text, ids in found.items() if 0 <= min(ids) <= max(ids) < size}

        texts = framed(PROMPTS) or dict(list(framed(sample_texts()).items())[: len(PROMPTS)])
        if not texts:
            raise InputError(
                f"The model has {size:,} embeddings and a window of {window}, and takes none of "
                "this tokenizer's prompts. Attach the tokenizer that the model was trained with."
            )
        texts |= framed([DISPUTED, *self.plan.long_texts(room), *self.plan.sample])
        self._drafts: dict[str, tuple[list[int], list[int]]] = {}
        cases = list(texts.items())
        for part in batches(
            [len(ids) + steps for _, ids in cases], area=self.limits.max_model_tokens // 4
        ):
            prompts = [ids for _, ids in cases[part]]
            drafts = zip(cases[part], self._draft(prompts, steps), strict=True)
            self._drafts |= {text: (prompt, draft) for (text, prompt), draft in drafts}

    def _draft(self, prompts: list[list[int]], steps: int) -> list[list[int]]:
        # One pass cannot check the steps on both sides of the length at which LongRoPE changes.
        short = self.plan.network.short_length or 0
        counts = [
            min(steps, max(short - len(ids), 1)) if len(ids) <= short else steps for ids in prompts
        ]
        tensors = request("generate_ids", prompts, max_new_tokens=[n - 1 for n in counts])
        reply = self.generate_ids(**{k: tf.constant(v) for k, v in tensors.items()})
        return trimmed(reply["token_ids"].numpy(), reply["length"].numpy())

    def record(self, expected: Expected, forward: Forward) -> None:
        settings, rows = self._prompts.settings, []
        for prompt, draft in self._drafts.values():
            if self.plan.network.is_seq2seq:
                assert settings.start_id is not None
                rows.append(features(prompt, decoder_ids=[settings.start_id, *draft]))
            else:
                rows.append(features(prompt + draft))
        counts = [len(draft) + 1 for _, draft in self._drafts.values()]
        scored = tables = forward.next_tokens(rows, counts)
        if isinstance(forward, CustomForward):
            tables = forward.generation_steps(rows, counts)
        cases = zip(self._drafts.items(), tables, scored, strict=True)
        for (text, (prompt, draft)), table, scores in cases:
            if settings.forced_first_id is not None:
                table[0] = np.where(np.arange(table.shape[1]) == settings.forced_first_id, 0, -1e9)
            case = greedy(prompt, draft, table, scores)
            expected.continuations[text] = with_text(case, settings, self.plan.network.is_seq2seq)

    @staticmethod
    def check_serving_default(run: CheckRun) -> None:
        assert run.manifest.model
        text, case = next(iter(run.expected.continuations.items()))
        reply = ask(run.served, "serving_default", [text])
        compare(run, "serving_default", {text: case}, reply, run.manifest.model.max_new_tokens)

    @staticmethod
    def check_generate(run: CheckRun, signature: str = "generate") -> None:
        for cases in run.continuations():
            rows = list(cases) if signature == "generate" else [x.prompt for x in cases.values()]
            steps = [len(case.ids) for case in cases.values()]
            compare(run, signature, cases, ask(run.served, signature, rows, max_new_tokens=steps))

    @classmethod
    def check_generate_ids(cls, run: CheckRun) -> None:
        cls.check_generate(run, "generate_ids")

    @staticmethod
    def check_generate_until(run: CheckRun, signature: str = "generate_until") -> None:
        """The checks of `generate` cover the model, so two tokens show that the stops arrive."""
        text, case = next(iter(run.expected.continuations.items()))
        rows, most = [case.prompt if "ids" in signature else text], min(len(case.ids), 2)
        reply = ask(run.served, signature, rows, max_new_tokens=most)
        compare(run, signature, {text: case}, reply, most)
        assert run.manifest.model
        whole, model = reply["completion"][0].decode(), run.manifest.model
        # Stop strings are looked for before special tokens and spaces are taken out.
        is_changed = model.cleans_spaces or {*case.ids[:most]} & {*model.skipped_ids}
        if whole and "\ufffd" not in whole and not is_changed:
            stops = [["\0" + whole, whole[-1]]]
            (cut,) = ask(run.served, signature, rows, max_new_tokens=most, stop=stops)["completion"]
            require(f"{signature} (stop)", text, cut.decode(), whole[: whole.index(whole[-1])])

    @classmethod
    def check_generate_ids_until(cls, run: CheckRun) -> None:
        cls.check_generate_until(run, "generate_ids_until")


def _joined_stops(errors: Errors, stop: tf.Tensor) -> tf.Tensor:
    stops = stop[:, None] if stop.shape.rank == 1 else stop
    too_many = f"a row may have {MAX_STOPS} stop strings"
    errors.add(
        tf.reduce_any(tf.not_equal(stops[:, _STOP_COLUMNS:], ""), 1), "invalid_option", too_many
    )
    stops = stops[:, :_STOP_COLUMNS]
    fits = utf8.is_valid(stops) & (tf.strings.length(stops) <= MAX_STOP_BYTES)
    message = f"stop must be valid UTF-8 of at most {MAX_STOP_BYTES} bytes"
    errors.add(~tf.reduce_all(fits, 1), "invalid_option", message)
    given = tf.reduce_sum(tf.cast(tf.not_equal(stops, ""), tf.int32), 1)
    errors.add(given > MAX_STOPS, "invalid_option", too_many)
    ended = tf.where(tf.equal(stops, ""), stops, stops + STOP_SEPARATOR)
    return errors.clear(tf.strings.reduce_join(ended, 1))


def _check_options(errors: Errors, max_new_tokens: tf.Tensor, sampling: Sampling) -> None:
    temperature, top_k, top_p, penalty, _ = sampling
    # Each test is false for NaN.
    rules = {
        "max_new_tokens must be 0 or more": max_new_tokens >= 0,
        "temperature must be finite and 0 or more": (temperature >= 0)
        & (temperature < float("inf")),
        "top_k must be 0 or more": top_k >= 0,
        "top_p must be above 0 and at most 1": (top_p > 0) & (top_p <= 1),
        "repetition_penalty must be finite and above 0": (penalty > 0) & (penalty < float("inf")),
    }
    for message, holds in rules.items():
        errors.add(~holds, "invalid_option", message)
