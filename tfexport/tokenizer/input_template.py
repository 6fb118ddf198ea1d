"""The special tokens that go round a text or a pair, and how it is cut and padded."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

# In a template, these stand where the texts go.
FIRST, SECOND = -1, -2
DEFAULT_LENGTH = 1024


class Slot(NamedTuple):
    # A token's id, `FIRST` or `SECOND`.
    id: int
    segment: int = 0


def slots(ids: Iterable[int], segment: int = 0) -> tuple[Slot, ...]:
    return tuple(Slot(int(id_), segment) for id_ in ids)


def unchanged(texts: Any) -> Any:
    return texts


@dataclass(frozen=True)
class InputTemplate:
    single: tuple[Slot, ...] = (Slot(FIRST),)
    pair: tuple[Slot, ...] = ()
    length: int = DEFAULT_LENGTH
    # Which text of a pair gives way: KerasHub's two rules, and Transformers'.
    truncation: Literal["round_robin", "waterfall", "longest_first"] = "longest_first"
    truncation_side: str = "right"
    # Whether a text that is cut still ends in the suffix.
    keeps_suffix: bool = True
    padding_side: str = "right"
    pad_id: int = 0
    # KerasHub takes the padding id for padding even inside a text.
    masks_pad_id: bool = False
    # The segment of padding, where `preprocess` gives `segment_ids` from the slots.
    pad_segment: int | None = None
    # `preprocess` gives `token_ids` and `padding_mask` under each of these prefixes.
    feature_prefixes: tuple[str, ...] = ("",)
    # Features that are the same array for every text.
    constants: Mapping[str, Any] = field(default_factory=dict, compare=False)
    # What is done to a tensor of texts before it is tokenized.
    prepare: Callable[[Any], Any] = field(default=unchanged, compare=False)

    def stored(self) -> dict[str, Any] | None:
        """Returns as JSON how one text is framed, or None if that takes code or constants."""
        if self.constants or self.prepare is not unchanged:
            return None
        left_out = ("pair", "truncation", "constants", "prepare")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        lists = {
            "single": tuple(Slot(*slot) for slot in stored["single"]),
            "feature_prefixes": tuple(stored["feature_prefixes"]),
        }
        return cls(**{**stored, **lists})

    @property
    def prefix(self) -> list[int]:
        ids = [slot.id for slot in self.single]
        return ids[: ids.index(FIRST)]

    @property
    def suffix(self) -> list[int]:
        return [slot.id for slot in self.single[len(self.prefix) + 1 :]]

    @property
    def masked_id(self) -> int:
        """The id that no token attends to, or -1."""
        return self.pad_id if self.masks_pad_id else -1

    @property
    def adds_tokens(self) -> bool:
        return len(self.single) > 1

    def room(self, texts: int = 1) -> int:
        """How many tokens one text, or a pair, may keep."""
        if not self.keeps_suffix:
            return self.length - len(self.prefix)
        return self.length - len(self.single if texts == 1 else self.pair) + texts
