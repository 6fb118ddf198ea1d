"""Small `tokenizer.json` files to compare, and a naive alignment to compare them by."""

import json
from functools import cache
from itertools import accumulate

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.support import texts
from tfexport.tools.diff.report import DiffReport

HOSTILE = "<script>alert(1)</script> \"'><img src=x onerror=alert(2)> \x1b[2J ${3*3} {{4}} [red]"


def _trained(tokenizer, trainer, start):
    lines = texts.prose()[start : start + 20_000].splitlines()
    tokenizer.train_from_iterator([*lines, *["你好 café 🤦", HOSTILE] * 20], trainer)
    return tokenizer


@cache
def byte_level(size, start=0, refused=False):
    """With `refused`, a pre-tokenizer that tfexport does not compile comes first."""
    tokenizer = Tokenizer(models.BPE())
    step = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=bool(start))
    tokenizer.pre_tokenizer, tokenizer.decoder = step, decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    _trained(tokenizer, trainer, start)
    if refused:
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.UnicodeScripts(), step])
    return tokenizer


def word_piece():
    """Lower-cases, drops white space, and expands some characters."""
    pieces = ["[UNK]", "hello", "world", "##s", "1", "⁄", "2", "##⁄", "##2", "!"]
    tokenizer = Tokenizer(models.WordPiece({p: i for i, p in enumerate(pieces)}))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    steps = [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.UnicodeScripts()]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return tokenizer


STUDENT = {"size": 420}
TEACHER = {"size": 600, "start": 30_000}


def saved(tokenizer, path):
    tokenizer.save(str(path))
    return str(path)


def report(student, teacher, rows, show=10):
    made = DiffReport(student, teacher, show)
    for _ in made.reading(rows):
        pass
    return made


def as_json(made):
    return json.loads(json.dumps(made.to_json()))


def naive_groups(student, teacher, text):
    """Each group's bytes, student tokens and teacher tokens. A byte-level piece has one
    character for each byte, so a group closes where the lengths so far are equal."""
    sides = [tokenizer.encode(text) for tokenizer in (student, teacher)]
    ends = [list(accumulate(map(len, one.tokens))) for one in sides]
    groups, start = [], 0
    for end in sorted(set(ends[0]) & set(ends[1])):
        members = [[i for i, at in enumerate(one) if start < at <= end] for one in ends]
        groups.append((text.encode()[start:end], *members))
        start = end
    return groups


def naive_kind(student, teacher):
    names = ["one_to_one", "teacher_split", "student_split", "both_split"]
    return names[2 * (len(student) > 1) + (len(teacher) > 1)]
