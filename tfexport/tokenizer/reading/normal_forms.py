"""Learns Unicode's normal forms as an engine knows them, by calling the engine."""

import unicodedata
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal

from tokenizers import normalizers

from tfexport.tokenizer.description import MapCharacters, Normalize
from tfexport.tokenizer.reading.character_classes import Transform, changed_characters

Engine = Literal["rust", "python", "icu"]

# In the canonical order, this combining mark sorts after every other.
_LAST_MARK = "\u0345"


def normalizer_of(engine: Engine, form: str) -> Transform:
    """Returns the engine's function for a normal form such as "NFC"."""
    if engine == "rust":
        return getattr(normalizers, form)().normalize_str
    if engine == "python":
        return lambda text: unicodedata.normalize(form, text)  # type: ignore[arg-type]

    import tensorflow as tf
    import tensorflow_text as tf_text

    def in_icu(text: str) -> str:
        with tf.init_scope():
            if form == "NFKC_Casefold":
                return tf_text.case_fold_utf8(text).numpy().decode()
            return tf_text.normalize_utf8(text, form).numpy().decode()

    return in_icu


def character_map(transform: Transform) -> MapCharacters:
    """Returns the step for a transform that takes no notice of a character's neighbours."""
    return MapCharacters(tuple((ord(old), new) for old, new in changed_characters(transform)))


@cache
def _decompositions(engine: Engine, form: str) -> dict[str, str]:
    return dict(changed_characters(normalizer_of(engine, form)))


@cache
def _mark_ranks(engine: Engine) -> tuple[tuple[int, int], ...]:
    """Returns each combining mark's code point, with its place in the canonical order, from 1."""
    nfd = normalizer_of(engine, "NFD")
    decompositions = _decompositions(engine, "NFD")
    # A character is a mark if NFD moves it in front of the last mark.
    changed = changed_characters(nfd, before=_LAST_MARK)
    moved = "".join(character for character, _ in changed if character not in decompositions)
    marks = nfd(moved + _LAST_MARK)
    # Marks of one class keep their order, whichever comes first.
    starts_class = (nfd(later + earlier) != later + earlier for earlier, later in pairwise(marks))
    return tuple(zip(map(ord, marks), accumulate(starts_class, initial=1), strict=True))


@cache
def normal_form(engine: Engine, form: str) -> Normalize:
    """Returns the step that gives the engine's "NFC", "NFD", "NFKC" or "NFKD"."""
    decompositions = _decompositions(engine, form.replace("C", "D"))
    composites = None
    if "C" in form:
        normalize = normalizer_of(engine, form)
        composites = tuple(ord(c) for c in decompositions if normalize(c) == c)
    by_code_point = tuple((ord(old), new) for old, new in decompositions.items())
    return Normalize(by_code_point, _mark_ranks(engine), composites)
