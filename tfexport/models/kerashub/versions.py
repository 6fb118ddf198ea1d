"""Words the advice for someone whose KerasHub is older than a source may need."""

from importlib.metadata import version

from packaging.version import InvalidVersion, Version

# This is the newest version of KerasHub that tfexport supports.
NEWEST_KERAS_HUB = "0.32"


def upgrade_advice(needed: object = NEWEST_KERAS_HUB) -> str:
    """Returns a sentence with a space before it, or "" if the installed KerasHub is new enough.

    A `needed` that is not a valid version counts as `NEWEST_KERAS_HUB`.
    """
    installed = version("keras-hub")
    try:
        if Version(installed) >= Version(str(needed)):
            return ""
    except InvalidVersion:
        return upgrade_advice()
    return (
        f" This may need keras-hub {needed}, and {installed} is installed: run "
        f"`pip install 'keras-hub>={needed}'`."
    )
