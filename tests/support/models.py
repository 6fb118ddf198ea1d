"""KerasHub's own forward pass, as the reference for generation and scoring."""

import numpy as np
import tensorflow as tf

TIE = 1e-3


def log_probabilities(backbone, rows, first=None):
    """For each row, the distributions that follow its tokens, from position `first[row]` on."""
    width = max(map(len, rows))
    ids = np.array([row + [0] * (width - len(row)) for row in rows], np.int32)
    mask = np.array([[1] * len(row) + [0] * (width - len(row)) for row in rows], np.int32)
    hidden = backbone({"token_ids": ids, "padding_mask": mask})
    return [
        tf.nn.log_softmax(backbone.token_embedding(own[start : len(row)], reverse=True)).numpy()
        for row, own, start in zip(rows, hidden, first or [0] * len(rows), strict=True)
    ]


def assert_greedy(backbone, prompts, generations, end_ids):
    """Every token is the reference's best after what precedes it, or ties with it.

    Returns the reference's log-probabilities of the generated tokens.
    """
    rows = [prompt + made.token_ids for prompt, made in zip(prompts, generations, strict=True)]
    tables = log_probabilities(backbone, rows, [len(prompt) - 1 for prompt in prompts])
    chosen = []
    for made, table in zip(generations, tables, strict=True):
        own = table[np.arange(len(made.token_ids)), made.token_ids]
        assert (table[:-1].max(1) - own < TIE).all(), (made, table.argmax(1))
        if made.finish_reason == "stop":
            assert table[-1].max() - table[-1, end_ids].max() < TIE
        chosen.append(own)
    return chosen
