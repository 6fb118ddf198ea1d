"""Opens an export, served or in its folder, as a side. A REST address needs no TensorFlow."""

from collections.abc import Sequence

import numpy as np

from tfexport.client.api import Client
from tfexport.client.vocabulary import read_vocabulary
from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tools.diff.side import Side


def side_of(target: str, client: Client) -> Side:
    """Returns the export that `client` calls as a side, named `target`."""

    def encode(texts: Sequence[str]) -> list[TokenSpans]:
        rows = [(row.token_ids, row.start, row.end) for row in client.offsets(texts)]
        return [TokenSpans(*np.array(row, np.int64)) for row in rows]

    return Side(
        target, client.model.manifest().match, "export", encode, read_vocabulary(client, target)
    )
