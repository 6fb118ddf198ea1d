"""Tokenizer folders as people have them, beside `AutoTokenizer` called on the same folder."""

import copy
import json

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

import tfexport
from tests.support import checkpoints, pairs, texts, tiny, vocabularies
from tests.support.in_process import InProcess
from tests.support.seeded import write_json
from tfexport.errors import InputError
from tfexport.sources.opening import open_source
from tfexport.sources.references.hard_texts import hard_texts
from tfexport.tools.targets import open_side

DEEPSEEK = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"]
TEXTS = ["Hi hi [MASK] [E1]", "a<|im_end|> b</s>c<s> <new>", "".join(DEEPSEEK), *texts.tricky(150)]


def added(content, **flags):
    usual = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
    return {"content": content, "special": True} | usual | flags


def byte_bpe(folder, special=(tiny.END,), prefix=False, merges_as_strings=False):
    vocabulary, merges = tiny.trained()
    vocabulary = {piece: id_ for piece, id_ in vocabulary.items() if piece != tiny.END}
    made = Tokenizer(models.BPE(vocabulary, [tuple(merge.split(" ")) for merge in merges]))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(prefix)
    made.add_special_tokens(list(special))
    content = json.loads(made.to_str())
    content["model"] |= {"merges": merges} if merges_as_strings else {}
    write_json(folder / "tokenizer.json", content)


def word_pieces(folder):
    (folder / "vocab.txt").write_text("\n".join([*tiny.word_pieces(), "[E1]", ""]), "utf-8")


def cased_bert(folder):
    ids = {piece: id_ for id_, piece in enumerate(tiny.word_pieces())}
    made = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    made.normalizer = normalizers.BertNormalizer(lowercase=False)
    made.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    made.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    made.save(str(folder / "tokenizer.json"))


def proto(name, **options):
    return lambda folder: (folder / name).write_bytes(tiny.proto(**options))


def vocabulary_and_merges(folder):
    vocabulary, merges = tiny.trained()
    write_json(folder / "vocab.json", vocabulary)
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]), "utf-8")


BPE = {"model_type": "bpe", "normalization_rule_name": "identity"}
# For each kind: what writes the vocabulary, the class, the model's type, and other settings.
KINDS = {
    "tokens named only in the config": (
        word_pieces, "Bert", None, {"additional_special_tokens": ["[E1]"], "padding_side": "left"}
    ),
    "a class that lower-cases by default": (cased_bert, "Bert", None, {}),
    "a class that adds no space by default": (
        lambda folder: byte_bpe(folder, prefix=True), "GPT2", None, {}
    ),
    "left padding and truncation": (
        byte_bpe, "GPT2", None,
        {"padding_side": "left", "truncation_side": "left", "pad_token": tiny.END},
    ),
    "a start token that only the config asks for": (
        vocabulary_and_merges, "GPT2", "gpt2", {"add_bos_token": True}
    ),
    "special tokens as text": (byte_bpe, "GPT2", None, {"split_special_tokens": True}),
    "Qwen3-Base": (lambda folder: byte_bpe(folder, merges_as_strings=True), "Qwen2", "qwen3", {}),
    "a DeepSeek-R1 distillation": (
        lambda folder: byte_bpe(folder, DEEPSEEK), "Llama", "qwen2",
        {
            "bos_token": {"__type": "AddedToken"} | added(DEEPSEEK[0], normalized=True),
            "eos_token": {"__type": "AddedToken"} | added(DEEPSEEK[1], normalized=True),
            "unk_token": None, "add_bos_token": True, "legacy": True,
        },
    ),
    "SentencePiece with added tokens": (
        proto("tokenizer.model", **BPE), "Llama", None,
        {"legacy": False, "added_tokens_decoder": {"600": added("<|im_end|>", rstrip=True)}},
    ),
    "SentencePiece with bytes": (
        proto("tokenizer.model", byte_fallback=True, **BPE), "Llama", "mistral",
        {"add_eos_token": True},
    ),
    "Gemma": (proto("tokenizer.model", byte_fallback=True, **BPE), "Gemma", "gemma", {}),
    "T5": (proto("spiece.model"), "T5", "t5", {"extra_ids": 3}),
    "ALBERT": (proto("spiece.model", user_defined_symbols=("[CLS]", "[SEP]")),
        "Albert", "albert", {}),
    "XLM-R": (proto("sentencepiece.bpe.model"), "XLMRoberta", "xlm-roberta", {}),
    "XLNet": (proto("spiece.model"), "XLNet", "xlnet", {}),
    "DeBERTa": (proto("spm.model"), "DebertaV2", "deberta-v2", {}),
    "MPNet": (word_pieces, "MPNet", "mpnet", {}),
    "BART": (vocabulary_and_merges, "Bart", "bart", {}),
}  # fmt: skip
QUICK = [*list(KINDS)[:5], "a DeepSeek-R1 distillation", "SentencePiece with added tokens"]


