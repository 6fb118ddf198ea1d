"""Marian's tokenizer, and the languages of NLLB and mBART, beside Transformers."""

import io
import json

import pytest
import sentencepiece
import transformers

import tfexport
from tests.support import model_types, texts
from tests.support.in_process import InProcess
from tests.support.traced_parity import TEXTS
from tfexport.sources.references.hard_texts import PASSAGE

pytestmark = [pytest.mark.slow, pytest.mark.torch, pytest.mark.usefixtures("no_subprocess")]

NEW_TOKENS = 10


def unigram(text):
    """Trains a SentencePiece model as Marian does, and returns it with its pieces."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text.split(". ")),
        model_writer=file,
        vocab_size=120,
        hard_vocab_limit=False,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    return file.getvalue(), [model.id_to_piece(i) for i in range(3, len(model))]


def marian_tokenizer(folder, separate_vocabs):
    """As in OPUS-MT, the vocabulary has its own order, and lacks some of the model's pieces."""
    (source, own), (target, other) = unigram(PASSAGE), unigram(PASSAGE[::-1])
    (folder / "source.spm").write_bytes(source)
    (folder / "target.spm").write_bytes(target)
    special = ["<unk>", "<pad>", "</s>", ">>de<<"]
    lists = {"vocab": sorted(own[:-3]), "target_vocab": sorted(other)}
    if not separate_vocabs:
        lists = {"vocab": sorted({*own[:-3], *other})}
    for name, pieces in lists.items():
        vocabulary = {piece: id_ for id_, piece in enumerate(special + pieces)}
        (folder / f"{name}.json").write_text(json.dumps(vocabulary))
    files = ["source.spm", "target.spm", *(f"{name}.json" for name in lists)]
    tokenizer = transformers.MarianTokenizer(
        *(str(folder / name) for name in files), separate_vocabs=separate_vocabs
    )
    tokenizer.save_pretrained(folder)
    return tokenizer


def assert_translates_as(model, tokenizer, ours, **options):
    rows = ours.client().generate(TEXTS, max_new_tokens=NEW_TOKENS)
    for text, row in zip(TEXTS, rows, strict=True):
        (wanted,) = model.generate(
            **tokenizer(text, return_tensors="pt"),
            max_new_tokens=NEW_TOKENS,
            **options,
        )
        assert row.token_ids == [id_ for id_ in wanted[1:] if id_ != tokenizer.eos_token_id] != []
        assert row.completion == tokenizer.decode(wanted, skip_special_tokens=True)
    ours.verify("tokenize", "generate", "generate_ids")


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.rotating(2)
@pytest.mark.parametrize("separate_vocabs", [False, True])
def test_marian(separate_vocabs, tmp_path):
    tokenizer = marian_tokenizer(tmp_path, separate_vocabs)
    sizes = {"vocab_size": len(tokenizer.encoder), "decoder_vocab_size": len(tokenizer.decoder)}
    model = model_types.tiny_model(
        "marian",
        "seq2seq",
        share_encoder_decoder_embeddings=not separate_vocabs,
        decoder_start_token_id=1,
        **sizes,
    )
    model.save_pretrained(tmp_path)
    # Marian's positions are not saved, but worked out as it loads.
    model = type(model).from_pretrained(tmp_path)
    ours = InProcess(tmp_path)
    hard = [">>de<< The day", ">>fr<<x", ">> a", "a >>de<<", "</s>>>de<<b", *texts.tricky(300)]
    assert ours.ids(hard) == tokenizer(hard, add_special_tokens=False).input_ids
    assert_translates_as(model, tokenizer, ours)


def multilingual_folder(folder, model_type, tokenizer_class):
    _, pieces = unigram(PASSAGE)
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *pieces]
    if tokenizer_class is transformers.NllbTokenizer:
        vocabulary = {"vocab": {piece: id_ for id_, piece in enumerate(pieces)}, "merges": []}
    else:
        vocabulary = {"vocab": [(piece, -float(id_)) for id_, piece in enumerate(pieces)]}
    (tokenizer := tokenizer_class(**vocabulary)).save_pretrained(folder)
    model = model_types.tiny_model(model_type, "seq2seq", vocab_size=len(tokenizer))
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder)


@pytest.mark.rotating(3)
@pytest.mark.parametrize(
    "model_type, class_name, source, target, setting",
    [
        ("m2m_100", "NllbTokenizer", "deu_Latn", "fra_Latn", "forced_bos_token_id"),
        ("mbart", "MBart50Tokenizer", "de_DE", "fr_XX", "forced_bos_token_id"),
        ("mbart", "MBartTokenizer", "de_DE", "fr_XX", "decoder_start_token_id"),
    ],
)
def test_languages(model_type, class_name, source, target, setting, tmp_path):
    model = multilingual_folder(tmp_path, model_type, getattr(transformers, class_name))
    with pytest.raises(tfexport.InputError, match=target):
        InProcess(tmp_path, source_language=source, target_language="fr")

    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path, src_lang=source)
    ours = InProcess(tmp_path, source_language=source, target_language=target)
    assert (
        ours.manifest.model.prompt_prefix + ours.manifest.model.prompt_suffix
        == tokenizer.encode("")
    )
    options = {setting: tokenizer.convert_tokens_to_ids(target)}
    assert_translates_as(model, tokenizer, ours, **options)
