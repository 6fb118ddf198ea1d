import numpy as np
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tfexport.tokenizer import graph
from tfexport.tokenizer.alignment import groups
from tfexport.tokenizer.alignment.offsets import TokenSpans
from tfexport.tools.diff.comparison import Comparison, Kind
from tfexport.tools.diff.spans import spans, token_runs


def tokens(*offsets):
    start, end = np.array(offsets, np.int32).reshape(-1, 2).T
    return TokenSpans(np.arange(len(start), dtype=np.int32), start, end)


@st.composite
def offsets(draw, size=12):
    """With gaps, tokens that cover nothing, and tokens that share a span."""
    found, at = [], 0
    steps = st.tuples(st.integers(0, 1), st.integers(0, 3), st.sampled_from([1, 1, 1, 2]))
    for gap, length, repeats in draw(st.lists(steps, max_size=8)):
        if at + gap + length <= size:
            found += [(at + gap, at + gap + length)] * repeats
            at += gap + length
    return tokens(*found)


def in_graph(side):
    ids, start, end = map(tf.constant, side)
    return graph.Tokens(ids, tf.constant([0, len(side.ids)]), start, end)


@given(offsets(), offsets())
def test_groups_are_those_of_the_align_signature(student, teacher):
    row = Comparison.of(1, "x" * 12, student, teacher)
    wanted = groups.align(in_graph(student), in_graph(teacher))
    assert row.end.tolist() == wanted.end.numpy().tolist()
    for bounds, theirs in (
        (row.student_bounds, wanted.student),
        (row.teacher_bounds, wanted.teacher),
    ):
        ours = np.repeat(np.arange(len(row.end)), np.diff(bounds))
        assert ours.tolist() == theirs.numpy().tolist()


@given(offsets(), offsets(), st.sampled_from(["aé你🤦bc", "🤦🤦🤦", "你好é a é"]))
def test_views_hold_every_token_once_and_only_whole_characters(student, teacher, text):
    row = Comparison.of(1, text, student, teacher)
    shown = list(spans(row))
    assert text.startswith("".join(row.data[span.start : span.end].decode() for span in shown))
    assert [i for span in shown for i in student.ids[span.student]] == student.ids.tolist()
    assert [i for span in shown for i in teacher.ids[span.teacher]] == teacher.ids.tolist()
    runs = list(token_runs(row.data, student))
    assert [i for *_, run in runs for i in student.ids[run]] == student.ids.tolist()
    assert all(row.data[start:end].decode() in text for start, end, _ in runs)
    assert [start for start, *_ in runs[1:]] >= [end for _, end, _ in runs[:-1]]


def test_groups_that_split_a_character_are_one_span_of_both_kinds():
    student, teacher = tokens((0, 1), (1, 2), (2, 4), (4, 5)), tokens((0, 2), (2, 3), (3, 4))
    row = Comparison.of(1, "🤦\n", student, teacher)
    assert row.kinds.tolist() == [Kind.STUDENT_SPLIT, Kind.TEACHER_SPLIT, Kind.ONE_SIDED]
    assert [span[:3] for span in spans(row)] == [(0, 4, Kind.BOTH_SPLIT), (4, 5, Kind.ONE_SIDED)]
