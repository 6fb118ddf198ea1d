"""The signatures that give embeddings and labels. Each public method is the signature so named."""

from functools import partial

import tensorflow as tf

from tfexport.archive.rows import Errors, Outputs, widest
from tfexport.archive.token_signatures import Signatures
from tfexport.errors import UnsupportedError
from tfexport.limits import Limits
from tfexport.models import neighbours
from tfexport.models.embedding import Embedder, States, hidden_states, sentence_embedding, through
from tfexport.models.framing import Framed, Rows
from tfexport.models.weights import variable
from tfexport.tokenizer.flat import assign, lengths_of, positions, row_of, spans
from tfexport.tokenizer.graph import GraphTokenizer


class EncoderSignatures:
    def __init__(
        self, tokenizer: GraphTokenizer, embedder: Embedder, unknown_text: str, limits: Limits
    ) -> None:
        self._tokenizer, self._embedder, self._limits = tokenizer, embedder, limits
        self._entries, self._width = embedder.table.shape
        self._scales = variable(neighbours.inverse_norms(embedder.table))
        # Traced once and shared, so that the archive holds one copy of the model's loop.
        ints = tf.TensorSpec([None], tf.int32)
        self._traced = tf.function(
            partial(hidden_states, embedder),
            input_signature=[Rows(ints, ints, ints), tf.TensorSpec([], tf.bool)],
            autograph=False,
        )
        self._unknown = self._embed_now(unknown_text)

    @property
    def resources(self) -> list[tf.Variable]:
        return [*self._embedder.variables, self._scales]

    def all(self) -> Signatures:
        names = ["embed", "inspect", "neighbours"]
        if self._embedder.classifier:
            names += ["classify", "classify_pair"]
        return {name: getattr(self, name) for name in names}

    def embed(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits)
        framed = self._framed(errors, text)
        return self._embeddings(errors, framed, self._states(framed.rows(errors.ok), False))

    def inspect(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits)
        framed = self._framed(errors, text)
        errors.check_width(tf.minimum(framed.length, tf.int32.max // self._width) * self._width)
        rows, length = framed.rows(errors.ok), errors.clear(framed.length)
        states, columns = self._states(rows, True), widest(length)

        starts = states.order * columns
        places = spans(starts, starts + tf.gather(length, states.order))
        tokens = _placed(states.tokens, places, errors.rows * columns)
        return self._embeddings(errors, framed, states) | {
            "token_ids": errors.dense(rows.ids, rows.splits),
            "length": length,
            "token_embeddings": tf.reshape(tokens, [errors.rows, columns, self._width]),
        }

    def neighbours(self, token_ids: tf.Tensor, length: tf.Tensor) -> Outputs:
        errors, spelling = Errors(length, self._limits), self._tokenizer.spelling
        ids, length = errors.checked_ids(
            token_ids, length, lambda ids: spelling.is_id(ids) & (ids < self._entries)
        )
        errors.check_width(length * neighbours.COUNT)
        inside = tf.sequence_mask(errors.clear(length))
        places = positions(tf.reshape(inside, [-1]))
        found = neighbours.nearest(
            self._embedder.table.read_value(),
            self._scales.read_value(),
            spelling.is_id(tf.range(self._entries)),
            tf.gather_nd(ids, tf.where(inside)),
        )
        shape = [errors.rows, tf.shape(inside)[1], neighbours.COUNT]
        nearest, similarity = (
            tf.reshape(_placed(x, places, tf.size(inside)), shape) for x in found
        )
        return errors.reply(neighbour_ids=nearest, similarity=similarity)

    def classify(self, text: tf.Tensor) -> Outputs:
        return self._classify(text)

    def classify_pair(self, text: tf.Tensor, text_pair: tf.Tensor) -> Outputs:
        return self._classify(text, text_pair)

    def _classify(self, *texts: tf.Tensor) -> Outputs:
        head, errors = self._embedder.classifier, Errors(texts[0], self._limits)
        assert head
        framed = self._framed(errors, *texts)
        states = self._states(framed.rows(errors.ok), False)
        logits = through(head.layers, states.pools["cls"])
        probabilities = tf.sigmoid(logits) if head.independent else tf.nn.softmax(logits)
        best = _placed(tf.argmax(logits, 1, tf.int32), states.order, errors.rows)
        return errors.reply(
            probabilities=self._by_row(errors, states, probabilities),
            logits=self._by_row(errors, states, logits),
            label=errors.clear(tf.gather(head.labels, best)),
            label_id=best,
            truncated=errors.ok & framed.truncated,
        )

    def _framed(self, errors: Errors, *texts: tf.Tensor) -> Framed:
        """Also finds every error but that of a `token_embeddings` too large."""
        framed = self._frame(*map(errors.checked_text, texts))
        errors.add(
            tf.equal(framed.length, 0), "no_tokens", "the text has no token, so it has no embedding"
        )
        rows = framed.rows(errors.ok)
        strange = tf.cast((rows.ids < 0) | (rows.ids >= self._entries), tf.int32)
        errors.add(
            tf.math.unsorted_segment_sum(strange, row_of(rows.splits), errors.rows) > 0,
            "invalid_id",
            "the model has no embedding for a token of this text; resize its embeddings to fit "
            "the tokenizer",
        )
        errors.checked_width(self._widest_output)
        return framed

    def _frame(self, *texts: tf.Tensor) -> Framed:
        framing = self._embedder.framing
        return Framed(framing, [self._tokenizer.ids(framing.prepare(text)) for text in texts])

    def _states(self, rows: Rows, keep_tokens: bool) -> States:
        # Outside an export, tracing would take longer than a few calls do.
        run = self._traced.python_function if tf.executing_eagerly() else self._traced
        return run(rows, tf.constant(keep_tokens))

    @property
    def _widest_output(self) -> int:
        sentence, classifier = self._embedder.sentence, self._embedder.classifier
        layers = (sentence.layers if sentence else ()) + (classifier.layers if classifier else ())
        pooled = self._width * (len(sentence.poolings) if sentence else 1)
        return max([pooled, *(layer.linear.kernel.shape[0] for layer in layers)])

    def _by_row(self, errors: Errors, states: States, values: tf.Tensor) -> tf.Tensor:
        """One vector for each row, or none at all if the rows are too many."""
        values = values[:, : errors.checked_width(self._widest_output)]
        return _placed(values, states.order, errors.rows)

    def _embeddings(self, errors: Errors, framed: Framed, states: States) -> Outputs:
        mean, outputs = states.pools["mean"], {}
        if head := self._embedder.sentence:
            sentences = sentence_embedding(head, states.pools)
            outputs["sentence_embedding"] = self._by_row(errors, states, sentences)
        distance = tf.norm(mean - self._unknown, axis=1)
        return errors.reply(
            embedding=self._by_row(errors, states, mean),
            distance_from_unknown=_placed(distance, states.order, errors.rows),
            truncated=errors.ok & framed.truncated,
            **outputs,
        )

    def _embed_now(self, text: str) -> tf.Tensor:
        rows = self._frame(tf.constant([text])).rows(tf.ones(1, bool))
        if not lengths_of(rows.splits)[0] or not all(0 <= i < self._entries for i in rows.ids):
            raise UnsupportedError(
                f"The model has {self._entries:,} embeddings, and none for {text!r}. Attach the "
                "tokenizer that the model was trained with, or resize its embeddings."
            )
        return self._states(rows, False).pools["mean"]


def _placed(values: tf.Tensor, places: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """`size` rows of zeros, with `values` at `places`."""
    source = assign(tf.zeros([size], tf.int32), places, tf.range(tf.size(places)) + 1)
    return tf.gather(tf.pad(values, [[1, 0]] + [[0, 0]] * (values.shape.rank - 1)), source)
