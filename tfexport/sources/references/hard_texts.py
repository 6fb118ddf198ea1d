"""Lists the texts that exports are checked on, above all those that tokenizers get wrong."""

import random
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import product

# Short starts for a language model to continue.
PROMPTS = (
    "The quickest way to learn a language is",
    "def add(a, b):\n    return",
    "Paris, Berlin, Rome,",
    "Où est la gare? 東京",
)

# KerasHub's tokenizations disagree on this text, so a model that is given the wrong ids shows it.
DISPUTED = "open('data.csv')\n\nBye ......."

# Ordinary text, on which a model's distributions are like those that it gives in use.
PASSAGE = (
    "The ferry leaves the north pier at seven, unless the fog is too thick to sail. On most days "
    "it carries about forty people, a few bicycles and the island's mail. The crossing takes 55 "
    "minutes. In winter, when storms close the strait for days, the shop on the island runs out "
    "of bread first, and then of milk and coffee.\n\nQ: How long does the crossing take?\n"
    "A: A little under an hour.\n\ndef minutes_late(planned, actual):\n    return max(0, actual - "
    "planned) // 60\n\nThe council has talked of a bridge since 1974, but each study found that it "
    "would cost more than a century of ferries. Many of the islanders are glad of that. Le "
    "bateau part à sept heures, et il revient le soir."
)

# How many of a user's texts are checked, and how much of each.
_SAMPLED_TEXTS = 16
_SAMPLED_CHARACTERS = 1000

# Hard texts that suit any tokenizer, whatever its added tokens.
_FIXED_TEXTS = (
    *("", "a", "Hello, world!", " leading", "trailing ", "Hi.\n\nBye", "open('data.txt')"),
    # Contractions and quotes.
    *("I'm sure they'll say it's what we've done, isn't it? You'd know you're right.", "DON'T"),
    *("it  's", "it 's", "'s's'll've", "''s", "x.'s", "'", "'l", "'r'e", "rock 'n' roll", "it’s"),
    *("'ſ 'K", "1's", "\n's", "'sa", "IT'S WE'LL"),
    # Digits.
    *("1234567", "3.14159 1,000,000 2026-01-31", "a1b22c333d4444", " 12 345", "٣٤٥ ½ Ⅷ ²³ １２"),
    *("a  1", "\n\n2", "a ½"),
    # Scripts.
    *("你好，世界。今天天气很好！", "こんにちは、世界。ｶﾀｶﾅ", "안녕하세요 세계", "Привет, мир!"),
    *("مرحبا بالعالم", "שלום עולם", "नमस्ते दुनिया १२३", "สวัสดีชาวโลก", "Γειά σου ΟΔΟΣ ς"),
    *("café naïve Ångström", "cafe\u0301 A\u030a \u1100\u1161\u11a8", "İstanbul ıI ǅ ß ﬁ"),
    *("Tiếng Việt", "a\u0323\u0307 a\u0307\u0323", "\u0301", "𝒳𝒴 𠀀𠀁", "camelCaseHTTPServer"),
    # Emoji.
    *("😀", "🤦🏽‍♂️ 👨‍👩‍👧‍👦", "🇯🇵🇧🇷", "ok👍👍 ❤️", "你好 café 🤦"),
    # Controls, and characters that tokenizers use as markers.
    *("a\x00b", "\x00", "\x01\x04\x1b[0m\x7f", "a\x04b", "\x1c\x1d\x1e\x1f", "\ufeffBOM", "\ufffd"),
    *("a\u200bb\u200dc\xadd", "\ue000 \uffff \U0010ffff \U00040000", "!\v", " \v\va", "६", "5६ ६"),
    *("ĴA", "Ĵ ĴB", "Ġthe Ċ", "▁a ▁", "##ing </w>", "ÿ", "[MASK] <s></s> <unk> <0x41>"),
    # Ties between Unigram paths, and WordPiece's limit on a word.
    *("wait....... 0000000 ======= zzzzzzz ------- !!!!!!!", "x" * 100, "x" * 101, "é" * 60),
    # Code and markup.
    "def f(x):\n\tif x:\n\t\treturn {'a': [1, 2]}  # note\n\n\nclass A:\n    pass\n",
    '<a href="https://example.com/?q=1&r=2">x</a>\r\n\r\n',
    *("a -- b ... !!! ?!\n\n", "\\n \\0 $1 %s", "-" * 200, "a/b//c/\n/d"),
    # KerasHub looks for its pattern as a literal string, so this one text is split.
    "see (?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|\\p{N}{1,3}| "
    "?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+...",
)
_WHITE_SPACE = (
    *(" ", "  ", "     ", "\t", "\t\t", "\n", "\n\n", "\n\n\n", "\r\n", "\r\n\r\n", " \n", "\n "),
    *("\n\n  ", " \t ", "\f", "\x85", "\xa0", "\xa0\xa0", " \xa0 ", "\u2003", "\u2028", "\u3000"),
    " \xa0\u2009\u202f\u3000",
)


def sample_texts() -> list[str]:
    """Returns short texts, which any model takes quickly."""
    return [text for text in (*PROMPTS, *_FIXED_TEXTS) if text.strip()]


def sample_of(corpus: Sequence[str]) -> list[str]:
    """Returns a seeded few of a user's texts, and none that the fixed checks have already."""
    fixed = {*PROMPTS, *_FIXED_TEXTS, DISPUTED}
    starts = dict.fromkeys(text[:_SAMPLED_CHARACTERS] for text in corpus)
    texts = [text for text in starts if text.strip() and text not in fixed]
    return random.Random(0).sample(texts, min(len(texts), _SAMPLED_TEXTS))


def long_text(tokens: int, count: Callable[[str], int], words: Sequence[str]) -> str:
    """Returns a seeded jumble of `words` that has nearly `tokens` tokens, as `count` finds."""
    text = " ".join(random.Random(tokens).choices(words, k=tokens))
    size = bisect_right(range(len(text) + 1), tokens, key=lambda end: count(text[:end]))
    return text[: size - 1]


def hard_texts(special_tokens: Iterable[str], other_added_tokens: Sequence[str] = ()) -> list[str]:
    """Returns distinct hard texts for a tokenizer that has these added tokens."""
    texts = [*PROMPTS, *_FIXED_TEXTS]
    # Each run of white space stands alone, first, last, and between letters.
    for space, before, after in product(_WHITE_SPACE, ("", "a"), ("", "b")):
        texts.append(before + space + after)
    # A few special tokens stand in several contexts, and are then nearly spelled.
    tokens = sorted(special_tokens)
    for token in tokens[:2] + tokens[-1:]:
        texts += [token * 2, f"a{token}b", f"a {token} b", f"a\n\n{token}  b", f"{token}'s"]
        texts += [token[:-1], token.upper(), token[:2] + token]
    texts.append("".join(tokens[:300]))
    for token in (*other_added_tokens[:4], *other_added_tokens[-4:]):
        texts.append(f"{token}a {token} b")
    texts += tokens[:20]
    # These are a long word, long white space, many words, and a long text.
    texts += ["ab" * 150, " " * 300, "1 " * 1100, " ".join(_FIXED_TEXTS[2:30]) * 150]
    return list(dict.fromkeys(texts))
