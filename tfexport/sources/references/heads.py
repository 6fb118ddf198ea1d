"""Pooling and heads in NumPy, for a reference that gives only hidden states."""

from collections.abc import Sequence

import numpy as np

from tfexport.models.kerashub.layers import ACTIVATIONS
from tfexport.models.tuned.weights import Classifier, Dense, Norm, Pooling, SentenceHead
from tfexport.sources.references.models import Features, log_softmax


def _pooled(kind: Pooling, hidden: np.ndarray, mask: np.ndarray, first: int = 0) -> np.ndarray:
    seen = hidden[mask > 0]
    pools = {
        "cls": hidden[first],
        "max": seen.max(0),
        "mean": seen.mean(0),
        "mean_sqrt_len_tokens": seen.sum(0) / len(seen) ** 0.5,
        "weightedmean": np.average(seen, 0, np.flatnonzero(mask) + 1),
        "lasttoken": hidden[-1],
    }
    return pools[kind].astype(np.float32)


def through(layers: Sequence[Dense], x: np.ndarray) -> np.ndarray:
    for (kernel, bias), activation, norm in layers:
        x = np.asarray(
            ACTIVATIONS[activation](x @ kernel.numpy().T + (bias.numpy() if bias else 0))
        )
        if norm:
            x = _layer_norm(norm, x)
    return x


def _layer_norm(norm: Norm, x: np.ndarray) -> np.ndarray:
    x = x - x.mean(-1, keepdims=True)
    x *= norm.scale.numpy() / np.sqrt(x.var(-1, keepdims=True) + norm.epsilon)
    return x + norm.bias.numpy() if norm.bias else x


def _unit(x: np.ndarray) -> np.ndarray:
    return x / max(float(np.linalg.norm(x)), 1e-12)


def sentence_embedding(
    head: SentenceHead, row: Features, found: Features, skipped: int = 0
) -> np.ndarray:
    """`found` is what the reference gave for `row`. Its first `skipped` tokens are not pooled."""
    if "sentence_embedding" in found:
        return found["sentence_embedding"]
    mask = row["padding_mask"] * (np.arange(len(row["padding_mask"])) >= skipped)
    pools = [_pooled(kind, found["hidden"], mask, skipped) for kind in head.poolings]
    x = np.concatenate(pools)
    for layer in head.layers:
        if isinstance(layer, Dense):
            x = through([layer], x)
        else:
            x = _layer_norm(layer, x) if isinstance(layer, Norm) else _unit(x)
    return _unit(x) if head.normalize else x


def classification(head: Classifier, row: Features, found: Features) -> dict[str, np.ndarray]:
    """Returns `logits` and `probabilities`, each `[classes]`, as far as the model gives them."""
    if "probabilities" in found:
        return {"probabilities": found["probabilities"]}
    if (logits := found.get("logits")) is None:
        hidden = found.get("decoder_hidden", found["hidden"])
        logits = through(head.layers, _pooled(head.pooling, hidden, row["padding_mask"]))
    if head.activation == "none":
        return {"logits": logits}
    if head.activation == "sigmoid":
        return {"logits": logits, "probabilities": np.exp(-np.logaddexp(0, -logits))}
    # A softmax does not tell logits from their shifts, such as Keras's `log_softmax`.
    return {"probabilities": np.exp(log_softmax(logits))}
