"""Builds `align` and `align_ids`, which group two tokenizers' tokens by the text they cover."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import tensorflow as tf

from tfexport.errors import UnsupportedError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import SignatureBuilder
from tfexport.exporting.signatures.shared.checks import CheckRun, spelling_of, token_ends
from tfexport.exporting.signatures.shared.row_errors import Outputs, RowErrors
from tfexport.format.limits import Limits
from tfexport.format.manifest_sections import TeacherInfo
from tfexport.format.payloads import Tensors, request
from tfexport.ops.ragged import lengths_of
from tfexport.progress import log
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import ask, check_ids, require, served_encoder
from tfexport.sources.references.pipelines import entries_of, pipeline_reference
from tfexport.sources.tokenizer import LoadedTokenizer
from tfexport.tokenizer.alignment.groups import align
from tfexport.tokenizer.alignment.ids import DecodedIds, align_decoded, compare, first_difference
from tfexport.tokenizer.description import Description, Entry
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.reader import describe
from tfexport.tokenizer.vocabulary import read_entries


class AlignBuilder(SignatureBuilder):
    """Builds `align` and `align_ids`. The student is the export's own tokenizer."""

    signatures = ("align", "align_ids")

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan)
        self._teacher_source = plan.teacher or self.bundle.source

    @cached_property
    def _student_description(self) -> Description:
        return describe(self.bundle.tokenizer.pipeline)

    @cached_property
    def _teacher_description(self) -> Description:
        return describe(self._teacher.pipeline)

    @cached_property
    def _teacher(self) -> LoadedTokenizer:
        """The teacher is the tokenizer asked for, or else this source's original if it has one."""
        source = self._teacher_source
        match = self.plan.options.teacher_match
        parse_special = self.plan.options.special_tokens == "parse"
        if self.plan.teacher or match or not source.has_other_matches:
            return source.tokenizer(match, parse_special)
        try:
            original = source.tokenizer("original", parse_special)
            # This raises if the tokenizer cannot be compiled.
            describe(original.pipeline)
        except UnsupportedError:
            log.info("No original tokenizer can be rebuilt, so align's teacher is the tf-data one")
            return source.tokenizer("tf-data", parse_special)
        return original

    @cached_property
    def _graphs(self) -> "AlignmentGraphs":
        student = teacher = self.plan.tokenizer
        if self._teacher_description != self._student_description:
            teacher = GraphTokenizer(self._teacher_description, share_with=student)
        return AlignmentGraphs(
            AlignmentSide(student, self.bundle.tokenizer.control_tokens.values()),
            AlignmentSide(teacher, self._teacher.control_tokens.values()),
            self.limits,
        )

    def supported_signatures(self) -> Sequence[str]:
        if not self.plan.is_rebuilt:
            return ()
        # `align_ids` has no text, so it needs both sides' ids to decode to one.
        if self._teacher_description.spells_text and self._student_description.spells_text:
            return self.signatures
        return ("align",)

    def function(self, signature: str) -> Callable[..., Outputs]:
        return getattr(self._graphs, signature)

    def resources(self) -> Sequence[Any]:
        return self._graphs.teacher.tokenizer.resources

    def warm_up_request(self, signature: str) -> Tensors:
        if signature == "align":
            return super().warm_up_request(signature)
        return request(signature, [([0, 1, 2], [0, 1, 2])])

    def manifest_fields(self) -> dict[str, Any]:
        is_identical = self._teacher_description == self._student_description
        source = self._teacher_source.origin
        return {"teacher": TeacherInfo(source, self._teacher.match, is_identical)}

    def record_expected(self, expected: Expected, forward: Forward) -> None:
        expected.teacher_ids = self._teacher.reference(list(self.plan.reference_ids))
        expected.teacher_pipeline = self._teacher.pipeline

    @staticmethod
    def check_align(run: CheckRun) -> None:
        """Checks both sides' ids, and the groups wherever both sides' bytes are known."""
        pipeline = run.expected.teacher_pipeline
        assert pipeline and run.expected.teacher_ids
        encode = served_encoder(run.served, "align", "teacher")
        reference = pipeline_reference(pipeline)
        check_ids(encode, run.expected.texts, run.expected.teacher_ids, reference, "The teacher")

        entries = {
            "student": run.spelling,
            "teacher": spelling_of(pipeline, entries_of(pipeline)),
        }
        for text, row in run.replies("align", run.texts):
            ids = {side: row[f"{side}_ids"][: row[f"{side}_length"]].tolist() for side in entries}
            require("align", text, ids["student"], run.ids[text])
            student_ends = token_ends(text, ids["student"], entries["student"])
            teacher_ends = token_ends(text, ids["teacher"], entries["teacher"])
            for side in entries:
                order = [0, *row[f"{side}_group"][: len(ids[side])], row["group_count"]]
                require("align (in order)", text, order, sorted(order))
            if student_ends is None or teacher_ends is None:
                continue
            # A group ends wherever a token ends on both sides.
            group_ends = set(student_ends) & set(teacher_ends)
            served_ends = row["group_end"][: row["group_count"]].tolist()
            require("align", text, served_ends, sorted(group_ends))
            for side, ends in (("student", student_ends), ("teacher", teacher_ends)):
                # A token's group is the number of groups that earlier tokens have closed.
                groups = list(accumulate((end in group_ends for end in ends), initial=0))[:-1]
                require("align", text, row[f"{side}_group"][: len(ends)].tolist(), groups)

    @staticmethod
    def check_align_ids(run: CheckRun) -> None:
        """Checks that, on the tokenizers' own ids, `align_ids` groups as `align` does."""
        assert run.expected.teacher_ids and run.expected.teacher_pipeline
        teacher_ids = dict(zip(run.expected.texts, run.expected.teacher_ids, strict=True))
        # These only choose the texts, so they need not be independent of the graph.
        entries = {
            "student": read_entries(run.expected.pipeline),
            "teacher": read_entries(run.expected.teacher_pipeline),
        }
        for text, wanted in run.replies("align", run.texts):
            ids = {"student": run.ids[text], "teacher": teacher_ids[text]}
            decoded = (_decode(ids[side], entries[side]).removeprefix(b" ") for side in ids)
            # After normalization, unknown text or added spaces, the two signatures see other texts.
            if text[:1].isspace() or any(data != text.encode() for data in decoded):
                continue
            reply = ask(run.served, "align_ids", [(ids["student"], ids["teacher"])])
            for side, side_ids in ids.items():
                name = f"{side}_group"
                got, groups = reply[name][0, : len(side_ids)], wanted[name][: len(side_ids)]
                require("align_ids", text, got.tolist(), groups.tolist())


