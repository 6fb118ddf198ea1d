"""Says which special tokens go round a text or a pair, and how it is truncated and padded."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

if TYPE_CHECKING:
    import tensorflow as tf

# In a template, these ids stand where the first and the second text go.
FIRST, SECOND = -1, -2
# The sequence length of a template that sets none.
DEFAULT_LENGTH = 1024


class Slot(NamedTuple):
    """Stands for one special token or one whole text in a template."""

    # A token's id, `FIRST` or `SECOND`.
    id: int
    # The segment id, or token type, of the tokens in this slot.
    segment: int = 0


def slots(ids: Iterable[int], segment: int = 0) -> tuple[Slot, ...]:
    """Returns a slot for each id, all with one segment id."""
    return tuple(Slot(int(id_), segment) for id_ in ids)


def unchanged(texts: "tf.Tensor") -> "tf.Tensor":
    """Returns `texts` as they are. This is the default of `InputTemplate.prepare`."""
    return texts


@dataclass(frozen=True)
class InputTemplate:
    """Says how the tokens of a text or a pair become a model's input."""

    # The slots for one text.
    single: tuple[Slot, ...] = (Slot(FIRST),)
    # The slots for a pair of texts, or none if the model takes no pairs.
    pair: tuple[Slot, ...] = ()
    # The most tokens in a row, special tokens included.
    length: int = DEFAULT_LENGTH
    # How a pair is truncated. The first two rules are KerasHub's, and the last is Transformers'.
    truncation: Literal["round_robin", "waterfall", "longest_first"] = "longest_first"
    truncation_side: str = "right"
    # Whether a truncated text still ends in the suffix.
    keeps_suffix: bool = True
    padding_side: str = "right"
    pad_id: int = 0
    # Whether the padding id is masked even inside a text, as KerasHub does.
    masks_pad_id: bool = False
    # The segment id of padding, or None if `preprocess` gives no `segment_ids` from the slots.
    pad_segment: int | None = None
    # `preprocess` gives `token_ids` and `padding_mask` under each of these prefixes.
    feature_prefixes: tuple[str, ...] = ("",)
    # Features that are the same array for every text.
    constants: Mapping[str, Any] = field(default_factory=dict, compare=False)
    # This function changes the texts, `[rows]`, before they are tokenized.
    prepare: Callable[["tf.Tensor"], "tf.Tensor"] = field(default=unchanged, compare=False)

    def stored(self) -> dict[str, Any] | None:
        """Returns as JSON how one text is framed, or None if that takes code or constants."""
        if self.constants or self.prepare is not unchanged:
            return None
        left_out = ("pair", "truncation", "constants", "prepare")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Returns the template that `stored` wrote as JSON."""
        tuples = {
            "single": tuple(Slot(*slot) for slot in stored["single"]),
            "feature_prefixes": tuple(stored["feature_prefixes"]),
        }
        return cls(**{**stored, **tuples})

    @property
    def prefix(self) -> list[int]:
        """Returns the ids that go before a single text."""
        ids = [slot.id for slot in self.single]
        return ids[: ids.index(FIRST)]

    @property
    def suffix(self) -> list[int]:
        """Returns the ids that go after a single text."""
        return [slot.id for slot in self.single[len(self.prefix) + 1 :]]

    @property
    def masked_id(self) -> int:
        """Returns the id that no token attends to, or -1."""
        return self.pad_id if self.masks_pad_id else -1

    @property
    def adds_tokens(self) -> bool:
        return len(self.single) > 1

    def room(self, texts: int = 1) -> int:
        """Returns how many tokens one text may keep, or a pair in all if `texts` is 2."""
        if not self.keeps_suffix:
            return self.length - len(self.prefix)
        special_tokens = len(self.single if texts == 1 else self.pair) - texts
        return self.length - special_tokens
