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
# A message quotes at most this many characters of a dataset's list of configs.
_MAX_CONFIGS_SHOWN = 2000


def read(location: str, selection: Selection, hub_only: bool) -> tuple[Records, int | None]:
    """Returns the records, and how many there are if the dataset says.

    With `hub_only`, the dataset is read without this machine's token, and may name no local file.
    """
    name = location.removeprefix(PREFIX)
    builder = _builder(location, name, selection, token=False if hub_only else None)
    with _as_input_errors(name):
        if hub_only:
            _require_hub_files(builder, name)
        rows = _chosen_split(builder.as_streaming_dataset(), name, selection)
    if rows.column_names:
        rows = rows.select_columns(selection.columns_to_read(rows.column_names, name))

    def records() -> Records:
        with _as_input_errors(name):
            for number, row in enumerate(rows, 1):
                yield f"Row {number} of {name}", row

    split_info = (builder.info.splits or {}).get(selection.split or "train")
    if split_info and split_info.num_examples:
        return records(), split_info.num_examples
    return records(), None


def files_of_split(folder: str, name: str, selection: Selection) -> list[str]:
    """Returns the paths that the folder's card, or its files' names, put in the chosen split."""
    builder = _builder(folder, name, selection, token=None)
    return list(_chosen_split(builder.config.data_files, name, selection))


def _builder(location: str, name: str, selection: Selection, token: bool | None) -> Any:
    extras.require("datasets", "datasets", "Reading a Hugging Face dataset")
    step(f"Opening {name}")
    import datasets

    datasets.disable_progress_bars()
    with _as_input_errors(name):
        return datasets.load_dataset_builder(location, selection.config, token=token)


def _chosen_split(splits: Mapping[str, Any], name: str, selection: Selection) -> Any:
    split = selection.split or "train"
    if split not in splits:
        known = ", ".join(map(str, splits))
        raise InputError(f"{name} has no split {split!r}. It has {known}. Choose one with --split.")
    return splits[split]


def _require_hub_files(builder: Any, name: str) -> None:
    """Raises if a file is outside the Hub, since a dataset's card may list any path or URL."""
    for files in (builder.config.data_files or {}).values():
        if not all(file.startswith(PREFIX) and "::" not in file for file in files):
            raise InputError(f"{name} has files outside the Hub. Upload a file instead.")


@contextmanager
def _as_input_errors(name: str) -> Iterator[None]:
    """Turns any failure of `datasets` into an `InputError` that names a fix."""
    try:
        yield
    except TfexportError:
        raise
    except Exception as error:
        # Each format and each HTTP library fails with exceptions of its own.
        error_text = str(error)
        if error_text.startswith(("Config name is missing", "BuilderConfig")):
            known = error_text.partition("[")[2].partition("]")[0][:_MAX_CONFIGS_SHOWN]
            message = f"{name} has the configs {known}. Choose one with --config."
        else:
            cause = brief(error).partition(". ")[0].rstrip(".")
            if "on the Hugging Face Hub either" in error_text:
                # That message opens with a local path, which was never meant.
                cause = "Hugging Face does not have it, or could not be reached"
            message = (
                f"Cannot read the dataset {name}: {cause}. Check the name, the files and the "
                "network, and run `hf auth login` if it is gated or private."
            )
        raise InputError(message) from error
