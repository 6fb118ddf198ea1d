"""What to tell someone whose KerasHub is older than the newest that tfexport supports."""

from importlib.metadata import version

from packaging.version import InvalidVersion, Version

NEWEST = "0.32"


def upgrade_advice(needed: object = NEWEST) -> str:
    """A sentence with a space before it, or nothing if the installed KerasHub is new enough."""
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
