import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from tests.support import texts
from tfexport.tokenizer.alignment.groups import align
from tfexport.tokenizer.graph import Tokens


def tokens(*rows):
    spans = [span for row in rows for span in row]
    start, end = (tf.constant([span[i] for span in spans], tf.int32) for i in (0, 1))
    return Tokens(start, tf.cumsum([0, *map(len, rows)]), start, end)


@pytest.mark.parametrize(
    ("student", "teacher", "wanted"),
    [
        ([(0, 2), (2, 3), (3, 5)], [(0, 3), (3, 4), (4, 5)], ([0, 0, 1], [0, 1, 1], [3, 5])),
        # The teacher drops a space, which falls in the next group.
        ([(0, 1), (1, 2), (2, 3)], [(0, 1), (2, 3)], ([0, 1, 1], [0, 1], [1, 3])),
        # It drops the end, so what is left forms one last group.
        ([(0, 1), (1, 2), (2, 3)], [(0, 1)], ([0, 1, 1], [0], [1, 3])),
        # A prefix space covers no byte.
        ([(0, 0), (0, 1)], [(0, 1)], ([0, 0], [0], [1])),
        ([(0, 0)], [], ([0], [], [0])),
    ],
)
def test_groups(student, teacher, wanted):
    groups = align(tokens(student, [], student), tokens(teacher, [], teacher))
    assert [field.numpy().tolist() for field in groups[:3]] == [field * 2 for field in wanted]
    size = len(wanted[2])
    assert groups.splits.numpy().tolist() == [0, size, size, 2 * size]


@given(st.lists(texts.any_text, min_size=1, max_size=4))
def test_groups_are_the_smallest_that_spell_the_same_bytes(tiny_client, rows):
    for row, result in zip(rows, tiny_client.align(rows), strict=True):
        sides = []
        for ids, groups in (
            (result.student_ids, result.student_groups),
            (result.teacher_ids, result.teacher_groups),
        ):
            assert [index for group in groups for index in group] == list(range(len(ids)))
            spelled = tiny_client.detokenize_bytes([[id_] for id_ in ids])
            sides.append([[spelled[index] for index in group] for group in groups])
        for ours, theirs, end in zip(*sides, result.group_end, strict=True):
            assert b"".join(ours) == b"".join(theirs)
            assert row.encode()[:end].endswith(b"".join(ours))
            prefixes = [
                {b"".join(side[:n]) for n in range(1, len(side))} for side in (ours, theirs)
            ]
            assert not prefixes[0] & prefixes[1]
