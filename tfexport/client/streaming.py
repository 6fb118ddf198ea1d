"""A completion in stretches, each a request of its own that sends all the ids so far.

TF-Serving cannot stream or be told to stop. A row's tokens depend only on its ids, its options and
its seed, so the stretches add up to the whole reply, and any replica can take the next one.
"""

import codecs
import random
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self

from tfexport.client import arguments
from tfexport.client.chat import turn_stops
from tfexport.client.results import Generation, token_ids_of
from tfexport.client.sender import Sender
from tfexport.client.spelling import Speller
from tfexport.format.manifest import Manifest
from tfexport.format.options import INT32_MAX
from tfexport.format.signatures import DEFAULT_MAX_NEW_TOKENS

# "live" is for a reader, "coarse" for a caller who only may hang up, and "doubling" for an export
# that starts over at each stretch.
Pace = Literal["live", "coarse", "doubling"]
_STRETCH_SECONDS = {"live": 0.3, "coarse": 1.2}
_FEWEST_TOKENS, _MOST_TOKENS = 4, 256
# What a CPU gets through in about a second, as parameters times new tokens, and tokens of a prompt.
_FIRST_WORK, _PROMPT_STRETCH = 2**31, 512


class Piece(str):
    """New text. `finish_reason` is None until the last piece, which may be empty."""

    token_ids: list[int]
    prompt_length: int
    finish_reason: str | None

    @classmethod
    def of(cls, text: str, ids: list[int], prompt_length: int, reason: str | None = None) -> Self:
        piece = cls(text)
        piece.token_ids, piece.prompt_length, piece.finish_reason = ids, prompt_length, reason
        return piece


