"""The most frequent keys of a stream, in bounded memory."""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Example = TypeVar("Example")


@dataclass(slots=True)
class Tally(Generic[Example]):
    """The key occurred from `count` to `count + missed` times."""

    example: Example
    missed: int
    count: int = 1


class Frequent(Generic[Key, Example]):
    """Space-Saving (Metwally et al.), evicting in batches.

    Counts are exact until there are twice `capacity` distinct keys. After that, a key that makes
    up more than 1 / `capacity` of the stream is still sure to be held.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.tallies: dict[Key, Tally[Example]] = {}
        # No key that is not held has occurred more often than this.
        self._floor = 0

    def count_again(self, key: Key) -> bool:
        """False if the key is not held, and needs `insert`."""
        if tally := self.tallies.get(key):
            tally.count += 1
        return tally is not None

    def insert(self, key: Key, example: Example) -> None:
        if len(self.tallies) >= 2 * self._capacity:
            most = sorted(tally.count + tally.missed for tally in self.tallies.values())
            self._floor = most[-self._capacity]
            self.tallies = {
                k: t for k, t in self.tallies.items() if t.count + t.missed > self._floor
            }
        self.tallies[key] = Tally(example, self._floor)

    def top(self, count: int) -> list[tuple[Key, Tally[Example]]]:
        return heapq.nlargest(count, self.tallies.items(), key=lambda item: item[1].count)
