"""Every reader turns a pipeline down in the same way, through `refuse`."""

from typing import NoReturn

from tfexport.errors import UnsupportedError


def refuse(component: str) -> NoReturn:
    """Raises an `UnsupportedError`. `component` goes on from "This tokenizer has"."""
    raise UnsupportedError(
        f"This tokenizer has {component}, which tfexport cannot rebuild exactly.",
        "If KerasHub loads the model, try another --match, or --cache track to keep KerasHub's "
        "own graph.",
    )
