"""Holds a source's tokenizer in one match."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras

from tfexport.sources.references.pipelines import Encode
from tfexport.tokenizer.pipeline import Pipeline

# This stands for a tokenizer that no pipeline describes.
NO_PIPELINE = Pipeline.from_parts({"type": "WordLevel", "vocab": {}})
# For each of Transformers' names for a special token, KerasHub's name.
_KERAS_TOKEN_NAMES = {
    "bos_token": "start_token",
    "eos_token": "end_token",
    "pad_token": "pad_token",
    "mask_token": "mask_token",
}


@dataclass(frozen=True)
class LoadedTokenizer:
    """This is a tokenizer as a pipeline to compile, with the reference to check that against."""

    # A `Match`, or "keras-graph" where the export keeps Keras's own graph.
    match: str
    # The pipeline with its special tokens registered, whatever `parse_special` says.
    full_pipeline: Pipeline
    # Whether a special token that is spelt in a text gets its special id.
    parse_special: bool
    # This makes `reference` from `pipeline`. Some references take seconds to set up.
    make_reference: Callable[[Pipeline], Encode]
    # The KerasHub object or the Transformers one that it was read from, if either.
    keras: Any = None
    transformers: Any = None
    # The `special_tokens_map` of a tokenizer that was read from neither.
    stored_special_tokens: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def pipeline(self) -> Pipeline:
        """Returns the pipeline that is exported."""
        return (
            self.full_pipeline
            if self.parse_special
            else self.full_pipeline.without_special_tokens()
        )

    @cached_property
    def reference(self) -> Encode:
        """Returns the Python function whose ids the export must give."""
        return self.make_reference(self.pipeline)

    @property
    def is_vectorizer(self) -> bool:
        return isinstance(self.keras, keras.layers.TextVectorization)

    @property
    def is_absent(self) -> bool:
        """Tells whether the model reads strings in its own code, with no tokenizer to export."""
        return self.match == "keras-graph" and self.keras is None

    @property
    def control_tokens(self) -> dict[str, int]:
        """Returns the ids of the start, end and like tokens, also those never sought in a text."""
        return self.full_pipeline.control_tokens

    @cached_property
    def special_tokens_map(self) -> dict[str, Any]:
        """Returns the special tokens under Transformers' names, such as `eos_token`."""
        if self.transformers is not None:
            return self.transformers.special_tokens_map
        tokens = {
            name: token
            for name, keras_name in _KERAS_TOKEN_NAMES.items()
            if (token := getattr(self.keras, keras_name, None))
        }
        return tokens or dict(self.stored_special_tokens)

    @property
    def end_id(self) -> int | None:
        """Returns the id of the end-of-sequence token, if there is one."""
        keras_end_id = getattr(self.keras, "end_token_id", None)
        end_id = getattr(self.transformers, "eos_token_id", keras_end_id)
        if end_id is None:
            return self.full_pipeline.ids.get(self.stored_special_tokens.get("eos_token", ""))
        return int(end_id)

    @cached_property
    def mask(self) -> tuple[str, int] | None:
        """Returns the mask token and its id, if there is one."""
        if token := self.stored_special_tokens.get("mask_token"):
            return token, self.full_pipeline.ids[token]
        tokenizer = self.keras if self.transformers is None else self.transformers
        if (id_ := getattr(tokenizer, "mask_token_id", None)) is None:
            return None
        return getattr(tokenizer, "mask_token", None) or tokenizer.id_to_token(id_), int(id_)
