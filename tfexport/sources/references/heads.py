"""Runs pooling and heads in NumPy, for a reference that gives only hidden states."""

from collections.abc import Sequence

import numpy as np

from tfexport.models.kerashub.layers import ACTIVATIONS
from tfexport.models.tuned.weights import Classifier, Dense, Norm, Pooling, SentenceHead
from tfexport.sources.references.models import Features, log_softmax

# A vector is never divided by less than this, as in `torch.nn.functional.normalize`.
_MIN_NORM = 1e-12


def _pooled(kind: Pooling, hidden: np.ndarray, mask: np.ndarray, first: int = 0) -> np.ndarray:
    """Pools `hidden`, `[tokens, width]`, to `[width]`.

    `mask` is `[tokens]`, and `first` is the index of the token that `cls` pooling takes.
    """
    unmasked = hidden[mask > 0]
    pools = {
        "cls": hidden[first],
        "max": unmasked.max(0),
        "mean": unmasked.mean(0),
        "mean_sqrt_len_tokens": unmasked.sum(0) / len(unmasked) ** 0.5,
        "weightedmean": np.average(unmasked, 0, np.flatnonzero(mask) + 1),
        "lasttoken": hidden[-1],
    }
    return pools[kind].astype(np.float32)


def apply_dense(layers: Sequence[Dense], states: np.ndarray) -> np.ndarray:
    """Applies dense layers to `states`, `[..., width]`, and returns `[..., outputs]`."""
    for (kernel, bias), activation, norm in layers:
        projected = states @ kernel.numpy().T + (bias.numpy() if bias else 0)
        states = np.asarray(ACTIVATIONS[activation](projected))
        if norm:
            states = _layer_norm(norm, states)
    return states


def _layer_norm(norm: Norm, states: np.ndarray) -> np.ndarray:
    """Normalizes `states`, `[..., width]`, over its last axis."""
    states = states - states.mean(-1, keepdims=True)
    states *= norm.scale.numpy() / np.sqrt(states.var(-1, keepdims=True) + norm.epsilon)
    return states + norm.bias.numpy() if norm.bias else states


def _unit_length(vector: np.ndarray) -> np.ndarray:
    """Scales `vector`, `[width]`, to an L2 norm of 1."""
    return vector / max(float(np.linalg.norm(vector)), _MIN_NORM)


def sentence_embedding(
    head: SentenceHead, row: Features, outputs: Features, skipped: int = 0
) -> np.ndarray:
    """Returns the embedding of `row`, `[dimensions]`.

    `outputs` is what the reference gave for `row`, whose first `skipped` tokens are not pooled.
    """
    if "sentence_embedding" in outputs:
        return outputs["sentence_embedding"]
    mask = row["padding_mask"] * (np.arange(len(row["padding_mask"])) >= skipped)
    pools = [_pooled(kind, outputs["hidden"], mask, skipped) for kind in head.poolings]
    embedding = np.concatenate(pools)
    for layer in head.layers:
        if isinstance(layer, Dense):
            embedding = apply_dense([layer], embedding)
        elif isinstance(layer, Norm):
            embedding = _layer_norm(layer, embedding)
        else:
            embedding = _unit_length(embedding)
    return _unit_length(embedding) if head.normalize else embedding


def classification(head: Classifier, row: Features, outputs: Features) -> dict[str, np.ndarray]:
    """Returns `logits` and `probabilities`, each `[classes]`, as far as the model gives them.

    `outputs` is what the reference gave for `row`.
    """
    if "probabilities" in outputs:
        return {"probabilities": outputs["probabilities"]}
    if (logits := outputs.get("logits")) is None:
        hidden = outputs.get("decoder_hidden", outputs["hidden"])
        logits = apply_dense(head.layers, _pooled(head.pooling, hidden, row["padding_mask"]))
    if head.activation == "none":
        return {"logits": logits}
    if head.activation == "sigmoid":
        return {"logits": logits, "probabilities": np.exp(-np.logaddexp(0, -logits))}
    # A softmax does not tell logits from their shifts, such as Keras's `log_softmax`.
    return {"probabilities": np.exp(log_softmax(logits))}
