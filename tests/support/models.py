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
    # Like lengths together, since most of the time would go to padding.
    order, tables = sorted(range(len(rows)), key=lambda i: len(rows[i])), {}
    for part in (order[start : start + 16] for start in range(0, len(order), 16)):
        own, first = [rows[i] for i in part], [len(prompts[i]) - 1 for i in part]
        tables.update(zip(part, log_probabilities(backbone, own, first), strict=True))
    chosen = []
    for index, made in enumerate(generations):
        table = tables[index]
        own = table[np.arange(len(made.token_ids)), made.token_ids]
        assert (table[:-1].max(1) - own < TIE).all(), (made, table.argmax(1))
        if made.finish_reason == "stop":
            assert table[-1].max() - table[-1, end_ids].max() < TIE
        chosen.append(own)
    return chosen
