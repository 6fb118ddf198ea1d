"""Changes a row's scores before its next token is chosen, as Transformers' processors do.

Each processor takes `input_ids` `[beams, tokens]`, which are the prompt and the completion so far,
and `scores` `[beams, vocab_size]`. It returns the new scores. Outside beam search, there is one
beam. To add a processor, give `rules.py` its option and add an entry to `LOGITS_PROCESSORS`.
"""

import math
from collections.abc import Callable
from functools import partial

import tensorflow as tf

from tfexport.models.decoding.rules import Numbers, Rules, decoded
from tfexport.ops.ragged import positions

Processor = Callable[[tf.Tensor, tf.Tensor, Rules], tf.Tensor]

# Penalized scores are clipped to this, so that the difference of two is still a finite float32.
MAX_SCORE = 1e37


def sequence_bias(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Adds each bias to the last id of its sequence, where the row ends in the ids before that.

    `bad_words_ids`, `suppress_tokens` and `logit_bias` are such biases too.
    """
    entries = tf.reshape(decoded(rules.lists.sequence_bias, tf.float32), [-1, 2])
    values, is_bias = entries[:, 0], entries[:, 1] > 0
    ids = tf.cast(tf.where(is_bias, 0.0, values), tf.int32)
    biases = positions(is_bias)
    sequence = tf.cumsum(tf.cast(is_bias, tf.int32), exclusive=True)
    # This is 0 for a sequence's last id, 1 for the one before that, and so on.
    back = tf.gather(biases, sequence) - 1 - tf.range(tf.size(ids))
    length = tf.shape(input_ids)[1]
    earlier = tf.gather(input_ids, tf.clip_by_value(length - back, 0, length - 1), axis=1)
    differs = (back > 0) & ((back > length) | tf.not_equal(earlier, ids))
    misses = tf.math.unsorted_segment_sum(
        tf.transpose(tf.cast(differs, tf.int32)), sequence, tf.size(biases)
    )
    amounts = tf.where(tf.transpose(misses) > 0, 0.0, tf.gather(values, biases))
    return _add(scores, tf.gather(ids, biases - 1), amounts)


def repetition_penalty(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Penalizes the tokens that the prompt or the completion already has."""
    penalty = rules.numbers.repetition_penalty
    penalized = tf.where(scores > 0, scores / penalty, scores * penalty)
    is_repeated = _add(tf.zeros_like(scores), input_ids, 1.0) > 0
    return tf.where(is_repeated, tf.clip_by_value(penalized, -MAX_SCORE, MAX_SCORE), scores)


def presence_and_frequency(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Penalizes the tokens of the completion, once and for each time, as OpenAI's API does."""
    numbers = rules.numbers
    counts = _add(tf.zeros_like(scores), input_ids[:, _int(numbers.prompt_length) :], 1.0)
    return scores - numbers.frequency_penalty * counts - numbers.presence_penalty * tf.sign(counts)


def no_repeat_ngram(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Bans the tokens that would repeat an n-gram of the row."""
    return _ban_ngrams(input_ids, input_ids, scores, _int(rules.numbers.no_repeat_ngram_size))


def encoder_no_repeat_ngram(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Bans the tokens that would repeat an n-gram of the prompt."""
    prompt = decoded(rules.lists.prompt_ids, tf.int32)[None]
    return _ban_ngrams(prompt, input_ids, scores, _int(rules.numbers.encoder_no_repeat_ngram_size))


def min_length(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Bans the end tokens."""
    return _add(scores, tf.constant(rules.end_ids, tf.int32), -math.inf)


def forced_bos(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Bans every token but `forced_bos_token_id`."""
    return _only(scores, rules.numbers.forced_bos_token_id)


def forced_eos(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Bans every token but `forced_eos_token_id`."""
    return _only(scores, rules.numbers.forced_eos_token_id)


def begin_suppress(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Bans `begin_suppress_tokens`."""
    return _add(scores, decoded(rules.lists.begin_suppress_tokens, tf.int32), -math.inf)


def allowed_tokens(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Bans the tokens whose bit is not set. The others stay possible, whatever has banned them."""
    vocab_size = tf.shape(scores)[1]
    data = tf.cast(decoded(rules.lists.allowed_tokens, tf.uint8), tf.int32)
    bits = tf.reshape(tf.bitwise.bitwise_and(data[:, None], [1 << i for i in range(8)]), [-1])
    bits = tf.pad(bits[:vocab_size], [[0, tf.maximum(vocab_size - tf.size(bits), 0)]])
    return tf.where(bits > 0, tf.maximum(scores, -MAX_SCORE), -math.inf)


def renormalize(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Makes the scores log-probabilities again, which matters only to beam search."""
    return tf.nn.log_softmax(tf.maximum(scores, -MAX_SCORE))


def _first_free_position(numbers: Numbers) -> tf.Tensor:
    """Returns the length of a row before its first token that is neither prompt nor forced."""
    is_forced = (numbers.forced_bos_token_id >= 0) & (numbers.prompt_length < 2)
    return numbers.prompt_length + tf.cast(is_forced, tf.float32)


# These run in Transformers' order. Beside each is when it applies, given the options that are
# numbers, those that are lists, and the length of the row.
LOGITS_PROCESSORS: dict[Processor, Callable[..., tf.Tensor]] = {
    sequence_bias: lambda _, lists, __: tf.not_equal(lists.sequence_bias, ""),
    repetition_penalty: lambda x, *_: tf.not_equal(x.repetition_penalty, 1),
    presence_and_frequency: lambda x, *_: abs(x.presence_penalty) + abs(x.frequency_penalty) > 0,
    no_repeat_ngram: lambda x, *_: x.no_repeat_ngram_size > 0,
    encoder_no_repeat_ngram: lambda x, *_: x.encoder_no_repeat_ngram_size > 0,
    min_length: lambda x, _, length: length < x.min_length,
    forced_bos: lambda x, _, length: (x.forced_bos_token_id >= 0) & tf.equal(length, 1),
    forced_eos: lambda x, _, length: (x.forced_eos_token_id >= 0) & (length + 1 >= x.max_length),
    begin_suppress: lambda x, _, length: tf.equal(length, _first_free_position(x)),
    allowed_tokens: lambda _, lists, __: tf.not_equal(lists.allowed_tokens, ""),
    renormalize: lambda x, *_: x.renormalize_logits > 0,
}


def process(input_ids: tf.Tensor, scores: tf.Tensor, rules: Rules) -> tf.Tensor:
    """Returns `scores` `[beams, vocab_size]` after each processor that applies to this step."""
    length = tf.cast(tf.shape(input_ids)[1], tf.float32)
    for processor, applies in LOGITS_PROCESSORS.items():
        scores = tf.cond(
            applies(rules.numbers, rules.lists, length),
            partial(processor, input_ids, scores, rules),
            partial(tf.identity, scores),
        )
    return scores


def _int(number: tf.Tensor) -> tf.Tensor:
    return tf.cast(number, tf.int32)


def _add(scores: tf.Tensor, ids: tf.Tensor, amounts: tf.Tensor | float) -> tf.Tensor:
    """Adds `amounts` to the `scores` of `ids`. Both broadcast to `[beams, entries]`.

    A model may have more input embeddings than logits, so an id that has no score is passed over.
    """
    beams, vocab_size = tf.unstack(tf.shape(scores), 2)
    beam = tf.broadcast_to(tf.range(beams)[:, None], [beams, tf.shape(ids)[-1]])
    ids = tf.broadcast_to(ids, tf.shape(beam))
    cells = tf.stack([beam, tf.minimum(ids, vocab_size - 1)], 2)
    return tf.tensor_scatter_nd_add(scores, cells, tf.where(ids < vocab_size, amounts, 0.0))


def _only(scores: tf.Tensor, token_id: tf.Tensor) -> tf.Tensor:
    """Returns scores of the shape of `scores`, by which just the scalar `token_id` is possible."""
    is_token = tf.equal(tf.range(tf.shape(scores)[1]), _int(token_id))
    return tf.where(is_token, tf.zeros_like(scores), -math.inf)


def _ban_ngrams(
    source: tf.Tensor, input_ids: tf.Tensor, scores: tf.Tensor, size: tf.Tensor
) -> tf.Tensor:
    """Bans what would end `input_ids` in an n-gram of `source`, `[beams or 1, source tokens]`."""
    prefix = tf.shape(input_ids)[1] - size + 1 + tf.range(size - 1)
    count = tf.where(tf.reduce_any(prefix < 0), 0, tf.maximum(tf.shape(source)[1] - size + 1, 0))
    ngrams = tf.gather(source, tf.range(count)[:, None] + tf.range(size), axis=1)
    ending = tf.gather(input_ids, tf.maximum(prefix, 0), axis=1)
    matches = tf.reduce_all(tf.equal(ngrams[:, :, :-1], ending[:, None]), 2)
    return _add(scores, ngrams[:, :, -1], tf.where(matches, -math.inf, 0.0))
