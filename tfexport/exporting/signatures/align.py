"""`align` and `align_ids`: which tokens of two tokenizers cover the same text."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import tensorflow as tf

from tfexport.errors import UnsupportedError
from tfexport.exporting.plan import ExportPlan
from tfexport.exporting.signatures.base import Task
from tfexport.exporting.signatures.shared.checks import CheckRun, ends_of, spelling_of
from tfexport.exporting.signatures.shared.row_errors import Errors, Outputs
from tfexport.format.limits import Limits
from tfexport.format.manifest_sections import SourceInfo, TeacherInfo
from tfexport.format.signatures import Tensors, request
from tfexport.ops.ragged import lengths_of
from tfexport.progress import log
from tfexport.sources.references.expected import Expected
from tfexport.sources.references.models import Forward
from tfexport.sources.references.parity import ask, check_ids, require, served_encoder
from tfexport.sources.references.pipelines import entries_of, pipeline_reference
from tfexport.sources.tokenizer import LoadedTokenizer
from tfexport.tokenizer.alignment.groups import align
from tfexport.tokenizer.alignment.ids import Spelled, align_spelled, compare, first_difference
from tfexport.tokenizer.description import Description
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.reader import describe
from tfexport.tokenizer.vocabulary import read_entries


class AlignmentTask(Task):
    signatures = ("align", "align_ids")

    def __init__(self, plan: ExportPlan) -> None:
        super().__init__(plan)
        self._source = plan.teacher or self.bundle.source

    @cached_property
    def _own_description(self) -> Description:
        return describe(self.bundle.tokenizer.pipeline)

    @cached_property
    def _description(self) -> Description:
        return describe(self._teacher.pipeline)

    @cached_property
    def _teacher(self) -> LoadedTokenizer:
        match, parses = self.plan.options.teacher_match, self.plan.options.special_tokens == "parse"
        if self.plan.teacher or match or not self._source.has_other_matches:
            return self._source.tokenizer(match, parses)
        try:
            describe((original := self._source.tokenizer("original", parses)).pipeline)
        except UnsupportedError:
            log.info("No original tokenizer can be rebuilt, so align's teacher is the tf-data one")
            return self._source.tokenizer("tf-data", parses)
        return original

    @cached_property
    def _graphs(self) -> "AlignmentGraphs":
        student = teacher = self.plan.tokenizer
        if self._description != self._own_description:
            teacher = GraphTokenizer(self._description, beside=student)
        return AlignmentGraphs(
            Party(student, self.bundle.tokenizer.control_tokens.values()),
            Party(teacher, self._teacher.control_tokens.values()),
            self.limits,
        )

    def available(self) -> Sequence[str]:
        if not self.plan.is_rebuilt:
            return ()
        both_spell = self._description.spells_text and self._own_description.spells_text
        return self.signatures[: 1 + both_spell]

    def function(self, signature: str) -> Callable[..., Outputs]:
        return getattr(self._graphs, signature)

    def resources(self) -> Sequence[Any]:
        return self._graphs.teacher.tokenizer.resources

    def warm_up(self, signature: str) -> Tensors:
        pair = [0, 1, 2], [0, 1, 2]
        return super().warm_up(signature) if signature == "align" else request(signature, [pair])

    def facts(self) -> dict[str, Any]:
        is_identical = self._description == self._own_description
        source = SourceInfo(**self._source.origin)  # type: ignore[arg-type]
        return {"teacher": TeacherInfo(source, self._teacher.match, is_identical)}

    def record(self, expected: Expected, forward: Forward) -> None:
        expected.teacher_ids = self._teacher.reference(list(self.plan.reference_ids))
        expected.teacher_pipeline = self._teacher.pipeline

    @staticmethod
    def check_align(run: CheckRun) -> None:
        texts, pipeline = run.expected.texts, run.expected.teacher_pipeline
        assert pipeline and run.expected.teacher_ids
        encode = served_encoder(run.served, "align", "teacher")
        reference = pipeline_reference(pipeline)
        check_ids(encode, texts, run.expected.teacher_ids, reference, "The teacher")

        entries = {
            "student": run.spelling,
            "teacher": spelling_of(pipeline, entries_of(pipeline)),
        }
        for text, row in run.replies("align", run.texts):
            ids = {side: row[f"{side}_ids"][: row[f"{side}_length"]].tolist() for side in entries}
            require("align", text, ids["student"], run.ids[text])
            student, teacher = (ends_of(text, ids[side], entries[side]) for side in entries)
            for side in entries:
                order = [0, *row[f"{side}_group"][: len(ids[side])], row["group_count"]]
                require("align (in order)", text, order, sorted(order))
            if student is None or teacher is None:
                continue
            closes = sorted({*student} & {*teacher})
            require("align", text, row["group_end"][: row["group_count"]].tolist(), closes)
            for side, ends in zip(entries, (student, teacher), strict=True):
                groups = list(accumulate(map({*closes}.__contains__, ends), initial=0))[:-1]
                require("align", text, row[f"{side}_group"][: len(ends)].tolist(), groups)

    @staticmethod
    def check_align_ids(run: CheckRun) -> None:
        """On the tokenizers' own ids, it must group as `align` does."""
        assert run.expected.teacher_ids and run.expected.teacher_pipeline
        theirs = dict(zip(run.expected.texts, run.expected.teacher_ids, strict=True))
        # These only choose the texts, so they need not be independent of the graph.
        entries = {
            "student": read_entries(run.expected.pipeline),
            "teacher": read_entries(run.expected.teacher_pipeline),
        }
        for text, wanted in run.replies("align", run.texts):
            ids = {"student": run.ids[text], "teacher": theirs[text]}
            spelled = (b"".join(entries[s].get(i, ("", b"\xff"))[1] for i in ids[s]) for s in ids)
            # Normalization, unknown text and added spaces give the two signatures different tasks.
            if text[:1].isspace() or any(
                own.removeprefix(b" ") != text.encode() for own in spelled
            ):
                continue
            reply = ask(run.served, "align_ids", [(ids["student"], ids["teacher"])])
            for side, own in ids.items():
                name = f"{side}_group"
                got, groups = reply[name][0, : len(own)], wanted[name][: len(own)]
                require("align_ids", text, got.tolist(), groups.tolist())


class Party(NamedTuple):
    tokenizer: GraphTokenizer
    # The ids that may frame a text.
    special: Collection[int]


class AlignmentGraphs:
    def __init__(self, student: Party, teacher: Party, limits: Limits) -> None:
        self.student, self.teacher, self._limits = student, teacher, limits

    def align(self, text: tf.Tensor) -> Outputs:
        errors = Errors(text, self._limits, padded_outputs=5)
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
        errors = Errors(student_length, self._limits, padded_outputs=3)
        sides = [
            (party, *errors.spellable_ids(ids, length, party.tokenizer.detokenizer))
            for party, ids, length in (
                (self.student, student_ids, student_length),
                (self.teacher, teacher_ids, teacher_length),
            )
        ]
        student, teacher = (Spelled(*party, ids, errors.clear(size)) for party, ids, size in sides)
        agrees, reading = compare(student, teacher)
        at = tf.strings.as_string(first_difference(student, teacher, ~agrees))
        message = tf.strings.join(["the two sides spell different text, from byte ", at])
        errors.add(~agrees, "text_mismatch", message)
        groups = align_spelled(student, teacher, reading, errors.ok)
        return errors.reply(
            student_group=groups.student,
            teacher_group=groups.teacher,
            group_end=errors.dense(groups.end, groups.splits),
            group_count=errors.clear(lengths_of(groups.splits)),
        )
