"""Unicode's normal forms as an engine knows them, learnt by calling it."""

import unicodedata
from functools import cache
from itertools import accumulate, pairwise
from typing import Literal

from tokenizers import normalizers

from tfexport.tokenizer.description import MapCharacters, Normalize
from tfexport.tokenizer.reading.classes import Transform, changes

Engine = Literal["rust", "python", "icu"]

# The mark that sorts after every other.
_LAST_MARK = "\u0345"


def transform(engine: Engine, form: str) -> Transform:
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


def mapping(each: Transform) -> MapCharacters:
    """A transform that takes no notice of a character's neighbours."""
    return MapCharacters(tuple((ord(old), new) for old, new in changes(each)))


@cache
def _decompositions(engine: Engine, form: str) -> dict[str, str]:
    return dict(changes(transform(engine, form)))


@cache
def _ranks(engine: Engine) -> tuple[tuple[int, int], ...]:
    order, decomposes = transform(engine, "NFD"), _decompositions(engine, "NFD")
    moved = (mark for mark, _ in changes(order, _LAST_MARK) if mark not in decomposes)
    marks = order("".join(moved) + _LAST_MARK)
    # Marks of one class keep their order, whichever comes first.
    rises = (order(later + earlier) != later + earlier for earlier, later in pairwise(marks))
    return tuple(zip(map(ord, marks), accumulate(rises, initial=1), strict=True))


@cache
def normal_form(engine: Engine, form: str) -> Normalize:
    parts, normalize = _decompositions(engine, form.replace("C", "D")), transform(engine, form)
    composites = tuple(ord(c) for c in parts if normalize(c) == c) if "C" in form else None
    return Normalize(tuple((ord(c), new) for c, new in parts.items()), _ranks(engine), composites)
