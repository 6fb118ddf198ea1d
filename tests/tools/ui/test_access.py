import json
import shutil

import pytest
from tokenizers import Tokenizer

from tfexport.data.readers.selection import Selection
from tfexport.errors import InputError
from tfexport.sources import hubs
from tfexport.tools.ui.access import Settings


def owner():
    return Settings("127.0.0.1", token="t").access({"tfexport_token_7860": "t"})


@pytest.mark.parametrize("host", ["127.0.0.1", "0.0.0.0"])
def test_only_the_token_makes_an_owner(host):
    settings = Settings(host)
    assert settings.access({"tfexport_token_1": "old", "tfexport_token_2": settings.token}).is_owner
    for cookies in ({}, {"tfexport_token_1": ""}, {"tfexport_token_1": Settings(host).token}):
        assert not settings.access(cookies).is_owner


@pytest.fixture
def home(tmp_path, monkeypatch, pair_files):
    """A working folder whose files are named like presets and repositories, and a Hub."""
    for folder in ("models", "org/model", "hub/org/public", "hub/org/keras"):
        (tmp_path / folder).mkdir(parents=True)
        shutil.copy(pair_files[0], tmp_path / folder / "tokenizer.json")
        (tmp_path / folder / "train.txt").write_text("private")
    (tmp_path / "hub/org/keras/config.json").write_text(json.dumps({"registered_name": "a>B"}))

    def hugging_face(repo, *_):
        if not (folder := tmp_path / "hub" / repo).is_dir():
            raise hubs.UnavailableError(f"Hugging Face refused {repo}")
        return folder

    monkeypatch.setattr(hubs, "hugging_face", hugging_face)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def visitor(**fields):
    return Settings("127.0.0.1", **fields).access({})


@pytest.mark.parametrize("setting", ["vocab", "merges", "gguf_file", "init_inputs"])
def test_a_visitors_repository_cannot_name_a_file(home, setting):
    settings = {"tokenizer_class": "BertTokenizer", setting: str(home / "models/train.txt")}
    (home / "hub/org/public/tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(InputError, match="no paths or addresses"):
        visitor().side("org/public", "original")


def predict_url(server):
    return f"http://127.0.0.1:{server.rest_port}/v1/models/tiny:predict"


def test_the_predict_url_opens_for_its_owner_and_where_it_is_on_offer(embedded):
    url, local = predict_url(embedded), owner()
    sides = local.side(url, None), visitor(student=url).side(url, None)
    wanted = local.side(embedded.rest, None).encode(["a text"])[0].ids.tolist()
    assert [side.encode(["a text"])[0].ids.tolist() for side in sides] == [wanted] * 2


def test_a_visitor_inspects_only_the_model_on_offer(monkeypatch, embedded):
    monkeypatch.setattr("tfexport.tools.ui.access.open_inspector", lambda name, _: f"a {name}")
    assert visitor(encoder="offered").inspector("offered", None) == "a offered"
    for name in ("offered/.", "org/model", "bert_base_en", predict_url(embedded)):
        with pytest.raises(InputError, match="inspects only offered"):
            visitor(encoder="offered").inspector(name, None)


def test_a_visitor_opens_no_path_and_no_address(home, embedded):
    paths = [
        str(home / "models"),
        "models",
        "./models",
        "org/../models",
        "org/model/tokenizer.json",
    ]
    addresses = embedded.rest, predict_url(embedded)
    for name in [*paths, "~", "hf://org/keras", "org/keras", *addresses]:
        with pytest.raises(InputError, match="no paths or addresses"):
            visitor().side(name, None)
    with pytest.raises(InputError, match="Hugging Face refused org/model"):
        visitor().side("org/model", None)
    with pytest.raises(InputError, match="with the match original"):
        visitor().side("org/public", "preset")


def test_a_visitor_reads_no_file_as_a_dataset(home, monkeypatch):
    def not_on_the_hub(location, *_, **__):
        raise FileNotFoundError(f"No {location}")

    monkeypatch.setattr("datasets.load_dataset_builder", not_on_the_hub)
    messages = dict.fromkeys([str(home / "models/train.txt"), "text", ".", "~"], "reads no files")
    messages |= {"models/train.txt": "There is no file", "org/model": "No hf://datasets/org/model"}
    for name, message in messages.items():
        with pytest.raises(InputError, match=message), visitor().dataset(name, Selection()):
            pass


def test_a_visitor_may_use_the_hub_and_what_the_app_was_started_with(home, refused_file):
    assert visitor().side("org/public", None).match == "original"
    assert visitor(teacher=refused_file).side(refused_file, None).name == refused_file
    with visitor(dataset="models/train.txt").dataset("models/train.txt", Selection()) as corpus:
        assert list(corpus.texts) == ["private"]


def test_a_tokenizer_is_loaded_again_only_once_its_file_has_changed(refused_file, tmp_path):
    access = owner()
    name = str(shutil.copy(refused_file, tmp_path))
    first = access.side(name, None)
    assert access.side(name, None) is first
    shutil.copy(refused_file, tmp_path)
    assert access.side(name, None) is not first


def test_a_file_overwritten_in_a_folder_gives_the_new_tokens(pair_files, tmp_path):
    access, text = owner(), "the tokens of a text"
    expected = [Tokenizer.from_file(str(file)).encode(text).ids for file in pair_files]
    assert expected[0] != expected[1]
    for file, ids in zip(pair_files, expected, strict=True):
        shutil.copy(file, tmp_path / "tokenizer.json")
        side = access.side(str(tmp_path), None)
        assert side.encode([text])[0].ids.tolist() == ids
        assert access.side(str(tmp_path), None) is side
