"""`generate` and `generate_ids`, each with one stop string a row or several."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import tensorflow as tf

from tfexport.contract.signatures import GREEDY, Tensors, request, trimmed
from tfexport.errors import InputError
from tfexport.generation.rows import STOP_SEPARATOR, Completions, Transcriber
from tfexport.generation.sampling import Sampling, draw_seeds
from tfexport.generation.scheduler import Scheduler
from tfexport.modeling.weights import parameter_count
from tfexport.references.expected import Continuation, Expected
from tfexport.references.models import Forward, features
from tfexport.references.parity import ask, excerpt, require
from tfexport.references.texts import PROMPTS
from tfexport.references.traced_model import CustomForward
from tfexport.tasks.base import Task
from tfexport.tasks.checking import CheckRun
from tfexport.tasks.errors import Errors, Outputs, widest
from tfexport.tasks.prompts import Prompts
from tfexport.tasks.rounding import FLOAT32, Rounding
from tfexport.tokenizer import utf8

MAX_STOP_BYTES, MAX_STOPS = 1024, 16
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
        options = GREEDY | {"max_new_tokens": self.plan.options.max_new_tokens}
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
        return errors.reply(
            completion=utf8.repair(made.data),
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
        settings, network = self._prompts.settings, self.plan.network
        assert self.bundle.model
        model = {
            "architecture": self.bundle.model.architecture,
            "parameters": network.parameters - parameter_count(network.sentence),
            "context_window": self._prompts.window,
            "max_new_tokens": self.plan.options.max_new_tokens,
            "prompt_prefix": settings.prompt.prefix,
            "prompt_suffix": settings.prompt.suffix,
            "end_ids": list(settings.end_ids),
            "decoder_start_id": settings.start_id if network.is_seq2seq else None,
            "empty_prompt_id": None if network.is_seq2seq else settings.start_id,
            "forced_first_id": settings.forced_first_id,
            "unapplied_defaults": self.bundle.model.unapplied_defaults,
        }
        return {"model": model}

    def cautions(self) -> list[str]:
        model, found = self.facts()["model"], []
        if defaults := model["unapplied_defaults"]:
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
        if model["prompt_suffix"] and not self.plan.network.is_seq2seq:
            found.append(
                f"This tokenizer ends every text with the ids {model['prompt_suffix']}, so "
                "generate does too, as in Transformers. To do without them, use generate_ids."
            )
        return found

    def prepare(self) -> None:
        """Drafts greedy continuations, which a reference can then check in one forward pass."""
        template, window = self._prompts.settings.prompt, self._prompts.window
        steps, size = min(_GREEDY_STEPS, window // 4 + 1), self.plan.network.entries
        framed = {
            text: [*template.prefix, *ids, *template.suffix]
            for text, ids in self.plan.reference_ids.items()
            if ids and len(template.single) + len(ids) + steps <= window + 1
        }
        texts = [t for t, ids in framed.items() if min(ids) >= 0 and max(ids) < size][
            : len(PROMPTS)
        ]
        if not texts:
            raise InputError(
                f"The model has {size:,} embeddings and a window of {window}, and takes none of "
                "this tokenizer's prompts. Attach the tokenizer that the model was trained with."
            )
        prompts = [framed[text] for text in texts]
        # One pass cannot check the steps on both sides of the length at which LongRoPE changes.
        short = self.plan.network.short_length or 0
        counts = [
            min(steps, max(short - len(ids), 1)) if len(ids) <= short else steps for ids in prompts
        ]
        tensors = request("generate_ids", prompts, max_new_tokens=[n - 1 for n in counts])
        reply = self.generate_ids(**{k: tf.constant(v) for k, v in tensors.items()})
        drafts = trimmed(reply["token_ids"].numpy(), reply["length"].numpy())
        self._drafts = dict(zip(texts, zip(prompts, drafts, strict=True), strict=True))

    def record(self, expected: Expected, forward: Forward) -> None:
        settings, rows = self._prompts.settings, []
        for prompt, draft in self._drafts.values():
            is_seq2seq = self.plan.network.is_seq2seq
            own = {"decoder_ids": [settings.start_id, *draft]} if is_seq2seq else {}
            rows.append(features(prompt if is_seq2seq else prompt + draft, **own))
        counts = [len(draft) + 1 for _, draft in self._drafts.values()]
        scored = tables = forward.next_tokens(rows, counts)
        if isinstance(forward, CustomForward):
            tables = forward.generation_steps(rows, counts)
        cases = zip(self._drafts.items(), tables, scored, strict=True)
        for (text, (prompt, draft)), table, scores in cases:
            if settings.forced_first_id is not None:
                table[0] = np.where(np.arange(table.shape[1]) == settings.forced_first_id, 0, -1e9)
            expected.continuations[text] = _greedy(prompt, draft, table, scores)

    @staticmethod
    def check_serving_default(run: CheckRun) -> None:
        assert run.manifest.model
        reply = ask(run.served, "serving_default", list(run.expected.continuations)[:1])
        _compare(run, "serving_default", reply, run.manifest.model["max_new_tokens"])

    @staticmethod
    def check_generate(run: CheckRun, signature: str = "generate") -> None:
        cases = run.expected.continuations
        rows = list(cases) if signature == "generate" else [case.prompt for case in cases.values()]
        steps = [len(case.ids) for case in cases.values()]
        _compare(run, signature, ask(run.served, signature, rows, max_new_tokens=steps))

    @classmethod
    def check_generate_ids(cls, run: CheckRun) -> None:
        cls.check_generate(run, "generate_ids")

    @staticmethod
    def check_generate_until(run: CheckRun, signature: str = "generate_until") -> None:
        """The checks of `generate` cover the model, so two tokens show that the stops arrive."""
        text, case = next(iter(run.expected.continuations.items()))
        rows, most = [case.prompt if "ids" in signature else text], min(len(case.ids), 2)
        reply = ask(run.served, signature, rows, max_new_tokens=most)
        _compare(run, signature, reply, most)
        if (whole := reply["completion"][0].decode()) and "\ufffd" not in whole:
            stops = [["\0" + whole, whole[-1]]]
            (cut,) = ask(run.served, signature, rows, max_new_tokens=most, stop=stops)["completion"]
            require(f"{signature} (stop)", text, cut.decode(), whole[: whole.index(whole[-1])])

    @classmethod
    def check_generate_ids_until(cls, run: CheckRun) -> None:
        cls.check_generate_until(run, "generate_ids_until")


def _greedy(
    prompt: list[int], draft: list[int], table: np.ndarray, scored: np.ndarray
) -> Continuation:
    """The choices of `table`, up to and with the first that leaves the draft.

    `scored` has the log-probabilities that `score` must give.
    """
    found = Continuation(prompt, [], [], [], [])
    for scores, logprobs, drafted in zip(table, scored, [*draft, None], strict=True):
        best, second = np.argsort(-scores, kind="stable")[:2].tolist()
        found.ids.append(best)
        found.logprobs.append(float(logprobs[best]))
        found.runners_up.append(second)
        found.margins.append(float(scores[best] - scores[second]))
        found.top_ids.append((top := np.argsort(-logprobs, kind="stable")[:4]).tolist())
        found.top_logprobs.append(logprobs[top].tolist())
        if best != drafted:
            break
    return found


def agreed_ids(
    wanted: Continuation, got: list[int], end_ids: Sequence[int], rounding: Rounding = FLOAT32
) -> list[int]:
    """The reference's ids, following `got` from a step where the likeliest tie within rounding."""
    for step, id_ in enumerate(wanted.ids):
        ours = got[step] if step < len(got) else None
        if ours != (None if id_ in end_ids else id_):
            gaps = {wanted.runners_up[step]: wanted.margins[step]}
            if wanted.top_ids and rounding != FLOAT32:
                values = np.array(wanted.top_logprobs[step])
                gaps |= dict(zip(wanted.top_ids[step], values[0] - values, strict=True))
            tied = (rival for rival, gap in gaps.items() if gap < rounding.logits)
            if ours in (None if rival in end_ids else rival for rival in tied):
                return got
            break
    return [id_ for id_ in wanted.ids if id_ not in end_ids]


