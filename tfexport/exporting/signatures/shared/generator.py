"""Turns prompts and their options into completions, for every signature that generates."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import tensorflow as tf

from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.shared.prompts import Prompts
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors, widest
from tfexport.exporting.signatures.shared.row_options import RowOptions
from tfexport.models.decoding import rules
from tfexport.models.decoding.beam_search import BeamStepper, cache_tokens, max_beams
from tfexport.models.decoding.output_processor import Completions, OutputProcessor
from tfexport.models.decoding.sampling import SamplingParams, draw_seeds
from tfexport.models.decoding.scheduler import Scheduler
from tfexport.ops import utf8
from tfexport.ops.batching.columns import packed
from tfexport.ops.resources import resources_in
from tfexport.tokenizer.detokenizer import Detokenizer, clean_up_spaces
from tfexport.tokenizer.framing import TokenRows
from tfexport.tokenizer.reader import describe

_INTS, _FLOATS = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None], tf.float32)
# These are the arguments of `OutputProcessor.start`.
_REQUEST = [
    tf.TensorSpec([None, None], tf.int32),
    _INTS,
    _INTS,
    tf.TensorSpec([None], tf.string),
    SamplingParams(
        _FLOATS, _INTS, _FLOATS, _FLOATS, _INTS, tf.TensorSpec([None, rules.NUM_COLUMNS], tf.string)
    ),
]


class Generator:
    """Holds an export's decoding loops. Only with `searches_beams` does it get the second."""

    def __init__(self, plan: ExportPlan, searches_beams: bool) -> None:
        self.prompts = Prompts(plan)
        self._plan = plan
        self._settings = self.prompts.settings
        self._is_seq2seq = plan.network.is_seq2seq
        # A model may translate into a vocabulary of its own.
        target = self._settings.target_pipeline
        self.vocab_size = max(target.ids.values()) + 1 if target else plan.network.vocab_size
        self.max_beams = 1
        if searches_beams and plan.network.can_search_beams:
            self.max_beams = max_beams(self.vocab_size, self._settings.end_ids)

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        target = self._settings.target_pipeline
        with tf.init_scope():
            return Detokenizer(describe(target)) if target else self._plan.tokenizer.detokenizer

    @cached_property
    def _output_processor(self) -> OutputProcessor:
        return OutputProcessor(self._settings, self._detokenizer, self._is_seq2seq)

    @cached_property
    def _schedulers(self) -> list[Scheduler[Any]]:
        network = self._plan.network
        steppers: list[Any] = [network.stepper(self._output_processor)]
        if self.max_beams > 1:
            steppers.append(BeamStepper(network.beam_model(), self._output_processor))
        return [Scheduler(stepper) for stepper in steppers]

    @cached_property
    def _loops(self) -> list[Callable[..., Completions]]:
        return [self._loop(scheduler) for scheduler in self._schedulers]

    def _loop(self, scheduler: Scheduler[Any]) -> Callable[..., Completions]:
        """Returns a decoding loop that is traced once, so that the archive holds one copy of it."""
        output_processor = self._output_processor

        def run(*request: Any) -> Completions:
            rows, source = output_processor.start(*request)
            return output_processor.completions(scheduler.generate(rows, source), rows.length)

        traced = tf.function(run, input_signature=_REQUEST, autograph=False)
        # Outside an export, tracing would take longer than one call does.
        return lambda *request: (run if tf.executing_eagerly() else traced)(*request)

    def resources(self) -> Sequence[Any]:
        variables = [x for scheduler in self._schedulers for x in scheduler.variables]
        functions = [scheduler.shared_function for scheduler in self._schedulers]
        return [*variables, *functions, *resources_in(self._detokenizer)]

    def __call__(
        self,
        errors: RowErrors,
        ids: tf.Tensor,
        length: tf.Tensor,
        options: RowOptions,
        has_all_options: bool = False,
    ) -> Outputs:
        """Continues `ids` `[rows, tokens]` of `length` `[rows]`, and gives `generate`'s outputs.

        Without `has_all_options`, the graph leaves out what only `complete` can ask for.
        """
        ids, length = self.prompts.checked(errors, ids, length)
        errors.add(tf.equal(length, 0), "empty_prompt", "the prompt needs at least one token")
        numbers = options.numbers
        # A sequence-to-sequence model's decoder holds only its start token, not the prompt.
        used_window = tf.ones_like(length) if self._is_seq2seq else length
        new_tokens = self._new_tokens(errors, numbers, length, used_window)
        num_beams = integers(numbers["num_beams"], 1)
        if has_all_options:
            self._check_beams(errors, num_beams, length, used_window + new_tokens)
        prompt_length = integers(numbers["completion_start"], used_window)
        message = "completion_start must be at most the length of the decoder's prompt"
        errors.add(prompt_length > used_window, "invalid_option", message)
        length, new_tokens = errors.clear(length), errors.clear(new_tokens)
        ids = ids[:, : widest(length)]

        lists = options.lists
        if has_all_options:
            source_length = length if self._is_seq2seq else tf.minimum(prompt_length, length)
            is_read = numbers["encoder_no_repeat_ngram_size"] > 0
            source = TokenRows.from_padded(ids, tf.where(is_read, source_length, 0))
            lists = lists | {"prompt_ids": packed(source.ids, source.splits)}
        sampling = _sampling_params(numbers, lists, prompt_length, used_window + new_tokens)

        def run(loop: Callable[..., Completions], is_its_row: tf.Tensor | bool) -> Completions:
            return loop(ids, length, tf.where(is_its_row, new_tokens, 0), options.stop, sampling)

        has_beams = errors.ok & (num_beams > 1)
        completions = plain = run(self._loops[0], ~has_beams)
        if has_all_options and self.max_beams > 1:
            completions = tf.cond(
                tf.reduce_any(has_beams),
                lambda: _merged(has_beams, run(self._loops[1], has_beams), plain),
                lambda: plain,
            )
        # An end token that was forced is no sign that the model had finished.
        was_forced = (numbers["forced_eos_token_id"] >= 0) & (completions.length + 1 >= new_tokens)
        reason = tf.where(completions.stopped & ~was_forced, "stop", "length")
        return errors.reply(
            completion=self._text(completions.data),
            token_ids=completions.ids[:, : widest(completions.length)],
            length=completions.length,
            prompt_length=length,
            finish_reason=tf.where(errors.ok, reason, "error"),
        )

    def prompt_room(self, numbers: dict[str, tf.Tensor]) -> tf.Tensor:
        """Returns how many tokens a prompt may have beside its completion, `[rows]`."""
        window = self.prompts.window
        new_tokens = integers(numbers["max_new_tokens"], self._plan.options.max_new_tokens)
        if self._is_seq2seq:
            return tf.fill(tf.shape(new_tokens), window)
        # However long a completion may be, the prompt keeps half of the window.
        return window - tf.minimum(new_tokens, window // 2)

    def _new_tokens(
        self,
        errors: RowErrors,
        numbers: dict[str, tf.Tensor],
        length: tf.Tensor,
        used_window: tf.Tensor,
    ) -> tf.Tensor:
        """Returns how many tokens each row may add, and holds that to the limits, `[rows]`."""
        usual = used_window + self._plan.options.max_new_tokens
        by_max_length = integers(numbers["max_length"], usual) - used_window
        wanted = integers(numbers["max_new_tokens"], by_max_length)
        errors.add(wanted < 0, "invalid_option", "max_length is less than the prompt's length")
        new_tokens = tf.minimum(wanted, self.prompts.window - used_window)
        limit = errors.limits.new_token_limit
        message = f"a row may ask for at most {limit} new tokens; lower max_new_tokens"
        errors.add(new_tokens > limit, "too_many_new_tokens", message)
        errors.check_width(used_window + new_tokens)
        errors.check_model_tokens(length + new_tokens)
        return errors.clear(new_tokens)

    def _check_beams(
        self, errors: RowErrors, num_beams: tf.Tensor, length: tf.Tensor, max_length: tf.Tensor
    ) -> None:
        """Fails the rows whose search this export cannot run. All arguments are `[rows]`."""
        message = f"num_beams may be at most {self.max_beams} on this model's graph"
        errors.add(num_beams > self.max_beams, "invalid_option", message)
        if self.max_beams == 1:
            return
        network = self._plan.network
        model = network.beam_model()
        tokens = cache_tokens(model, num_beams, max_length, length * int(self._is_seq2seq))
        message = (
            f"the beams would hold more than {model.max_batch_tokens} tokens; lower num_beams or "
            "max_new_tokens"
        )
        errors.add((num_beams > 1) & (tokens > model.max_batch_tokens), "invalid_option", message)
        errors.check_model_tokens(tf.where(num_beams > 1, tokens, max_length))
        if switch := network.short_length:
            message = f"beams cannot pass the {switch} tokens at which LongRoPE changes"
            passes = (length <= switch) & (max_length > switch)
            errors.add((num_beams > 1) & passes, "invalid_option", message)

    def _text(self, data: tf.Tensor) -> tf.Tensor:
        """Returns the completions' bytes `[rows]` as the tokenizer's `decode` gives them."""
        text = utf8.repair(data)
        if self._settings.strips_spaces:
            text = tf.strings.strip(text)
        return clean_up_spaces(text) if self._settings.cleans_spaces else text


def integers(numbers: tf.Tensor, fallback: tf.Tensor | int) -> tf.Tensor:
    """Returns the option `numbers` `[rows]` as int32, with `fallback` where it is not set."""
    return tf.where(tf.math.is_nan(numbers), fallback, tf.cast(numbers, tf.int32))


def _sampling_params(
    numbers: dict[str, tf.Tensor],
    lists: dict[str, tf.Tensor],
    prompt_length: tf.Tensor,
    max_length: tf.Tensor,
) -> SamplingParams:
    """Returns the options in the form that travels with a row. All tensors are `[rows]`."""
    # As in Transformers, min_new_tokens takes the place of min_length.
    min_length = numbers["min_new_tokens"] + tf.cast(prompt_length, tf.float64)
    worked_out = {
        "min_length": tf.where(tf.math.is_nan(min_length), numbers["min_length"], min_length),
        "forced_bos_token_id": integers(numbers["forced_bos_token_id"], -1),
        "forced_eos_token_id": integers(numbers["forced_eos_token_id"], -1),
        "prompt_length": prompt_length,
        "max_length": max_length,
    }
    values = {name: (numbers | worked_out)[name] for name in rules.Numbers._fields}
    return SamplingParams(
        temperature=tf.cast(numbers["temperature"], tf.float32),
        top_k=integers(numbers["top_k"], 0),
        top_p=tf.cast(numbers["top_p"], tf.float32),
        min_p=tf.cast(numbers["min_p"], tf.float32),
        seed=draw_seeds(integers(numbers["seed"], -1)),
        rules=rules.pack(tf.size(max_length), values, lists),
    )


def _merged(is_first: tf.Tensor, first: Completions, second: Completions) -> Completions:
    """Returns the rows of `first` where `is_first` `[rows]` holds, and else those of `second`."""
    width = tf.maximum(tf.shape(first.ids)[1], tf.shape(second.ids)[1])
    ids = (tf.pad(x.ids, [[0, 0], [0, width - tf.shape(x.ids)[1]]]) for x in (first, second))
    others = (tf.where(is_first, *pair) for pair in zip(first[1:], second[1:], strict=True))
    return Completions(tf.where(is_first[:, None], *ids), *others)