class Streamer:
    """For one version of a model. Threads may share it."""

    def __init__(self, sender: Sender, manifest: Manifest) -> None:
        if not manifest.model:
            raise sender.lacking("generate")
        self._sender, self._manifest, self._model = sender.strict, manifest, manifest.model
        self._resumes = bool(manifest.graph and manifest.graph.prefix_cache)
        self.speller = Speller(sender, manifest)

    def prompt_ids(self, text: str | bytes) -> list[int]:
        """Those that `generate` starts from."""
        (ids,) = self._sender.each(token_ids_of, "tokenize", [text])
        ids = self._model.prompt_prefix + ids + self._model.prompt_suffix
        start = self._model.empty_prompt_id
        return ids or ([] if start is None else [start])

    def reply(self, prompt: list[int], given: Mapping[str, Any], pace: Pace) -> Iterator[Piece]:
        """Yields the `pieces` of a chat's reply, which is a text of its own and one turn long."""
        options, ids, text, sent = dict(given), list[int](), "", 0
        (stops,) = arguments.stop_lists(options.pop("stop", ""), options.pop("stop_strings", []), 1)
        options["stop_strings"] = stops + turn_stops(self._manifest)
        for piece in self.pieces(prompt, options, pace):
            # Only the spaces before the first word can change.
            if not text.strip(" "):
                ids, text = ids + piece.token_ids, text + piece
                reply = self.speller.as_reply(text, ids)
                piece = Piece.of(reply[sent:], piece.token_ids, len(prompt), piece.finish_reason)
                sent = len(reply)
            yield piece

    def pieces(self, prompt: list[int], given: Mapping[str, Any], pace: Pace) -> Iterator[Piece]:
        """One for each request, so some are empty."""
        options = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, "seed": -1, **given}
        (stops,) = arguments.stop_lists(options.pop("stop", ""), options.pop("stop_strings", []), 1)
        options = {k: x for k, (x,) in arguments.per_row("generate_ids", options, 1).items()}
        left, size = options.pop("max_new_tokens"), len(prompt)
        if options["seed"] < 0:
            options["seed"] = random.randint(0, INT32_MAX)
        room, most = (
            self._model.context_window - size,
            self._manifest.limits.new_token_limit,
        )
        # A decoder that has an encoder cannot be given its own tokens back, and a clean-up of
        # spaces changes text that has gone out.
        is_seq2seq = self._model.is_seq2seq
        # A request that the export refuses goes whole too, for its message.
        if is_seq2seq or self._model.cleans_spaces or room < 0 or min(left, room) > most:
            made = self._generate(prompt, left, stops, options)
            yield Piece.of(made.completion, made.token_ids, size, made.finish_reason)
            return
        pace = pace if self._resumes else "doubling"
        stretches = range(_PROMPT_STRETCH, size - _PROMPT_STRETCH // 2, _PROMPT_STRETCH)
        for end in stretches if self._resumes else ():
            self._generate(prompt[:end], 1, [], options)
            yield Piece.of("", [], size)

        ids, held = list(prompt), _HeldBack(stops)
        count = min(max(_FIRST_WORK // self._model.parameters, 1), 16) if pace == "coarse" else 1
        has_stops = len(stops) < 2 or "generate_ids_until" in self._manifest.signatures
        while True:
            # The graph can find a stop string only if none has begun in an earlier stretch.
            is_clear, count, start = has_stops and held.is_empty, min(count, left), time.monotonic()
            made = self._generate(ids, count, stops if is_clear else [], options)
            ids, left = ids + made.token_ids, left - count
            is_last = made.finish_reason == "stop" or len(made.token_ids) < count or not left
            if is_last and is_clear:
                yield Piece.of(made.completion, made.token_ids, size, made.finish_reason)
                return
            count = _next_count(count, time.monotonic() - start, pace)
            visible = self.speller.visible(ids, len(ids) - len(made.token_ids))
            has_stopped = held.add(made.token_ids, self.speller.spell(made.token_ids), visible)
            reason = "stop" if has_stopped else made.finish_reason if is_last else None
            yield Piece.of(*held.release(everything=bool(reason)), size, reason)
            if reason:
                return

    def _generate(self, ids: list[int], count: int, stops: list[Any], options: Any) -> Generation:
        until = len(stops) > 1
        given = options | {"max_new_tokens": count, "stop": [stops] if until else stops or [""]}
        signature = "generate_ids_until" if until else "generate_ids"
        return self._sender.each(Generation.of, signature, [ids], **given)[0]


def _next_count(count: int, seconds: float, pace: Pace) -> int:
    if pace == "doubling":
        return min(max(2 * count, 2 * _FEWEST_TOKENS), _MOST_TOKENS)
    # Guessing makes some stretches far quicker than the next will be.
    fitting = min(int(count * _STRETCH_SECONDS[pace] / max(seconds, 1e-6)), 2 * count + 8)
    return min(max(fitting, _FEWEST_TOKENS), _MOST_TOKENS)


class _Token(NamedTuple):
    id: int
    # Its bytes where stop strings are looked for, and those in the text, which skips special ones.
    spelled: bytes
    visible: bytes


class _HeldBack:
    """The tokens that may yet turn out to begin a stop string, or that end inside a character."""

    def __init__(self, stops: list[Any]) -> None:
        self._stops = [x.encode(errors="surrogatepass") if isinstance(x, str) else x for x in stops]
        self._tokens: list[_Token] = []

    @property
    def is_empty(self) -> bool:
        return not self._tokens

    @property
    def _data(self) -> bytes:
        return b"".join(token.spelled for token in self._tokens)

    def add(self, ids: list[int], spelled: list[bytes], visible: list[bytes]) -> bool:
        """Whether a stop string came, in which case all from its start on is dropped."""
        data = self._data
        for token in map(_Token, ids, spelled, visible):
            self._tokens.append(token)
            data += token.spelled
            if found := [at for stop in self._stops if (at := data.find(stop)) >= 0]:
                self._drop_last(len(data) - min(found))
                return True
        return False

    def _drop_last(self, size: int) -> None:
        while self._tokens and len(self._tokens[-1].spelled) <= size:
            size -= len(self._tokens.pop().spelled)
        if size:
            id_, spelled, visible = self._tokens.pop()
            self._tokens.append(_Token(id_, spelled[:-size], visible[:-size]))

    def release(self, everything: bool) -> tuple[str, list[int]]:
        """Returns the text and the ids of the tokens that no later one can change."""
        data, reach = self._data, max(map(len, self._stops), default=0)
        starts = () if everything else range(max(len(data) - reach, 0), len(data))
        begun = (at for at in starts if any(x.startswith(data[at:]) for x in self._stops))
        safe, count = next(begun, len(data)), len(self._tokens)
        while True:
            gone = self._tokens[:count]
            shown = b"".join(token.visible for token in gone)
            text, used = codecs.utf_8_decode(shown, "replace", everything)
            if used == len(shown) and sum(len(token.spelled) for token in gone) <= safe:
                del self._tokens[:count]
                return text, [token.id for token in gone]
            count -= 1
