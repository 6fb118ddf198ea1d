"""Counts the most frequent keys of a stream, in bounded memory."""

import heapq
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)
Example = TypeVar("Example")


@dataclass(slots=True)
class Tally(Generic[Example]):
    """Counts one key, which occurred from `count` to `count + missed` times."""

    example: Example
    # How often the key may have occurred while it was not held.
    missed: int
    count: int = 1


class Frequent(Generic[Key, Example]):
    """Implements Space-Saving (Metwally et al.), evicting in batches.

    Counts are exact until there are twice `capacity` distinct keys. After that, a key that makes up
    more than 1 / `capacity` of the stream is still sure to be held.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.tallies: dict[Key, Tally[Example]] = {}
        # No key that is not held has occurred more often than this.
        self._floor = 0

    def count_again(self, key: Key) -> bool:
        """Counts `key` if it is held. Returns False if it is not, and so needs `insert`."""
        if tally := self.tallies.get(key):
            tally.count += 1
        return tally is not None

    def insert(self, key: Key, example: Example) -> None:
        """Starts to count `key`. If the table is full, its rarer half is evicted first."""
        if len(self.tallies) >= 2 * self._capacity:
            upper_bounds = sorted(tally.count + tally.missed for tally in self.tallies.values())
            self._floor = upper_bounds[-self._capacity]
            self.tallies = {
                held: tally
                for held, tally in self.tallies.items()
                if tally.count + tally.missed > self._floor
            }
        self.tallies[key] = Tally(example, self._floor)

    def top(self, count: int) -> list[tuple[Key, Tally[Example]]]:
        """Returns the `count` most frequent keys with their tallies, the most frequent first."""
        return heapq.nlargest(count, self.tallies.items(), key=lambda item: item[1].count)
