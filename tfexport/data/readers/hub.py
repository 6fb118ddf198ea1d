"""Streams a dataset from the Hugging Face Hub, and finds the splits of a folder laid out so."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tfexport import extras
from tfexport.data.readers.selection import Records, Selection
from tfexport.errors import InputError, TfexportError, brief
from tfexport.progress import step

# With this, `datasets` does not look for a folder of that name.
PREFIX = "hf://datasets/"


def read(location: str, selection: Selection, hub_only: bool) -> tuple[Records, int | None]:
    """The records, and how many there are if the dataset says.

    With `hub_only`, it is read without this machine's token, and may name none of its files.
    """
    name = location.removeprefix(PREFIX)
    builder = _builder(location, name, selection, token=False if hub_only else None)
    with _explained(name):
        if hub_only:
            _require_hub_files(builder, name)
        rows = _chosen(builder.as_streaming_dataset(), name, selection)
    if rows.column_names:
        rows = rows.select_columns(selection.needed(rows.column_names, name))

    def records() -> Records:
        with _explained(name):
            for number, row in enumerate(rows, 1):
                yield f"Row {number} of {name}", row

    listed = (builder.info.splits or {}).get(selection.split or "train")
    return records(), (listed and listed.num_examples) or None


def files_of_split(folder: str, name: str, selection: Selection) -> list[str]:
    """Returns the paths that the folder's card, or its files' names, put in the chosen split."""
    builder = _builder(folder, name, selection, token=None)
    return list(_chosen(builder.config.data_files, name, selection))


def _builder(location: str, name: str, selection: Selection, token: bool | None) -> Any:
    extras.require("datasets", "datasets", "Reading a Hugging Face dataset")
    step(f"Opening {name}")
    import datasets

    datasets.disable_progress_bars()
    with _explained(name):
        return datasets.load_dataset_builder(location, selection.config, token=token)


def _chosen(splits: Mapping[str, Any], name: str, selection: Selection) -> Any:
    if (split := selection.split or "train") not in splits:
        known = ", ".join(map(str, splits))
        raise InputError(f"{name} has no split {split!r}. It has {known}. Choose one with --split.")
    return splits[split]


def _require_hub_files(builder: Any, name: str) -> None:
    """A dataset's card may list any path or URL as its data."""
    for files in (builder.config.data_files or {}).values():
        if not all(file.startswith(PREFIX) and "::" not in file for file in files):
            raise InputError(f"{name} has files outside the Hub. Upload a file instead.")


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except TfexportError:
        raise
    except Exception as error:
        # Each format and each HTTP library fails with exceptions of its own.
        said = str(error)
        if said.startswith(("Config name is missing", "BuilderConfig")):
            known = said.partition("[")[2].partition("]")[0][:2000]
            message = f"{name} has the configs {known}. Choose one with --config."
        else:
            cause = brief(error).partition(". ")[0].rstrip(".")
            if "on the Hugging Face Hub either" in said:
                # That message opens with a local path, which was never meant.
                cause = "Hugging Face does not have it, or could not be reached"
            message = (
                f"Cannot read the dataset {name}: {cause}. Check the name, the files and the "
                "network, and run `hf auth login` if it is gated or private."
            )
        raise InputError(message) from error
