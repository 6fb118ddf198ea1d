"""The signatures that run a language model. Each public method is the signature of that name."""

import tensorflow as tf

from tfexport.archive.contract import GREEDY
from tfexport.archive.rows import Errors, Outputs, widest
from tfexport.archive.token_signatures import Signatures
from tfexport.limits import Limits
from tfexport.models.decoder import Decoder
from tfexport.models.generation import Generator, Rows
from tfexport.models.sampling import Sampling, draw_seeds
from tfexport.models.scoring import log_probabilities
from tfexport.models.weights import DecoderConfig, DecoderWeights, Prompting
from tfexport.tokenizer import utf8
from tfexport.tokenizer.flat import lengths_of
from tfexport.tokenizer.graph import GraphTokenizer

MAX_STOP_BYTES = 1024


class LanguageSignatures:
    def __init__(
        self,
        tokenizer: GraphTokenizer,
        model: tuple[DecoderConfig, DecoderWeights],
        prompting: Prompting,
        default_new_tokens: int,
        limits: Limits,
    ) -> None:
        self._tokenizer, self._model, self._prompting = tokenizer, model, prompting
        self._default_new_tokens, self._limits = default_new_tokens, limits
        self._vocabulary_size = model[1].tokens.shape[0]

        # Traced once and shared, so that the archive holds one copy of each loop.
        ints, floats = tf.TensorSpec([None], tf.int32), tf.TensorSpec([None], tf.float32)
        ids, stop = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None], tf.string)
        self._run = tf.function(
            lambda *rows: Generator(Decoder(*model), tokenizer.spelling, prompting.end_ids)(*rows),
            input_signature=[ids, ints, ints, stop, Sampling(floats, ints, floats, floats, ints)],
            autograph=False,
        )
        self._log_probabilities = tf.function(
            lambda ids, length: log_probabilities(Decoder(*model), ids, length),
            input_signature=[ids, ints],
            autograph=False,
        )

    def all(self) -> Signatures:
        names = ("serving_default", "generate", "generate_ids", "score", "score_ids")
        return {name: getattr(self, name) for name in names}

    def serving_default(self, text: tf.Tensor) -> Outputs:
        options = GREEDY | {"max_new_tokens": self._default_new_tokens}
        return self.generate(text, **{k: tf.fill(tf.shape(text), v) for k, v in options.items()})

    def generate(self, text: tf.Tensor, **options: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits)
        ids, length = self._framed(errors, text)
        if self._prompting.start_id is not None:
            ids = tf.pad(ids, [[0, 0], [0, 1]])
            ids = tf.where(length[:, None] > 0, ids, self._prompting.start_id)
            length = tf.maximum(length, 1)
        return self._continue(errors, ids, length, **options)

    def generate_ids(
        self, token_ids: tf.Tensor, length: tf.Tensor, **options: tf.Tensor
    ) -> Outputs:
        return self._continue(Errors(length, self._limits), token_ids, length, **options)

    def score(self, text: tf.Tensor) -> Outputs:
        errors, before = Errors(text, self._limits), len(self._prompting.prefix)
        ids, length = self._checked(errors, *self._framed(errors, text))
        return errors.reply(
            token_ids=ids[:, before:],
            length=tf.maximum(length - before, 0),
            logprobs=self._log_probabilities(ids, length)[:, before:],
            scored_from=errors.clear(tf.fill([errors.rows], 0 if before else 1)),
        )

    def score_ids(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors = Errors(length, self._limits)
        return errors.reply(
            logprobs=self._log_probabilities(*self._checked(errors, token_ids, length)),
            scored_from=errors.clear(tf.ones_like(length)),
        )

    def _framed(self, errors: Errors, text: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        ids, splits = self._tokenizer.ids(errors.checked_text(text))
        prefix = self._prompting.prefix
        length = lengths_of(splits) + len(prefix)
        self._check_window(errors, length)
        errors.check_width(length)
        start = tf.broadcast_to(tf.constant(prefix, tf.int32), [errors.rows, len(prefix)])
        return tf.concat([start, errors.dense(ids, splits)], 1), errors.clear(length)

    def _check_window(self, errors: Errors, length: tf.Tensor) -> None:
        window = self._prompting.context_window
        message = f"the prompt has more than the model's {window} tokens; shorten it"
        errors.add(length > window, "prompt_too_long", message)

    def _checked(
        self, errors: Errors, ids: tf.Tensor, length: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        size = self._vocabulary_size
        ids, length = errors.checked_ids(ids, length, lambda ids: (ids >= 0) & (ids < size))
        self._check_window(errors, length)
        return ids, errors.clear(length)

    def _continue(
        self,
        errors: Errors,
        ids: tf.Tensor,
        length: tf.Tensor,
        max_new_tokens: tf.Tensor,
        stop: tf.Tensor,
        **options: tf.Tensor,
    ) -> Outputs:
        ids, length = self._checked(errors, ids, length)
        errors.add(tf.equal(length, 0), "empty_prompt", "the prompt needs at least one token")
        sampling = Sampling(**options)
        _check_options(errors, max_new_tokens, stop, sampling)
        limit = length + tf.minimum(max_new_tokens, self._prompting.context_window - length)
        most = self._limits.new_token_limit
        message = f"a row may ask for at most {most} new tokens; lower max_new_tokens"
        errors.add(limit - length > most, "too_many_new_tokens", message)
        errors.check_width(limit)
        length, limit = errors.clear(length), errors.clear(limit)
        sampling = sampling._replace(seed=draw_seeds(sampling.seed))
        rows = self._run(ids[:, : widest(length)], length, limit, stop, sampling)
        return self._completion(errors, rows, length)

    def _completion(self, errors: Errors, rows: Rows, prompt_length: tf.Tensor) -> Outputs:
        made = rows.length - prompt_length
        columns = tf.range(widest(made))
        inside = columns < made[:, None]
        at = tf.where(inside, prompt_length[:, None] + columns, 0)
        ids = tf.gather(rows.ids, at, batch_dims=1)
        # Leave out the tokens that lie wholly within the stop string.
        sizes = tf.where(inside, self._tokenizer.spelling.lengths(ids), 0)
        size = tf.strings.length(rows.data)[:, None]
        was_cut = tf.reduce_sum(sizes, 1, keepdims=True) > size
        inside &= ~was_cut | (tf.cumsum(sizes, 1, exclusive=True) < size)
        length = tf.reduce_sum(tf.cast(inside, tf.int32), 1)
        return errors.reply(
            completion=utf8.repair(rows.data),
            token_ids=tf.where(inside, ids, 0)[:, : widest(length)],
            length=length,
            prompt_length=prompt_length,
            finish_reason=tf.where(errors.ok, tf.where(rows.stopped, "stop", "length"), "error"),
        )


def _check_options(
    errors: Errors, max_new_tokens: tf.Tensor, stop: tf.Tensor, sampling: Sampling
) -> None:
    temperature, top_k, top_p, penalty, _ = sampling
    # Each test is false for NaN.
    rules = {
        "max_new_tokens must be 0 or more": max_new_tokens >= 0,
        "temperature must be finite and 0 or more": (temperature >= 0)
        & (temperature < float("inf")),
        "top_k must be 0 or more": top_k >= 0,
        "top_p must be above 0 and at most 1": (top_p > 0) & (top_p <= 1),
        "repetition_penalty must be finite and above 0": (penalty > 0) & (penalty < float("inf")),
        f"stop must be valid UTF-8 of at most {MAX_STOP_BYTES} bytes": (
            utf8.is_valid(stop) & (tf.strings.length(stop) <= MAX_STOP_BYTES)
        ),
    }
    for message, holds in rules.items():
        errors.add(~holds, "invalid_option", message)
