"""`tfexport.exportable` wraps a KerasHub tokenizer so that Keras can export it."""

from typing import Any

import keras_hub
import tensorflow as tf

from tfexport.errors import InputError
from tfexport.exporting.keras_archive import layers
from tfexport.format.options import Cache, Match, SpecialTokensMode, check_tokenizer_options
from tfexport.models.kerashub import tokenizers
from tfexport.models.kerashub.training import training_match


def exportable(
    tokenizer_or_preprocessor: Any,
    cache: Cache = "strip",
    match: Match | None = None,
    special_tokens: SpecialTokensMode = "parse",
) -> Any:
    """Returns a Keras layer with the same call and outputs, which a SavedModel can hold.

    It takes a tokenizer, a preprocessor, or a task, which stands for its preprocessor.
    `cache="strip"` rebuilds the tokenizer without state, to give the ids of `match`. For a task,
    the default is the ids that `fit()` feeds it, and otherwise it is `"preset"`. `cache="track"`
    keeps KerasHub's own graph and its growing cache, and takes no `match`. The original object is
    left as it is.
    """
    check_tokenizer_options(match, cache, special_tokens)
    tokenizers.require_tensorflow_backend()
    original = tokenizer_or_preprocessor
    if isinstance(original, keras_hub.models.Task):
        task = original
        original = task.preprocessor
        if original is None:
            raise InputError(
                f"This {type(task).__name__} has no preprocessor. Attach the one that it was "
                "trained with."
            )
        match = match or training_match(task)
    is_preprocessor = isinstance(original, keras_hub.models.Preprocessor)
    tokenizer = original.tokenizer if is_preprocessor else original
    if isinstance(tokenizer, layers.StandIn):
        raise InputError("This layer is exportable already. Wrap the original instead.")
    if not isinstance(tokenizer, keras_hub.tokenizers.Tokenizer):
        raise InputError(
            "exportable() takes a KerasHub tokenizer, preprocessor or task, not "
            f"{type(original).__name__}. Export any other model whole, with tfexport.export()."
        )

    # Tables belong to the layer, even if this runs inside a traced function.
    with tf.init_scope():
        if cache == "track":
            stand_in = layers.tracked_stand_in(tokenizer)
        else:
            pipeline = tokenizers.pipeline_of(tokenizer, match or "preset")
            if special_tokens == "text":
                pipeline = pipeline.without_special_tokens()
            stand_in = layers.rebuilt_stand_in(tokenizer, pipeline, match or "preset")
        if not is_preprocessor:
            return stand_in
        config = original.get_config() | {"tokenizer": stand_in, "name": None}
        preprocessor = type(original).from_config(config)
        preprocessor.build(None)
    return preprocessor
