"""`datasets` reads a folder as it reads a repository, so these need no Hub."""

import json

import datasets
import pytest

from tfexport import extras
from tfexport.data.readers.opening import open_dataset
from tfexport.data.readers.selection import Selection
from tfexport.errors import InputError

CARD = """---
configs:
- config_name: prose
  data_files:
  - {split: train, path: prose-train.jsonl}
  - {split: test, path: prose-test.jsonl}
- config_name: chat
  data_files: chat.jsonl
---
"""
FILES = {
    "prose-train.jsonl": [{"text": text, "title": "T"} for text in ("one", "", "two", "three")],
    "prose-test.jsonl": [{"text": "held out", "title": "Title"}],
    "chat.jsonl": [{"messages": [{"role": "user", "content": c} for c in ("Hi", " you")]}],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    (folder / "README.md").write_text(CARD)
    for name, rows in FILES.items():
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder)


def read(name, hub_only=False, **selection):
    with open_dataset(name, Selection(**selection), hub_only=hub_only) as corpus:
        return list(corpus.texts)


@pytest.mark.parametrize(
    ("selection", "texts"),
    [
        ({"config": "prose"}, ["one", "two", "three"]),
        ({"config": "prose", "limit": 2}, ["one", "two"]),
        ({"config": "prose", "split": "test"}, ["held out"]),
        ({"config": "prose", "split": "test", "column": "title"}, ["Title"]),
        ({"config": "chat"}, ["Hi you"]),
    ],
)
def test_a_folder(folder, selection, texts):
    assert read(folder, **selection) == texts


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"split": "train"}, "has the configs 'prose', 'chat'. Choose one with --config"),
        ({"config": "verse"}, "has the configs 'prose', 'chat'"),
        ({"config": "prose", "split": "dev"}, "no split 'dev'. It has train, test"),
        ({"config": "prose", "column": "body"}, "Its columns are 'text', 'title'"),
    ],
)
def test_a_wrong_choice_lists_the_right_ones(folder, selection, message):
    with pytest.raises(InputError, match=message):
        read(folder, **selection)


@pytest.fixture
def hub(folder, monkeypatch):
    """Answers for any id with the folder, and records what was asked for."""
    asked, load = [], datasets.load_dataset_builder

    def answer(name, config, token):
        asked.append((name, config, token))
        return load(folder, config)

    monkeypatch.setattr(datasets, "load_dataset_builder", answer)
    return asked


def test_an_id_goes_to_datasets_with_its_config(hub):
    assert read("org/name", config="chat") == ["Hi you"]
    assert hub == [("hf://datasets/org/name", "chat", None)]


def test_a_visitors_dataset_gets_no_token_and_no_local_files(hub):
    with pytest.raises(InputError, match="files outside the Hub"):
        read("org/name", hub_only=True, config="chat")
    assert hub == [("hf://datasets/org/name", "chat", False)]


@pytest.mark.parametrize("name", ["json", "data/missing.csv", "", "~nobody-here/a"])
def test_what_is_no_id_does_not_go_to_datasets(hub, name):
    with pytest.raises(InputError, match="There is no file or folder"):
        read(name)
    assert not hub


def test_an_empty_folder(tmp_path):
    with pytest.raises(InputError, match="holds no file whose name ends in"):
        read(str(tmp_path))


def test_without_the_extra(folder, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install '\.\[datasets\]'$"):
        read(folder, config="chat")
