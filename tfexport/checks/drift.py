"""Whether the libraries installed now still give the ids that they gave at export."""

from importlib.metadata import version
from typing import Any

from tfexport.archive.manifest import Manifest
from tfexport.checks.expected import Expected
from tfexport.checks.parity import comparison, differing
from tfexport.checks.references import Encode, pipeline_reference
from tfexport.errors import brief


def keras_hub_recipe(tokenizer: Any, parse_special: bool) -> dict[str, Any]:
    from tfexport.sources.kerashub import tokenizers

    special = tokenizers.special_tokens(tokenizer) if parse_special else []
    return {"add_prefix_space": tokenizer.add_prefix_space, "unsplittable_tokens": special}


def installed_reference(manifest: Manifest, expected: Expected) -> Encode | None:
    """The export's reference, rebuilt in today's libraries. None if it cannot be."""
    if not expected.pipeline:
        return None
    if not expected.keras_hub:
        return pipeline_reference(expected.pipeline)

    from tfexport.checks import live
    from tfexport.sources.kerashub import tokenizers

    merges = [" ".join(pair) for pair in expected.pipeline.config["model"]["merges"]]
    tokenizer = tokenizers.BytePairTokenizer(expected.pipeline.ids, merges, **expected.keras_hub)
    if manifest.match == "keras-graph":
        return live.graph_reference(tokenizer)
    match: Any = manifest.match
    return live.live_reference(tokenizer, tokenizers.pipeline_of(tokenizer, match), True)


def find_drift(manifest: Manifest, expected: Expected) -> str | None:
    library = "keras-hub" if expected.keras_hub else "tokenizers"
    installed = f"The installed {library} {version(library)}"
    try:
        if not (reference := installed_reference(manifest, expected)):
            return None
        now = reference(expected.texts)
    except Exception as error:
        # Whatever an upgrade broke, it is no damage to the export.
        return f"{installed} can no longer run this export's reference: {brief(error)}"
    if not (wrong := differing(expected.texts, now, expected.ids)):
        return None
    first = wrong[0]
    return (
        f"{installed} differs on {len(wrong)} of {len(now)} texts from "
        f"{manifest.libraries[library]}, which made this export. The export is intact, but Python "
        "no longer gives its ids. Export again to follow Python, or pin the old version.\n"
        + comparison(expected.texts[first], export=expected.ids[first], installed=now[first])
    )