def write(folder, kind):
    vocabulary, name, model_type, settings = KINDS[kind]
    folder.mkdir(exist_ok=True)
    vocabulary(folder)
    own = {"tokenizer_class": f"{name}Tokenizer", "model_max_length": 12}
    write_json(folder / "tokenizer_config.json", own | settings)
    if model_type:
        write_json(folder / "config.json", {"model_type": model_type})
    return folder


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[] if k in QUICK else pytest.mark.slow) for k in KINDS]
)
def test_ids_and_features(kind, tmp_path):
    ours = InProcess(write(tmp_path, kind), tokenizer_only=True)
    python = AutoTokenizer.from_pretrained(tmp_path)
    rows = TEXTS + hard_texts(python.all_special_tokens)[:-1]
    assert ours.ids(rows) == python(rows, add_special_tokens=False)["input_ids"]
    assert ours.manifest.tokenizer.transformers_class == type(python).__name__

    got = ours.ask("preprocess", TEXTS)
    wanted = python(TEXTS, truncation=True, padding="max_length" if python.pad_token else False)
    names = {"input_ids": "token_ids", "attention_mask": "padding_mask"}
    for name, values in wanted.items():
        own = got[names.get(name, "segment_ids")]
        kept = own if python.pad_token else map(lambda a, b: a[b], own, got["padding_mask"])
        assert [row.tolist() for row in kept] == values, name


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"tokenizer_class": "BertJapaneseTokenizer"}, "BertJapaneseTokenizer.*written in Python"),
        ({"tokenizer_class": "ByT5Tokenizer"}, "ByT5Tokenizer.*written in Python"),
        ({"tokenizer_class": "LayoutLMv2Tokenizer"}, "LayoutLMv2Tokenizer.*more than text"),
        ({"tokenizer_class": "MarianTokenizer"}, "MarianTokenizer"),
        (
            {"tokenizer_class": "Mine", "auto_map": {"AutoTokenizer": ["mine.Mine", None]}},
            "Mine.*never runs",
        ),
    ],
)
def test_a_class_that_cannot_be_rebuilt_is_refused_by_name(tmp_path, settings, name):
    word_pieces(tmp_path)
    (tmp_path / "mine.py").write_text("raise SystemExit('ran')")
    write_json(tmp_path / "tokenizer_config.json", settings)
    with pytest.raises(InputError, match=name):
        open_source(tmp_path).tokenizer()


def test_a_bare_file_that_differs_is_named_and_can_be_chosen(tmp_path):
    file = write(tmp_path, "a class that lower-cases by default") / "tokenizer.json"
    (caution,) = InProcess(tmp_path, tokenizer_only=True).user_warnings
    assert "BertTokenizer of Transformers 5" in caution and f"export {file} itself" in caution
    wanted = [Tokenizer.from_file(str(file)).encode("The End", add_special_tokens=False).ids]
    assert open_source(file).tokenizer().reference(["The End"]) == wanted
    assert open_source(tmp_path).tokenizer().reference(["The End"]) != wanted
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "TokenizersBackend"})
    assert open_source(tmp_path).tokenizer().reference(["The End"]) == wanted


def test_a_lone_file_is_cut_and_padded_as_it_says(tmp_path):
    python = copy.deepcopy(pairs.byte_level(**pairs.STUDENT))
    python.enable_truncation(5, direction="left")
    python.enable_padding(direction="left", pad_id=7, length=5)
    python.save(str(file := tmp_path / "tokenizer.json"))
    got = InProcess(file).ask("preprocess", TEXTS)
    assert got["token_ids"].tolist() == [row.ids for row in python.encode_batch(TEXTS)]


def test_a_tokenizer_with_no_unknown_or_end_token_blocks_no_model(tmp_path):
    checkpoints.write_folder(tmp_path, "gpt2")
    checkpoints.write_tokenizer(tmp_path, **dict.fromkeys(checkpoints.SPECIAL))
    ours = InProcess(tmp_path)
    assert "generate" in ours.manifest.signatures and ours.verify("embed", "generate")
    assert "its first entry '<s>' stands in" in ours.inspector().inspect(["a"]).notes[0]


@pytest.mark.slow
def test_qwen_3_and_deepseek_compare_and_align(tmp_path):
    folders = [write(tmp_path / str(i), kind) for i, kind in enumerate(list(KINDS)[6:8])]
    options = {"teacher": folders[1], "tokenizer_only": True, "signatures": ["align"]}
    report = tfexport.export(folders[0], tmp_path / "out", **options)
    assert report.manifest.libraries["transformers"].startswith("5.")
    aligned = tfexport.Client(report.path).align(TEXTS)
    for folder, side in zip(folders, ("student_ids", "teacher_ids"), strict=True):
        wanted = AutoTokenizer.from_pretrained(folder)(TEXTS, add_special_tokens=False)["input_ids"]
        assert [getattr(row, side) for row in aligned] == wanted
        assert [row.ids.tolist() for row in open_side(str(folder)).encode(TEXTS)] == wanted


@pytest.mark.rotating(3)
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["folder", "tokenizer.json", "live"])
def test_mistrals_own_model_exports_whole(tmp_path, kind):
    import keras_hub

    source = tmp_path / "source"
    write_json(source / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer"})
    write_json(source / "config.json", {"model_type": "mistral"})
    if kind == "tokenizer.json":
        vocabularies.converted_proto(legacy=True).save(str(source / "tokenizer.json"))
    else:
        (source / "tokenizer.model").write_bytes(vocabularies.mistral_proto())
    live = keras_hub.models.MistralTokenizer(vocabularies.mistral_proto())
    report = tfexport.export(
        live if kind == "live" else source, tmp_path / "out", tokenizer_only=True
    )
    client, text = tfexport.Client(report.path), "a 🤦 𠀀"
    (row,), ids = client.align([text]), live([text])
    assert [row.student_ids] == ids and client.align_ids(ids, ids)[
        0
    ].student_groups == row.student_groups