def _decode(ids: Sequence[int], entries: Mapping[int, Entry]) -> bytes:
    """Returns the bytes of `ids`. An unknown id gives a byte that no UTF-8 text has."""
    return b"".join(entries[id_][1] if id_ in entries else b"\xff" for id_ in ids)


class AlignmentSide(NamedTuple):
    """Holds one side of an alignment: the student or the teacher."""

    tokenizer: GraphTokenizer
    # The ids of the special tokens, which may stand before and after a text's ids.
    special: Collection[int]


class AlignmentGraphs:
    """Holds the graphs of `align` and `align_ids` for one pair of tokenizers."""

    def __init__(self, student: AlignmentSide, teacher: AlignmentSide, limits: Limits) -> None:
        self.student = student
        self.teacher = teacher
        self._limits = limits

    def align(self, text: tf.Tensor) -> Outputs:
        """Tokenizes `text` `[rows]` with both tokenizers, and groups their tokens.

        Returns `student_ids` and `student_group` `[rows, student tokens]`, `student_length`
        `[rows]`, and the same three for the teacher. `group_end` `[rows, groups]` is where each
        group ends in bytes, and `group_count` is `[rows]`. Padding has the group -1.
        """
        errors = RowErrors(text, self._limits, padded_outputs=5)
        text = errors.checked_text(text)
        student = teacher = self.student.tokenizer.encode(text)
        if self.teacher.tokenizer is not self.student.tokenizer:
            teacher = self.teacher.tokenizer.encode(text)
        errors.check_width(lengths_of(student.splits), lengths_of(teacher.splits))
        groups = align(student, teacher)
        return errors.reply(
            student_ids=errors.dense(student.ids, student.splits),
            student_length=errors.clear(lengths_of(student.splits)),
            student_group=errors.dense(groups.student, student.splits, -1),
            teacher_ids=errors.dense(teacher.ids, teacher.splits),
            teacher_length=errors.clear(lengths_of(teacher.splits)),
            teacher_group=errors.dense(groups.teacher, teacher.splits, -1),
            group_end=errors.dense(groups.end, groups.splits),
            group_count=errors.clear(lengths_of(groups.splits)),
        )

    def align_ids(
        self,
        student_ids: tf.Tensor,
        student_length: tf.Tensor,
        teacher_ids: tf.Tensor,
        teacher_length: tf.Tensor,
    ) -> Outputs:
        """Groups two lists of ids that decode to the same text.

        Each side's ids are `[rows, tokens]`, with a width of their own, and its lengths `[rows]`.
        Returns `student_group` and `teacher_group`, shaped as their ids and -1 for a token in no
        group, `group_end` `[rows, groups]` and `group_count` `[rows]`.
        """
        errors = RowErrors(student_length, self._limits, padded_outputs=3)
        student_ids, student_length = errors.spellable_ids(
            student_ids, student_length, self.student.tokenizer.detokenizer
        )
        teacher_ids, teacher_length = errors.spellable_ids(
            teacher_ids, teacher_length, self.teacher.tokenizer.detokenizer
        )
        # An error on either side empties the row on both.
        student = DecodedIds(*self.student, student_ids, errors.clear(student_length))
        teacher = DecodedIds(*self.teacher, teacher_ids, errors.clear(teacher_length))
        agrees, reading = compare(student, teacher)
        first_byte = tf.strings.as_string(first_difference(student, teacher, ~agrees))
        message = tf.strings.join(["the two sides spell different text, from byte ", first_byte])
        errors.add(~agrees, "text_mismatch", message)
        groups = align_decoded(student, teacher, reading, errors.ok)
        return errors.reply(
            student_group=groups.student,
            teacher_group=groups.teacher,
            group_end=errors.dense(groups.end, groups.splits),
            group_count=errors.clear(lengths_of(groups.splits)),
        )
