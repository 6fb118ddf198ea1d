"""Lays out the Diff tab's fields, and reads what their values ask for."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import gradio as gr

from tfexport.data.readers.opening import Corpus, corpus_of_texts, open_dataset
from tfexport.data.readers.selection import Selection
from tfexport.errors import InputError
from tfexport.format.options import Match, check_count
from tfexport.tools.ui import links, parts
from tfexport.tools.ui.access import Access, Settings
from tfexport.tools.ui.parts import Values

# The value with which the field "Texts to read" starts, and the most that it takes.
_DEFAULT_LIMIT = 1000
_MAX_LIMIT = 10**12


class Texts(NamedTuple):
    """Describes the texts that a run compares."""

    name: str
    # The options that it is read with, in words.
    remark: str
    corpus: AbstractContextManager[Corpus]
    # The HTML of a link that fills the fields for the same comparison.
    link: str


class DiffForm:
    """Holds the fields for the two tokenizers, a dataset, and a text to type."""

    def __init__(self, settings: Settings) -> None:
        # Here and in `dataset`, each field is stored under the key that it has in a link.
        self.sides: dict[str, Any] = {}
        with gr.Row():
            for role, name in ("student", settings.student), ("teacher", settings.teacher):
                hint = "gpt2_base_en, org/model, a folder or an address"
                self.sides[role] = parts.line(role.title(), hint, name, scale=3)
                self.sides[f"{role}_match"] = parts.match_field(f"{role.title()}'s match")
        with gr.Row(equal_height=True):
            with gr.Column(scale=3, min_width=280):
                self._lay_out_dataset(settings.dataset)
                self.load = gr.Button("Load dataset", variant="primary", elem_classes="tfx-run")
            with gr.Column(scale=2, min_width=280):
                hint = "Type or paste a text. Shift+Enter compares it."
                self.text = gr.Textbox(
                    label="Your own text", placeholder=hint, lines=6, max_lines=6
                )
                self.compare = gr.Button(
                    "Compare my text", variant="primary", elem_classes="tfx-run"
                )
        # A dataset's name and an upload clear each other, so that the later one counts.
        name_field = self.dataset["dataset"]
        name_field.change(_clear_upload, name_field, self.upload, **parts.EVENT)
        self.upload.upload(None, None, name_field, js="() => ''", **parts.EVENT)

    def _lay_out_dataset(self, name: str) -> None:
        with gr.Row():
            self.dataset: dict[str, Any] = {
                "dataset": parts.line("Dataset", "org/name, a file or a folder", name, scale=3),
                "config": parts.line("Config", "default"),
                "split": parts.line("Split", "train"),
                "column": parts.line("Column", "text"),
            }
        with gr.Row(equal_height=True, elem_id="reading"):
            self.upload = gr.File(label="Or a file", height=92, min_width=260, elem_id="upload")
            self.dataset |= {
                "limit": gr.Number(_DEFAULT_LIMIT, label="Texts to read"),
                "encoding": parts.line("Encoding", "UTF-8"),
                "delimiter": parts.line("Delimiter", "; or tab"),
                "no_header": gr.Checkbox(label="No header", info="A CSV file starts with data"),
            }

    def models(self, values: Values) -> dict[str, tuple[str, Match | None]]:
        """Returns the name and the match of the student and of the teacher."""
        names = {role: _stripped(values[self.sides[role]]) for role in ("student", "teacher")}
        if missing := [role for role, name in names.items() if not name]:
            raise InputError(f"Name a {' and a '.join(missing)}, such as gpt2_base_en.")
        return {
            role: (name, parts.match_of(values[self.sides[f"{role}_match"]]))
            for role, name in names.items()
        }

    def has_dataset(self, values: Values) -> bool:
        """Tells whether a dataset is named or a file is uploaded."""
        return bool(_stripped(values[self.dataset["dataset"]]) or values[self.upload])

    def own_text(self, values: Values) -> Texts:
        """Returns the text that the visitor typed."""
        if not (text := values[self.text]):
            raise InputError("Type or paste a text first.")
        corpus = nullcontext(corpus_of_texts([text]))
        link = links.view(self.sides | {"text": self.text}, values)
        return Texts("Your own text", "", corpus, link)

    def dataset_texts(self, values: Values, access: Access) -> Texts:
        """Returns the texts of the named dataset, or else of the uploaded file."""
        if not self.has_dataset(values):
            raise InputError("Name a dataset, or upload a file.")
        field_values = {key: values[field] for key, field in self.dataset.items()}
        name = _stripped(field_values["dataset"])
        limit = _limit(field_values["limit"])
        keys = ["column", "encoding", "delimiter"]
        if name:
            keys = ["config", "split", *keys]
        options = {key: typed for key in keys if (typed := _stripped(field_values[key]))}
        selection = Selection(limit=limit, has_header=not field_values["no_header"], **options)
        remarks = [f"{key} {value}" for key, value in options.items()]
        if field_values["no_header"]:
            remarks.append("no header")
        if name:
            corpus = access.dataset(name, selection)
            link_remark = ""
        else:
            # Gradio has checked that this path is one of its uploads.
            name = Path(values[self.upload]).name
            if not Path(values[self.upload]).exists():
                raise InputError(
                    f"The server no longer has {name}. It deletes an upload after an hour or two, "
                    "and when it stops. Upload the file again."
                )
            link_remark = "The file is not part of the link."
            corpus = open_dataset(values[self.upload], selection, name)
            remarks.insert(0, "uploaded")
        link = links.view(self.sides | self.dataset, values, link_remark)
        return Texts(name, ", ".join(remarks), corpus, link)


def _stripped(value: str | None) -> Any:
    return (value or "").strip()


def _limit(value: Any) -> int | None:
    """Returns the number in the field "Texts to read", or None for no limit."""
    if not value:
        return None
    number = int(value) if isinstance(value, float) and value.is_integer() else value
    check_count("Texts to read", number, most=_MAX_LIMIT)
    return number


def _clear_upload(dataset: str) -> Any:
    return None if dataset else gr.skip()
