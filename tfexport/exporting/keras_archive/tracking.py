"""Gets lookup tables into an `ExportArchive` on every supported Keras."""

from collections.abc import Iterable
from typing import Any

import keras


class ResourceCarrier(keras.layers.StringLookup):
    """Holds tables and variables for a SavedModel. It is never called.

    Keras 3.7 saves no table that it finds in a tracked layer, unless a `StringLookup` or one of
    its kin holds it: that is the "untracked resource" error. So this is a `StringLookup`.
    """

    def __init__(self, resources: Iterable[Any]) -> None:
        super().__init__(vocabulary=["unused"])
        for index, resource in enumerate(resources):
            self._track_trackable(resource, f"resource_{index}")
        self.built = True
