import random
import tracemalloc
from collections import Counter

import pytest

from tests.support import pairs, texts
from tfexport.tools.diff import report, summary
from tfexport.tools.diff.frequent import Frequent

ROWS = [line for line in texts.prose()[60_000:90_000].splitlines() if line.isascii() and line]


@pytest.fixture(scope="module")
def references():
    return pairs.byte_level(**pairs.STUDENT), pairs.byte_level(**pairs.TEACHER)


def test_texts_have_the_groups_of_a_naive_alignment(sides, references):
    rows = ["你好 café 🤦", "", *texts.tricky(200), *ROWS[:50]]
    result = pairs.as_json(pairs.report(*sides, rows, len(rows)))
    for text, row in zip(rows, result["texts"], strict=True):
        groups = pairs.naive_groups(*references, text)
        assert [row["student_ids"], row["teacher_ids"]] == [r.encode(text).ids for r in references]
        assert row["teacher_pieces"] == references[1].encode(text).tokens
        assert row["student_groups"] == [student for _, student, _ in groups]
        assert row["teacher_groups"] == [teacher for *_, teacher in groups]
        assert row["group_kind"] == [pairs.naive_kind(*members) for _, *members in groups]


def test_the_summary_equals_a_naive_count(sides, references, monkeypatch):
    monkeypatch.setattr(report, "_BATCH_TEXTS", 100)
    result = pairs.as_json(pairs.report(*sides, ROWS, show=3))
    found, size = result["summary"], sum(map(len, ROWS))
    assert [row["text"] for row in result["texts"]] == ROWS[:3]
    assert (found["texts"], found["bytes"]) == (len(ROWS), size)

    shared = references[0].get_vocab().keys() & references[1].get_vocab().keys()
    assert found["shared_vocabulary"] == len(shared)
    for role, reference in zip(("student", "teacher"), references, strict=True):
        tokens = sum(len(reference.encode(row).ids) for row in ROWS)
        assert (found[role]["tokens"], found[role]["bytes_per_token"]) == (tokens, size / tokens)
        assert found[role]["vocabulary_overlap"] == len(shared) / reference.get_vocab_size()

    rows = [
        [
            (data, pairs.naive_kind(*members))
            for data, *members in pairs.naive_groups(*references, r)
        ]
        for r in ROWS
    ]
    kinds = Counter(kind for row in rows for _, kind in row)
    assert len(kinds) == 4 and found["kinds"].pop("one_sided")["groups"] == 0
    assert found["kinds"] == {
        k: {"groups": n, "share": n / kinds.total()} for k, n in kinds.items()
    }

    split = [[data.decode() for data, kind in row if kind != "one_to_one"] for row in rows]
    frequent = Counter(span for row in split for span in row).most_common(10)
    assert [(span["text"], span["count"]) for span in found["frequent_spans"]] == frequent
    ranks = sorted(range(len(rows)), key=lambda i: (-len(split[i]) / len(rows[i]), -len(split[i])))
    assert [text["number"] - 1 for text in found["worst_texts"]] == ranks[:10]


def test_a_tokenizer_agrees_with_itself(sides):
    found = pairs.report(sides[0], sides[0], ["你好 🤦", *ROWS[:20]]).totals.summary()
    assert found.kinds["one_to_one"].share == found.student.vocabulary_overlap == 1
    assert found.frequent_spans == found.worst_texts == []


def test_bounded_counts_bracket_the_true_ones_and_keep_the_frequent_keys():
    generator = random.Random(0)
    stream = [int(generator.paretovariate(0.3)) for _ in range(20_000)]
    # A key that turns up only once the table is full.
    stream = [key for i, one in enumerate(stream) for key in [one, -1][: 1 + (i > 15_000)]]
    frequent, exact = Frequent(50), Counter(stream)
    for key in stream:
        if not frequent.count_again(key):
            frequent.insert(key, None)
        assert len(frequent.tallies) <= 100
    assert len(exact) > 1000
    assert all(t.count <= exact[key] <= t.count + t.missed for key, t in frequent.tallies.items())
    assert {key for key, n in exact.items() if n > len(stream) / 50} <= frequent.tallies.keys()
    assert [key for key, _ in frequent.top(3)] == [key for key, _ in exact.most_common(3)]


def test_memory_does_not_grow_with_the_corpus(sides, monkeypatch):
    monkeypatch.setattr(summary, "_SPANS_HELD", 50)
    monkeypatch.setattr(report, "_BATCH_TEXTS", 50)
    generator = random.Random(0)
    rows = (" ".join(generator.choice(ROWS).split()[::-1]) for _ in range(1000))
    tracemalloc.start()
    try:
        held = [
            tracemalloc.get_traced_memory()[0] for _ in report.DiffReport(*sides, 2).reading(rows)
        ]
    finally:
        tracemalloc.stop()
    # Keeping the last 750 texts' tokens would take a megabyte.
    assert held[-1] - held[4] < 150_000
