"""The one way in which a reader turns a pipeline down."""

from typing import NoReturn

from tfexport.errors import UnsupportedError


def refuse(component: str) -> NoReturn:
    raise UnsupportedError(
        f"This tokenizer has {component}, which tfexport cannot rebuild exactly. If KerasHub "
        "loads the model, try another --match, or --cache track to keep KerasHub's own graph."
    )
