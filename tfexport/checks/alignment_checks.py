"""Calls the alignment signatures, and compares their groups with ones worked out in Python."""

from itertools import accumulate

from tfexport.checks.parity import ask, check_ids, require, served_encoder
from tfexport.checks.references import entries_of, pipeline_reference
from tfexport.checks.token_checks import TokenChecks, ends_of, spelling_of
from tfexport.tokenizer.entries import read_entries


class AlignmentChecks(TokenChecks):
    def align(self) -> None:
        texts, pipeline = self._expected.texts, self._expected.teacher_pipeline
        assert pipeline and self._expected.teacher_ids
        encode = served_encoder(self._served, "align", "teacher")
        reference = pipeline_reference(pipeline)
        check_ids(encode, texts, self._expected.teacher_ids, reference, "The teacher")

        entries = {
            "student": self._spelling,
            "teacher": spelling_of(pipeline, entries_of(pipeline)),
        }
        for text, row in self._replies("align", self._texts):
            ids = {side: row[f"{side}_ids"][: row[f"{side}_length"]].tolist() for side in entries}
            require("align", text, ids["student"], self._ids[text])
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

    def align_ids(self) -> None:
        """On the tokenizers' own ids, it must group as `align` does."""
        assert self._expected.teacher_ids and self._expected.teacher_pipeline
        theirs = dict(zip(self._expected.texts, self._expected.teacher_ids, strict=True))
        # These only choose the texts, so they need not be independent of the graph.
        entries = {
            "student": read_entries(self._expected.pipeline),
            "teacher": read_entries(self._expected.teacher_pipeline),
        }
        for text, wanted in self._replies("align", self._texts):
            ids = {"student": self._ids[text], "teacher": theirs[text]}
            spelled = (b"".join(entries[s].get(i, ("", b"\xff"))[1] for i in ids[s]) for s in ids)
            # Normalization, unknown text and added spaces give the two signatures different tasks.
            if text[:1].isspace() or any(
                own.removeprefix(b" ") != text.encode() for own in spelled
            ):
                continue
            reply = ask(self._served, "align_ids", [(ids["student"], ids["teacher"])])
            for side, own in ids.items():
                name = f"{side}_group"
                got, groups = reply[name][0, : len(own)], wanted[name][: len(own)]
                require("align_ids", text, got.tolist(), groups.tolist())
