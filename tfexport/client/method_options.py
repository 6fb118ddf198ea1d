"""This tells `call` and `apply` which options go with the name of a signature or a method."""

import inspect

from tfexport.client.api import Client
from tfexport.client.generation import KEYWORDS
from tfexport.format.signatures import OPEN_FORMS, SIGNATURES

# These methods of `Client` have no signature of their name.
OTHER_METHODS = ("entities", "rerank", "chunks", "zero_shot")


def options_of(name: str) -> list[str]:
    """Returns the optional inputs of a signature, and the optional arguments of its method."""
    options = list(SIGNATURES[name].options) if name in SIGNATURES else []
    if name in OPEN_FORMS:
        options += KEYWORDS
    if method := getattr(Client, name, None):
        parameters = inspect.signature(method).parameters.values()
        options += [x.name for x in parameters if x.default is not x.empty]
    return list(dict.fromkeys(options))
