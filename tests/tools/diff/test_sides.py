from itertools import accumulate

import pytest
from hypothesis import given
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import tfexport
from tests.support import pairs, texts
from tfexport.errors import InputError, RowError
from tfexport.tools.diff import exported
from tfexport.tools.targets import open_side


def offsets(side, text):
    (tokens,) = side.encode([text])
    return list(zip(tokens.start.tolist(), tokens.end.tolist(), strict=True))


@pytest.fixture(scope="module")
def refused(refused_file):
    return open_side(refused_file)


@given(texts.any_text)
def test_a_refused_tokenizer_has_exact_byte_offsets(refused, text):
    side = refused
    wanted = pairs.byte_level(**pairs.TEACHER, refused=True).encode(text)
    (tokens,) = side.encode([text])
    assert side.engine == "tokenizers" and tokens.ids.tolist() == wanted.ids
    assert side.pieces(wanted.ids) == wanted.tokens
    assert (tokens.end - tokens.start).tolist() == list(map(len, wanted.tokens))
    # UnicodeScripts drops the spaces that a text starts with.
    if sum(map(len, wanted.tokens)) == len(text.encode()):
        assert tokens.end.tolist() == list(accumulate(map(len, wanted.tokens)))


def test_a_post_processor_neither_trims_offsets_nor_adds_tokens(tmp_path):
    tokenizer = Tokenizer.from_str(pairs.byte_level(**pairs.TEACHER, refused=True).to_str())
    pieces = tokenizer.encode("in the").tokens
    tokenizer.post_processor = processors.RobertaProcessing(("a", 1), ("b", 2), trim_offsets=True)
    tokenizer.enable_truncation(1)
    assert pieces == ["in", "Ġthe"]
    side = open_side(pairs.saved(tokenizer, tmp_path / "roberta.json"))
    assert offsets(side, "in the") == [(0, 2), (2, 6)]


def test_dropped_white_space_and_an_expanded_character(tmp_path, refused):
    side = open_side(pairs.saved(pairs.word_piece(), tmp_path / "word-piece.json"))
    assert offsets(side, "Hellos  ½\n") == [(0, 5), (5, 6), (8, 10), (8, 10), (8, 10)]
    assert {b" hello", b"s"} <= side.vocabulary
    (row,) = pairs.as_json(pairs.report(refused, side, ["Hellos  ½\n"]))["texts"]
    assert row["teacher_groups"][-2:] == [[2, 3, 4], []]
    assert (row["group_end"][-2:], row["group_kind"][-1]) == ([10, 11], "one_sided")


def test_byte_fallback_and_a_prefix_space(tmp_path):
    pieces = ["<unk>", "▁", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 0, True))
    steps = [pre_tokenizers.UnicodeScripts(), pre_tokenizers.Metaspace(prepend_scheme="first")]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    side = open_side(pairs.saved(tokenizer, tmp_path / "unigram.json"))
    assert offsets(side, "é a") == [(0, 0), (0, 1), (1, 2), (2, 4)]
    assert side.vocabulary == {b"<unk>", b" a", *(bytes([byte]) for byte in range(256))}


@pytest.fixture(scope="module")
def tiny_reference(tiny_out):
    return str(tiny_out / "1/assets.extra/reference/tokenizer.json")


@pytest.mark.slow
def test_an_export_is_the_same_side_in_its_folder_served_or_as_a_source(
    tiny_out, tiny_reference, embedded, refused
):
    rows = [texts.prose()[:500], "", *texts.tricky(40)]
    teacher, source = refused, open_side(tiny_reference)
    wanted = pairs.as_json(pairs.report(source, teacher, rows, len(rows)))["texts"]
    reference = Tokenizer.from_file(tiny_reference)
    assert [row["student_ids"] for row in wanted] == [reference.encode(row).ids for row in rows]
    for target in str(tiny_out), embedded.grpc, embedded.rest:
        side = open_side(target)
        assert (side.engine, side.match, side.entries) == ("export", "preset", source.entries)
        assert pairs.as_json(pairs.report(side, teacher, rows, len(rows)))["texts"] == wanted


def test_an_export_refuses_another_match_and_names_a_text_that_it_refuses(embedded):
    with pytest.raises(InputError, match="exported with the match preset"):
        open_side(embedded.rest, "original")
    side = open_side(embedded.rest, "preset")
    with pytest.raises(InputError, match="refused text 601: text_too_long"):
        pairs.report(side, side, ["a"] * 600 + ["a" * 20_001])


def test_a_served_vocabulary_with_unused_ids(tiny_client, tiny_reference, monkeypatch):
    vocabulary = Tokenizer.from_file(tiny_reference).get_vocab()
    unused = {3, 4, 5, 300}

    class Sparse(tfexport.Client):
        def info(self):
            return super().info() | {"tokenizer": {"vocabulary_size": len(vocabulary) - 4}}

        def pieces(self, rows):
            if unused & set(rows[0]):
                raise RowError(0, "invalid_id: an id is not in the vocabulary")
            return super().pieces(rows)

    sparse = object.__new__(Sparse)
    vars(sparse).update(vars(tiny_client))
    monkeypatch.setattr("tfexport.client.vocabulary._IDS_A_REQUEST", 250)
    entries = exported.side_of("sparse", sparse).entries
    wanted = {piece: id_ for piece, id_ in vocabulary.items() if id_ not in unused}
    assert {piece: id_ for id_, (piece, _) in entries.items()} == wanted
    spelled = tiny_client.detokenize_bytes([[id_] for id_ in entries])
    assert [data for _, data in entries.values()] == spelled


def test_a_tokenizer_that_fails_on_a_text(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"known": 0}, "[MISSING]"))
    tokenizer.pre_tokenizer = pre_tokenizers.UnicodeScripts()
    side = open_side(pairs.saved(tokenizer, tmp_path / "broken.json"))
    with pytest.raises(InputError, match="cannot tokenize this text"):
        side.encode(["unknown"])
