"""`align` and `align_ids` for pairs of families, against the two methods of TRL's GOLD trainer."""

import random
from functools import cache
from itertools import accumulate, pairwise

import keras_hub
import pytest
import tensorflow as tf
from tokenizers import Tokenizer, decoders, models
from tokenizers import pre_tokenizers as pre

import tfexport
from tests.support import families, texts, tiny
from tfexport.client.results import Alignment
from tfexport.errors import InputError, RowError
from tfexport.exporting.signatures.align import AlignmentGraphs, AlignmentSide
from tfexport.format import payloads
from tfexport.format.limits import Limits
from tfexport.models.kerashub.tokenizers import pipeline_of
from tfexport.tokenizer.alphabet import spell, unspell
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tokenizer.reader import describe

START, END, TURN = "<start>", "<end>", "<turn>"
ROWS = [row for row in texts.tricky(300) if "<|" not in row] + [
    "你好 café 🤦",
    texts.prose()[:3000],
]


@cache
def byte_level(size, use_regex):
    vocabulary, merges = tiny.trained(size, use_regex)
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(merge.split(" ")) for merge in merges]))
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([START, END, TURN] if use_regex else [END])
    return tokenizer


STUDENT, TEACHER = byte_level(600, True), byte_level(1500, False)


@cache
def keras_tokenizer(name):
    if name == "bert":
        return keras_hub.models.BertTokenizer(tiny.word_pieces(), lowercase=True)
    if name == "clip":
        return keras_hub.models.CLIPTokenizer(*tiny.clip_vocabulary())
    if name == "t5":
        return keras_hub.tokenizers.SentencePieceTokenizer(tiny.proto())
    rules = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    return keras_hub.models.LlamaTokenizer(
        tiny.proto(model_type="bpe", byte_fallback=True, **rules)
    )


@cache
def party(name):
    if tokenizer := {"student": STUDENT, "teacher": TEACHER}.get(name):
        pipeline = Pipeline.from_json(tokenizer.to_str(), name)
    else:
        pipeline = pipeline_of(keras_tokenizer(name), "preset")
    return AlignmentSide(GraphTokenizer(describe(pipeline)), pipeline.control_tokens.values())


def signatures(student="student", teacher="teacher"):
    return AlignmentGraphs(party(student), party(teacher), Limits.for_text(10_000))


def call(name, rows, *sides):
    """An `Alignment` for each row, or its error."""
    request = payloads.request(name, rows)
    reply = getattr(signatures(*sides), name)(
        **{key: tf.constant(value) for key, value in request.items()}
    )
    columns = request | {key: value.numpy() for key, value in reply.items()}
    each = [{key: values[row] for key, values in columns.items()} for row in range(len(rows))]
    return [row["error"].decode() or Alignment.of(row) for row in each]


def by_byte_offsets(student, teacher):
    """Close a group wherever both sides have used up as many bytes."""
    sizes = [
        [len(unspell(tokenizer.id_to_token(id_))) for id_ in ids]
        for tokenizer, ids in ((STUDENT, student), (TEACHER, teacher))
    ]
    ends = [list(accumulate(side)) for side in sizes]
    closes = sorted(set(ends[0]) & set(ends[1]))
    spans = list(zip([0, *closes], closes, strict=False))
    return [[[i for i, end in enumerate(side) if a < end <= b] for a, b in spans] for side in ends]


def by_growing_prefixes(student, teacher):
    """Decode ever longer prefixes, and close a group when both buffers hold the same text."""
    pieces = []
    for tokenizer, ids in ((STUDENT, student), (TEACHER, teacher)):
        decoded = [tokenizer.decode(ids[:size]) for size in range(len(ids) + 1)]
        pieces.append([new[len(old) :] for old, new in pairwise(decoded)])
    groups, buffers, members, at = [[], []], ["", ""], [[], []], [0, 0]
    while at != [len(student), len(teacher)]:
        side = int(len(buffers[1]) < len(buffers[0]))
        buffers[side] += pieces[side][at[side]]
        members[side].append(at[side])
        at[side] += 1
        if buffers[0] == buffers[1]:
            groups = [[*done, new] for done, new in zip(groups, members, strict=True)]
            buffers, members = ["", ""], [[], []]
    return groups


def sampled(tokenizer, text, generator):
    """Any ids that spell the text, as a model might sample them."""
    rest, ids = spell(text.encode()), []
    while rest:
        sizes = [
            n for n in range(1, 9) if n <= len(rest) and tokenizer.token_to_id(rest[:n]) is not None
        ]
        size = generator.choice(sizes)
        ids.append(tokenizer.token_to_id(rest[:size]))
        rest = rest[size:]
    return ids


