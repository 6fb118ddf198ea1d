"""`tfexport inspect`, on a Stable Diffusion folder with CLIP's real vocabulary and on others."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from typer.testing import CliRunner

from tests.support import commands, encoders, seeded
from tests.support.encoders import assert_close
from tests.support.in_process import InProcess
from tfexport.cli.app import app
from tfexport.cli.inspect_view import print_inspection
from tfexport.errors import InputError
from tfexport.tools.targets import open_inspector

CLIP = seeded.recorded()["clip_gelu"]
WORDS = [case["text"] for case in CLIP["texts"][:-1]]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    home = seeded.write_folder(tmp_path_factory.mktemp("diffusion"), CLIP)
    # Someone added a token, and forgot its embedding.
    seeded.write_json(home / "tokenizer/added_tokens.json", {"<cat-toy>": 49408})
    return home


@pytest.fixture(scope="module")
def clip(folder):
    return open_inspector(str(folder))


@pytest.mark.slow
def test_the_command_gives_what_transformers_gives(folder):
    found = json.loads(commands.succeed("inspect", folder, *WORDS, "--json").stdout)
    for entry, case in zip([*found["words"], found["unknown"]], CLIP["texts"], strict=True):
        assert (entry["text"], entry["token_ids"]) == (case["text"], case["token_ids"])
        assert_close(entry["embedding"], case["embedding"])
        assert_close(entry["distance_from_unknown"], case["distance_from_unknown"])
    vectors = np.array([case["embedding"] for case in CLIP["texts"][:-1]])
    assert_close(found["distances"], np.linalg.norm(vectors[:, None] - vectors, axis=2))
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert_close(found["cosines"], unit @ unit.T)
    assert found["words"][0]["pieces"] == ["<|startoftext|>", "my</w>", "<|endoftext|>"]
    assert [entry["text"] for entry in found["special_tokens"]] == ["!", "<|startoftext|>"]
    assert [word["flags"] for word in found["words"]][2:] == [[], [], ["bytes"], [], ["truncated"]]


def test_the_text(clip, capsys):
    print_inspection(clip.inspect(["my", "astronaut", "\x1b[31m[bold]\n", WORDS[-1]]))
    shown = capsys.readouterr().out
    assert "49406 607 49407" in shown and "'my</w>'" in shown
    assert f"distance {CLIP['texts'][0]['distance_from_unknown']:.4f}" in shown
    apart = np.linalg.norm(np.subtract(*(case["embedding"] for case in CLIP["texts"][:2])))
    assert re.search(rf"^'my' +0\.0000 +{apart:.4f}", shown, re.MULTILINE)
    assert "\x1b" not in shown and r"'\x1b[31m[bold]\n'" in shown
    assert "window of 77 tokens, and got cut" in shown
    assert "stands in" not in shown and "causal" not in shown


def test_neighbours(clip, folder):
    weights = load_file(folder / "text_encoder/model.fp16.safetensors")
    table = weights["text_model.embeddings.token_embedding.weight"].astype(float)
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    cosines = table @ table[607]
    (token,) = clip.inspect(["my"]).words[0].tokens
    assert [near.id for near in token.neighbours] == np.argsort(-cosines)[1:6].tolist()
    assert_close([near.cosine for near in token.neighbours], np.sort(cosines)[-2:-7:-1])


@pytest.mark.slow
def test_an_embedding_made_of_real_tokens_is_inspected_as_they_are(folder, tmp_path):
    weights = load_file(folder / "text_encoder/model.fp16.safetensors")
    table = weights["text_model.embeddings.token_embedding.weight"]
    my = CLIP["texts"][0]
    phrase = max(CLIP["texts"][:-2], key=lambda case: len(case["token_ids"]))
    ids = phrase["token_ids"][1:-1]
    files = tmp_path / "learned_embeds.safetensors", tmp_path / "style.safetensors"
    save_file({"<cat-toy>": table[607]}, files[0])
    save_file({"clip_l": table[ids], "clip_g": np.ones((len(ids), 3), np.float16)}, files[1])
    prompts = ["a <cat-toy>, stylesheet", "a my, stylesheet", "style " * 80]
    report = open_inspector(str(folder), embeddings=files).inspect(prompts)

    toy, style, learned, plain, long = report.words
    assert (toy.text, style.text, toy.flags, style.flags) == ("<cat-toy>", "style", [], [])
    for entry, case in (toy, my), (style, phrase):
        assert_close(entry.embedding, case["embedding"])
        assert_close(entry.distance_from_unknown, case["distance_from_unknown"])
    apart = np.linalg.norm(np.subtract(my["embedding"], phrase["embedding"]))
    assert_close(report.distances[0][1], apart)
    assert_close(learned.embedding, plain.embedding)
    assert (len(long.token_ids), long.flags) == (77, ["truncated"])

    assert [token.piece for token in style.tokens][:2] == ["style", "style_1"]
    unit = table / np.linalg.norm(table.astype(float), axis=1, keepdims=True)
    for token, id_ in zip([*toy.tokens, *style.tokens], [607, *ids], strict=True):
        cosines = unit @ unit[id_]
        assert [near.id for near in token.neighbours] == np.argsort(-cosines)[:5].tolist()
        assert_close([near.cosine for near in token.neighbours], np.sort(cosines)[:-6:-1])


def test_only_a_word_of_letters_is_spelled_out(clip):
    words = clip.inspect(["3.5", "R&D", "2024", "U.S.", "qxzq"]).words
    assert all(len(word.tokens) == len(word.text) for word in words)
    assert [word.flags for word in words] == [[], [], [], [], ["bytes"]]


def test_a_word_is_spelled_out_in_any_alphabet_and_two_letters_are_not(gpt2_export, gpt2):
    inspector = replace(open_inspector(str(gpt2_export.out)), call=gpt2.model.transport.call)
    words = inspector.inspect(["кот", "pH"]).words
    assert [len(word.tokens) for word in words] == [3, 2]
    assert [word.flags for word in words] == [["bytes"], []]


def test_a_hundred_words_are_one_batch(clip):
    calls = []

    def counted(signature, tensors):
        calls.append((signature, len(next(iter(tensors.values())))))
        return clip.call(signature, tensors)

    words = [f"word{number}" for number in range(100)]
    assert len(replace(clip, call=counted).inspect(words * 2).distances) == 100
    assert calls == [("inspect", 103), ("neighbours", 1), ("pieces", 1)]


def test_words_that_cannot_be_encoded(clip):
    with pytest.raises(InputError, match=r"'a <cat-toy>'.*no embedding for a token"):
        clip.inspect(["a <cat-toy>"])
    with pytest.raises(InputError, match="not valid UTF-8"):
        clip.inspect(["\udcff"])


def test_an_export_with_no_unknown_token(gpt2_export, gpt2, capsys):
    inspector = replace(open_inspector(str(gpt2_export.out)), call=gpt2.model.transport.call)
    report = inspector.inspect([" my", "🤦", "<|endoftext|>"])
    assert [word.flags for word in report.words] == [[], ["bytes"], []]
    assert report.words[0].pieces[1] == "Ġmy" and report.words[0].token_ids == [50256, 616, 50256]
    print_inspection(report)
    shown = capsys.readouterr().out
    assert "no unknown token, so its end-of-text token '<|endoftext|>' stands in" in shown
    assert "distances mostly reflect how many tokens" in shown
    assert re.search(r"pieces +' my'", shown) and r"\xa4" in shown


def test_a_tokenizer_that_reads_special_tokens_as_text():
    inspector = InProcess(encoders.classifier(parse_special=False)).inspector()
    report = inspector.inspect(["☃", "a ☃", " "])
    assert [token.flagged for token in report.words[1].tokens] == [False, True]
    assert [word.flags for word in report.words] == [["unknown"], ["partly_unknown"], ["dropped"]]
    assert [entry.text for entry in report.special_tokens] == ["[PAD]", "[CLS]", "[SEP]", "[MASK]"]
    assert report.unknown.flags == ["plain_text"] and "as plain text" in report.notes[0]


def test_sources_that_cannot_be_inspected(tiny_out, gpt2_folder, tmp_path):
    seeded.write_folder(tmp_path, CLIP)
    weights = tmp_path / "text_encoder/model.fp16.safetensors"
    weights.rename(weights.with_name("pytorch_model.bin"))
    for arguments, message in [
        ([tmp_path], "pickled weights"),
        ([gpt2_folder / "tokenizer.json"], "a tokenizer alone"),
        ([tiny_out, "--match", "original"], "Leave the match out"),
        ([tiny_out, "--embedding", weights], "takes no new vectors"),
    ]:
        result = CliRunner().invoke(app, ["inspect", *map(str, arguments)])
        assert result.exit_code == 2 and message in result.output


def test_a_special_token_with_no_embedding_is_only_noted(clip):
    report = replace(
        clip, encoder_info=replace(clip.encoder_info, special_tokens=["<cat-toy>"])
    ).inspect([])
    assert report.notes == ["The model has no embedding for '<cat-toy>'."]
