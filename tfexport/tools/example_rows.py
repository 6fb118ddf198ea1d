"""This makes each signature's inputs from a dataset's texts, for `compare`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tfexport.client.api import Client
from tfexport.client.sender import is_error
from tfexport.errors import RowError
from tfexport.format.signature_record import Signature
from tfexport.sources.references.samples import sample_rows

# This holds the rows of a signature's first input, and its other inputs by name.
Inputs = tuple[list[Any], dict[str, Any]]
# Every signature refuses this, so it stands for a text that cannot be tokenized.
_BAD_IDS = [-1]
_FIRST_IDS = 4
# A question quotes at most this much of the start of its context.
_QUESTION_WORDS = 4
_QUESTION_CHARACTERS = 40


@dataclass
class ExampleRows:
    """This has a property for each kind of `Example`. Both sides get what A's `client` made."""

    batch: list[str]
    client: Client[RowError]

    def inputs_of(self, record: Signature) -> Inputs:
        """Returns the inputs with which both sides' signature is called for this batch."""
        rows, others = getattr(self, record.example)
        options = {name: [value] * len(rows) for name, value in record.example_options.items()}
        return rows, others | options

    @property
    def texts(self) -> Inputs:
        return self.batch, {}

    @cached_property
    def ids(self) -> Inputs:
        rows: list[Any] = self.client.call("tokenize", self.batch)
        return [_BAD_IDS if is_error(row) else row["token_ids"] for row in rows], {}

    @property
    def first_ids(self) -> Inputs:
        return [ids[:_FIRST_IDS] for ids in self.ids[0]], {}

    @cached_property
    def aligned_ids(self) -> Inputs:
        rows: list[Any] = self.client.call("align", self.batch)
        return [
            (_BAD_IDS, _BAD_IDS) if is_error(row) else (row["student_ids"], row["teacher_ids"])
            for row in rows
        ], {}

    @property
    def pairs(self) -> Inputs:
        """This pairs each text with the next."""
        return self.batch, {"text_pair": self.batch[1:] + self.batch[:1]}

    @property
    def questions(self) -> Inputs:
        """This asks about the first words of each text, which is the context."""
        questions = []
        for text in self.batch:
            words = text[:_QUESTION_CHARACTERS].split()[:_QUESTION_WORDS]
            questions.append(f"What about {' '.join(words)}?")
        return questions, {"text_pair": self.batch}

    @cached_property
    def masked(self) -> Inputs:
        """This puts the mask token before each text that has none."""
        head = self.client.model.manifest_with("fill_mask").token_head
        assert head and head.mask_token
        mask = head.mask_token
        return [text if mask in text else f"{mask} {text}" for text in self.batch], {}

    @cached_property
    def model_inputs(self) -> Inputs:
        """A dataset gives texts alone, so the other inputs of `predict` are seeded values."""
        predictor = self.client.model.manifest_with("predict").predictor
        assert predictor
        inputs = predictor.signature_inputs
        rows = sample_rows(inputs, self.batch, predictor.examples)
        columns = {name: [row[name] for row in rows] for name in inputs}
        known_texts = columns.pop("text")
        # A model that looks its text up in a closed list takes only the texts of that list.
        texts = known_texts if "text" in predictor.examples else self.batch
        return texts, columns
