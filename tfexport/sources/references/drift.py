"""Checks whether the libraries installed now still give the ids that they gave at export."""

from importlib.metadata import version
from typing import Any, cast

from tfexport.errors import brief
from tfexport.format.manifest import Manifest
from tfexport.format.options import Match
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.parity import comparison, differing
from tfexport.sources.references.pipelines import Encode, pipeline_reference
from tfexport.tokenizer.pipeline import SENTENCE_PIECE


def keras_hub_recipe(tokenizer: Any, parse_special: bool) -> dict[str, Any]:
    """Returns the class and the arguments with which `installed_reference` rebuilds `tokenizer`."""
    from tfexport.models.kerashub import tokenizers

    recipe = {
        "class": f"{tokenizers.family_of(tokenizer)}Tokenizer",
        "parse_special": parse_special,
    }
    arguments = {"add_prefix_space": tokenizer.add_prefix_space}
    if recipe["class"] == "BytePairTokenizer":
        arguments["unsplittable_tokens"] = tokenizers.special_tokens(tokenizer)
    if pattern := getattr(tokenizer, "split_pattern", None):
        arguments["split_pattern"] = pattern
    return recipe | {"arguments": arguments}


def installed_reference(manifest: Manifest, expected: Expected) -> Encode | None:
    """Rebuilds the export's reference in the installed libraries, or returns None if it cannot."""
    if not expected.pipeline:
        return None
    if not expected.keras_hub:
        return pipeline_reference(expected.pipeline)

    import keras_hub

    from tfexport.models.kerashub import tokenizers
    from tfexport.sources.references import keras_tokenizers

    recipe, pipeline = expected.keras_hub, expected.pipeline
    merges = [" ".join(pair) for pair in pipeline.config["model"]["merges"]]
    tokenizer_class = getattr(keras_hub.tokenizers, recipe["class"])
    tokenizer = tokenizer_class(pipeline.ids, merges, **recipe["arguments"])
    if manifest.match == "keras-graph":
        return keras_tokenizers.graph_reference(tokenizer)
    installed_pipeline = tokenizers.pipeline_of(tokenizer, cast(Match, manifest.match))
    if not recipe["parse_special"]:
        installed_pipeline = installed_pipeline.without_special_tokens()
    return keras_tokenizers.live_reference(tokenizer, installed_pipeline, recipe["parse_special"])


def _library(expected: Expected) -> str:
    """Returns the name of the library that runs the reference."""
    pipeline = expected.pipeline
    if pipeline and pipeline.config["model"]["type"] == SENTENCE_PIECE:
        return "tensorflow-text" if pipeline.is_keras_graph else "sentencepiece"
    is_standard = pipeline and pipeline.is_standard and not expected.keras_hub
    return "tokenizers" if is_standard else "keras-hub"


def find_drift(manifest: Manifest, expected: Expected) -> str | None:
    """Returns a warning if the installed library no longer gives the stored ids."""
    library = _library(expected)
    installed = f"The installed {library} {version(library)}"
    try:
        if not (reference := installed_reference(manifest, expected)):
            return None
        installed_ids = reference(expected.texts)
    except Exception as error:
        # Whatever an upgrade broke, it is no damage to the export.
        return f"{installed} can no longer run this export's reference: {brief(error)}"
    if not (wrong := differing(expected.texts, installed_ids, expected.ids)):
        return None
    first = wrong[0]
    return (
        f"{installed} differs on {len(wrong)} of {len(installed_ids)} texts from "
        f"{manifest.libraries[library]}, which made this export. The export is intact, but Python "
        "no longer gives its ids. Export again to follow Python, or pin the old version.\n"
        + comparison(
            expected.texts[first], export=expected.ids[first], installed=installed_ids[first]
        )
    )