def _compare(run: CheckRun, signature: str, reply: Tensors, most: int | None = None) -> None:
    assert run.manifest.model
    rows = zip(trimmed(reply["token_ids"], reply["length"]), reply["prompt_length"], strict=True)
    for (text, case), (got, prompt_length) in zip(
        run.expected.continuations.items(), rows, strict=False
    ):
        require(f"{signature} (prompt_length)", text, prompt_length, len(case.prompt))
        got = got[: len(case.ids)]
        wanted = agreed_ids(case, got, run.manifest.model["end_ids"], run.rounding)
        require(signature, text, got, wanted[:most])


def _joined_stops(errors: Errors, stop: tf.Tensor) -> tf.Tensor:
    stops = stop[:, None] if stop.shape.rank == 1 else stop
    fits = utf8.is_valid(stops) & (tf.strings.length(stops) <= MAX_STOP_BYTES)
    message = f"stop must be valid UTF-8 of at most {MAX_STOP_BYTES} bytes"
    errors.add(~tf.reduce_all(fits, 1), "invalid_option", message)
    given = tf.reduce_sum(tf.cast(tf.not_equal(stops, ""), tf.int32), 1)
    errors.add(given > MAX_STOPS, "invalid_option", f"a row may have {MAX_STOPS} stop strings")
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