def test_groups_equal_those_of_both_methods():
    generator = random.Random(0)
    canonical = [(STUDENT.encode(row).ids, TEACHER.encode(row).ids) for row in ROWS]
    others = [(sampled(STUDENT, row, generator), sampled(TEACHER, row, generator)) for row in ROWS]
    assert call("align", ROWS) == call("align_ids", canonical)
    for row, pair, got in zip(
        ROWS * 2, canonical + others, call("align_ids", canonical + others), strict=True
    ):
        groups = [got.student_groups, got.teacher_groups]
        assert groups == by_byte_offsets(*pair), repr(row)
        assert got.group_end[-1:] == ([len(row.encode())] if row else [])
        if row.isascii() and len(row) < 100:
            assert groups == by_growing_prefixes(*pair), repr(row)


def spelled(tokenizer, *parts):
    """One id for each special token, and one for each byte of the rest."""
    pieces = [
        p
        for part in parts
        for p in ([part] if part in (START, END, TURN) else spell(part.encode()))
    ]
    return [tokenizer.token_to_id(piece) for piece in pieces]


@pytest.mark.parametrize(
    ("student", "teacher", "groups"),
    [
        ([START, "ab"], ["ab"], ([[1], [2]], [[0], [1]])),
        (["ab"], ["ab", END, END], ([[0], [1]], [[0], [1]])),
        ([START, "a", END], ["a", END], ([[1], [2]], [[0], [1]])),
        ([START, "a"], [END, "a"], ([[1]], [[1]])),
        ([END], [], ([], [])),
        # The teacher has no such token, and spells it out.
        ([START, TURN, "a"], ["<", "turn>a"], ([[1], [2]], [[0, 1, 2, 3, 4, 5], [6]])),
    ],
)
def test_start_and_end_tokens(student, teacher, groups):
    (got,) = call("align_ids", [(spelled(STUDENT, *student), spelled(TEACHER, *teacher))])
    assert (got.student_groups, got.teacher_groups) == groups


def test_a_bad_row_has_an_error_of_its_own():
    pairs = [("hello", "help!"), ("é", "è"), ("ab", "abc"), ("", "a"), ("ok", "ok")]
    rows = [(spelled(STUDENT, START, a), spelled(TEACHER, b)) for a, b in pairs]
    *errors, good, unknown, long = call("align_ids", [*rows, ([1], [10**6]), ([1] * 30_000, [1])])
    opening = "text_mismatch: the two sides spell different text, from byte"
    assert errors == [f"{opening} {byte}" for byte in (3, 1, 2, 0)]
    assert (good.student_groups, good.teacher_groups, good.group_end) == (
        [[1], [2]],
        [[0], [1]],
        [1, 2],
    )
    assert unknown.startswith("invalid_id") and long.startswith("text_too_long")


def test_sentence_piece_may_or_may_not_have_added_its_space():
    llama, text = keras_tokenizer("llama"), "the 你 list"
    ids = [llama.start_token_id, *families.in_python(llama)([text])[0]]
    pairs = [(ids, TEACHER.encode(prefix + text).ids) for prefix in ("", " ")]
    added, sampled = call("align_ids", pairs, "llama")
    assert (added.group_end[-1], sampled.group_end[-1]) == (
        len(text.encode()),
        len(text.encode()) + 1,
    )
    for got in (added, sampled):
        assert [i for group in got.student_groups for i in group] == list(range(1, len(ids)))
    assert call("align_ids", [(ids, ids[1:])], "llama", "llama")[0].group_end[-1] == len(
        text.encode()
    )


@pytest.mark.parametrize(
    "sides",
    [("bert", "teacher"), ("student", "t5"), ("clip", "llama"), ("t5", "bert")],
    ids=" ".join,
)
@pytest.mark.slow
def test_groups_across_families(sides):
    assert not all(party(side).tokenizer.description.spells_text for side in sides)
    rows = ROWS + texts.unicode_soup(300)
    offsets = [
        zip(*families.tokens_of(party(side).tokenizer, rows)[1:], strict=True) for side in sides
    ]
    for got, *both in zip(call("align", rows, *sides), *offsets, strict=True):
        shared = set.intersection(
            *({e for s, e in zip(*own, strict=True) if e > s} for own in both)
        )
        last = max((end for _, ends in both for end in ends), default=None)
        assert got.group_end == sorted(shared | ({last} - {None}))
        for groups, (starts, ends) in zip(
            (got.student_groups, got.teacher_groups), both, strict=True
        ):
            assert [i for group in groups for i in group] == list(range(len(starts)))
            for group, low, high in zip(groups, [0, *got.group_end], got.group_end, strict=False):
                assert all(low <= starts[i] <= ends[i] <= high for i in group)


@pytest.mark.parametrize("protocol", ["grpc", "rest"])
@pytest.mark.slow
def test_served(server, tiny_client, protocol):
    (wanted,) = tiny_client.align(["It's 你好\n\nBye"])
    with tfexport.Client(getattr(server, protocol)) as client:
        assert client.align_ids([wanted.student_ids], [wanted.teacher_ids]) == [wanted]
        with pytest.raises(RowError, match="Row 1: text_mismatch"):
            client.align_ids([[], [1]], [[], [2]])
        with pytest.raises(InputError, match="one of each"):
            client.align_ids([[1]], [])
