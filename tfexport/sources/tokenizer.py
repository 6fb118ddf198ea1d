"""A source's tokenizer in one mode."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import keras

from tfexport.sources.references.pipelines import Encode
from tfexport.tokenizer.pipeline import Pipeline

# This stands for a tokenizer that no pipeline describes.
NO_PIPELINE = Pipeline.from_parts({"type": "WordLevel", "vocab": {}})


@dataclass(frozen=True)
class LoadedTokenizer:
    match: str
    # With its special tokens registered.
    whole: Pipeline
    parse_special: bool
    # Given `pipeline`, what Python gives for it. Some references take seconds to set up.
    make_reference: Callable[[Pipeline], Encode]
    # The KerasHub object or the Transformers one that it was read from, if either.
    keras: Any = None
    transformers: Any = None
    # Where it was read from neither, its `special_tokens_map`.
    stored_special_tokens: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def pipeline(self) -> Pipeline:
        return self.whole if self.parse_special else self.whole.without_special_tokens()

    @cached_property
    def reference(self) -> Encode:
        return self.make_reference(self.pipeline)

    @property
    def is_vectorizer(self) -> bool:
        return isinstance(self.keras, keras.layers.TextVectorization)

    @property
    def is_absent(self) -> bool:
        """Whether the model reads strings in its own code, with no tokenizer to export."""
        return self.match == "keras-graph" and self.keras is None

    @property
    def control_tokens(self) -> dict[str, int]:
        """Start and end tokens and their kin, also where the pipeline does not look for them."""
        return self.whole.control_tokens

    @cached_property
    def special_tokens_map(self) -> dict[str, Any]:
        """This has its special tokens under Transformers' names, such as `eos_token`."""
        if self.transformers is not None:
            return self.transformers.special_tokens_map
        names = {"bos": "start", "eos": "end", "pad": "pad", "mask": "mask"}
        tokens = {f"{x}_token": getattr(self.keras, f"{y}_token", None) for x, y in names.items()}
        return {name: x for name, x in tokens.items() if x} or dict(self.stored_special_tokens)

    @property
    def end_id(self) -> int | None:
        found = getattr(
            self.transformers, "eos_token_id", getattr(self.keras, "end_token_id", None)
        )
        if found is None:
            return self.whole.ids.get(self.stored_special_tokens.get("eos_token", ""))
        return int(found)

    @cached_property
    def mask(self) -> tuple[str, int] | None:
        """The mask token and its id."""
        if token := self.stored_special_tokens.get("mask_token"):
            return token, self.whole.ids[token]
        own = self.keras if self.transformers is None else self.transformers
        if (id_ := getattr(own, "mask_token_id", None)) is None:
            return None
        return getattr(own, "mask_token", None) or own.id_to_token(id_), int(id_)
