"""Streams a completion in chunks, each a request of its own that sends all the ids so far.

TF-Serving cannot stream or be told to stop. A row's tokens depend only on its ids, its options and
its seed, so the chunks add up to the whole reply, and any replica can take the next one.
"""

import codecs
import random
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Self

from tfexport.client import arguments, constrained, generation
from tfexport.client.chat import end_of_turn_stops
from tfexport.client.constrained import ConstrainedRow
from tfexport.client.generation import RowOptions
from tfexport.client.grammars import GrammarTokenizer, pop_grammar
from tfexport.client.results import Generation, token_ids_of
from tfexport.client.sender import Sender
from tfexport.client.token_decoder import TokenDecoder
from tfexport.errors import InputError
from tfexport.format.manifest import Manifest
from tfexport.format.options import INT32_MAX
from tfexport.format.signatures import DEFAULT_MAX_NEW_TOKENS

# How chunks are sized. "live" is for a person who reads along, and "coarse" for a caller who needs
# chunks only to be able to hang up. "doubling" is for an export with no prefix cache, which reads
# all the ids again for each chunk.
Pace = Literal["live", "coarse", "doubling"]
# The time that one chunk should take.
_CHUNK_SECONDS = {"live": 0.3, "coarse": 1.2}
_MIN_CHUNK_TOKENS = 4
_MAX_CHUNK_TOKENS = 256
_MAX_FIRST_CHUNK_TOKENS = 16
# A chunk has at most twice the tokens of the last one, and this many more.
_CHUNK_GROWTH_TOKENS = 8
# What a CPU decodes in about a second, as parameters times new tokens.
_DECODE_WORK_PER_SECOND = 2**31
# The tokens of a prompt that a CPU reads in about a second.
_PREFILL_CHUNK_TOKENS = 512


class Piece(str):
    """This is the new text of a stream.

    `finish_reason` is None until the last piece, which may be empty.
    """

    token_ids: list[int]
    prompt_length: int
    finish_reason: str | None
    truncated: bool = False

    @classmethod
    def of(cls, text: str, ids: list[int], prompt_length: int, reason: str | None = None) -> Self:
        piece = cls(text)
        piece.token_ids = ids
        piece.prompt_length = prompt_length
        piece.finish_reason = reason
        return piece


class Streamer:
    """This streams the completions of one version of a model. Threads may share it."""

    def __init__(self, sender: Sender, manifest: Manifest) -> None:
        if not manifest.model:
            raise sender.missing_signature_error("generate")
        self._sender = sender.strict
        self._manifest = manifest
        self._model = manifest.model
        self._has_prefix_cache = bool(manifest.graph and manifest.graph.prefix_cache)
        self._is_open = "complete_ids" in manifest.signatures
        self.token_decoder = TokenDecoder(sender, manifest)
        self._grammar_tokenizer: GrammarTokenizer | None = None
        self._lock = threading.Lock()

    def prompt_ids(self, text: str | bytes) -> list[int]:
        """Returns the ids that `generate` starts from for this text."""
        (ids,) = self._sender.each(token_ids_of, "tokenize", [text])
        ids = self._model.prompt_prefix + ids + self._model.prompt_suffix
        if not ids and self._model.empty_prompt_id is not None:
            return [self._model.empty_prompt_id]
        return ids

    def pieces_of_text(
        self, text: str | bytes, options: Mapping[str, Any], pace: Pace
    ) -> Iterator[Piece]:
        """Returns the `pieces` of a text's completion. Only the export can cut a text to fit."""
        if not options.get("truncation") or generation.has_constraint(options):
            return self.pieces(self.prompt_ids(text), options, pace)
        by_row = generation.options_by_row(options, 1)
        signatures = self._manifest.signatures
        (whole,) = generation.send(self._sender, signatures, "generate", [text], by_row)
        piece = Piece.of(
            whole.completion, whole.token_ids, whole.prompt_length, whole.finish_reason
        )
        piece.truncated = whole.truncated
        return iter([piece])

    def reply(
        self, prompt: list[int], options: Mapping[str, Any], pace: Pace, continues: bool = False
    ) -> Iterator[Piece]:
        """Yields the `pieces` of a chat's reply, which is one turn long.

        It is a text of its own, with no leading space, unless it `continues` the last message.
        """
        options = dict(options)
        if generation.has_constraint(options):
            yield from self.pieces(prompt, options, pace)
            return
        (stops,) = arguments.stop_lists(options.pop("stop", ""), options.pop("stop_strings", []), 1)
        options["stop_strings"] = stops + end_of_turn_stops(self._manifest)
        ids: list[int] = []
        text = ""
        num_sent = 0
        for piece in self.pieces(prompt, options, pace):
            # Only the spaces before the first word can change.
            if not (continues or text.strip(" ")):
                ids += piece.token_ids
                text += piece
                reply = self.token_decoder.as_reply(text, ids)
                piece = Piece.of(
                    reply[num_sent:], piece.token_ids, len(prompt), piece.finish_reason
                )
                num_sent = len(reply)
            yield piece

    def pieces(self, prompt: list[int], options: Mapping[str, Any], pace: Pace) -> Iterator[Piece]:
        """Yields a completion as one piece for each request, so some pieces are empty."""
        options = dict(options)
        grammar = pop_grammar(options)
        (sampling,) = generation.options_by_row(options, 1)
        if grammar:
            yield from self._constrained(self.constrained_row(prompt, sampling, grammar))
            return
        max_new_tokens = sampling.get("max_new_tokens")
        if max_new_tokens is None:
            max_new_tokens = self._model.max_new_tokens if self._is_open else DEFAULT_MAX_NEW_TOKENS
        if self._needs_one_request(len(prompt), max_new_tokens, sampling):
            whole = self._send(prompt, sampling)
            yield Piece.of(whole.completion, whole.token_ids, len(prompt), whole.finish_reason)
            return
        if sampling.get("seed") is None or sampling["seed"] < 0:
            # All chunks must have the same seed.
            sampling["seed"] = random.randint(0, INT32_MAX)
        if self._has_prefix_cache:
            yield from self._prefill(prompt, sampling)
        else:
            pace = "doubling"
        if self._is_open:
            sampling.setdefault("completion_start", len(prompt))
        yield from self._decode(prompt, max_new_tokens, sampling["stop"], sampling, pace)

    def constrained_row(
        self, prompt: list[int], options: RowOptions, grammar: str
    ) -> ConstrainedRow:
        """Starts a completion under a grammar. The first one reads the export's vocabulary."""
        what = "A schema, a regex or a list of choices"
        if not self._is_open:
            raise generation.needs_open_form(what, "complete_ids")
        if self._model.is_seq2seq or not self._model.end_ids:
            raise InputError(f"{what} needs a causal language model that has an end token.")
        with self._lock:
            if self._grammar_tokenizer is None:
                tokenizer = GrammarTokenizer(self._sender, self._manifest, self.token_decoder)
                self._grammar_tokenizer = tokenizer
        return ConstrainedRow(self._grammar_tokenizer, grammar, self._manifest, prompt, options)

    def _constrained(self, row: ConstrainedRow) -> Iterator[Piece]:
        """Yields a piece before each step of `row`, and its last one."""
        buffer = _StopBuffer([])
        num_added = 0
        for step, _ in enumerate(constrained.steps(self._sender.lenient, [row])):
            if row.error:
                raise row.error
            # Forced tokens wait for the first step, so that a refused request has sent nothing.
            if step or row.finish_reason:
                new_ids, num_added = row.ids[num_added:], len(row.ids)
                spelled = self.token_decoder.bytes_of(new_ids)
                buffer.add(new_ids, spelled, spelled)
                text, ids = buffer.release(everything=bool(row.finish_reason))
                yield Piece.of(text, ids, len(row.prompt), row.finish_reason)

    def _needs_one_request(
        self, prompt_length: int, max_new_tokens: int, options: RowOptions
    ) -> bool:
        """Tells whether a completion cannot be made in chunks."""
        # Each of these looks at the completion as a whole.
        effective = self._model.generation_defaults | options
        if (effective.get("num_beams") or 1) > 1 or any(
            effective.get(name) is not None for name in ("forced_eos_token_id", "max_length")
        ):
            return True
        # A decoder that has an encoder cannot be given its own tokens back, and a clean-up of
        # spaces changes text that has gone out.
        if self._model.is_seq2seq or self._model.cleans_spaces:
            return True
        # A request that the export refuses goes whole too, for its message.
        room = self._model.context_window - prompt_length
        return room < 0 or min(max_new_tokens, room) > self._manifest.limits.new_token_limit

    def _prefill(self, prompt: list[int], sampling: dict[str, Any]) -> Iterator[Piece]:
        """Fills the server's prefix cache from a long prompt, with an empty piece a chunk."""
        step = _PREFILL_CHUNK_TOKENS
        for end in range(step, len(prompt) - step // 2, step):
            self._generate(prompt[:end], 1, [], sampling)
            yield Piece.of("", [], len(prompt))

    def _decode(
        self,
        prompt: list[int],
        max_new_tokens: int,
        stops: list[str | bytes],
        sampling: dict[str, Any],
        pace: Pace,
    ) -> Iterator[Piece]:
        """Generates chunk after chunk, and yields the text that each one makes final."""
        ids = list(prompt)
        prompt_length = len(prompt)
        remaining = max_new_tokens
        buffer = _StopBuffer(stops)
        chunk_size = _first_chunk_size(self._model.parameters, pace)
        has_until = "generate_ids_until" in self._manifest.signatures
        export_takes_stops = len(stops) < 2 or self._is_open or has_until
        while True:
            # The graph can find a stop string only if none has begun in an earlier chunk.
            graph_finds_stops = export_takes_stops and buffer.is_empty
            chunk_size = min(chunk_size, remaining)
            started = time.monotonic()
            chunk = self._generate(ids, chunk_size, stops if graph_finds_stops else [], sampling)
            new_ids = chunk.token_ids
            ids = ids + new_ids
            remaining -= chunk_size
            is_last = chunk.finish_reason == "stop" or len(new_ids) < chunk_size or not remaining
            if is_last and graph_finds_stops:
                yield Piece.of(chunk.completion, new_ids, prompt_length, chunk.finish_reason)
                return
            chunk_size = _next_chunk_size(chunk_size, time.monotonic() - started, pace)
            visible = self.token_decoder.visible(ids, len(ids) - len(new_ids))
            finish_reason = chunk.finish_reason if is_last else None
            if buffer.add(new_ids, self.token_decoder.bytes_of(new_ids), visible):
                finish_reason = "stop"
            text, released_ids = buffer.release(everything=bool(finish_reason))
            yield Piece.of(text, released_ids, prompt_length, finish_reason)
            if finish_reason:
                return

    def _generate(
        self,
        ids: list[int],
        max_new_tokens: int,
        stops: list[str | bytes],
        sampling: dict[str, Any],
    ) -> Generation:
        """Asks for one chunk."""
        return self._send(ids, sampling | {"max_new_tokens": max_new_tokens, "stop": stops})

    def _send(self, ids: list[int], options: RowOptions) -> Generation:
        signatures = self._manifest.signatures
        return generation.send(self._sender, signatures, "generate_ids", [ids], [options])[0]


def _first_chunk_size(parameters: int, pace: Pace) -> int:
    if pace != "coarse":
        return 1
    return min(max(_DECODE_WORK_PER_SECOND // parameters, 1), _MAX_FIRST_CHUNK_TOKENS)


def _next_chunk_size(last_size: int, seconds: float, pace: Pace) -> int:
    """Returns how many tokens to ask for, after `last_size` tokens took `seconds`."""
    if pace == "doubling":
        return min(max(2 * last_size, 2 * _MIN_CHUNK_TOKENS), _MAX_CHUNK_TOKENS)
    size = int(last_size * _CHUNK_SECONDS[pace] / max(seconds, 1e-6))
    # Prompt-lookup decoding makes some chunks far quicker than the next will be.
    size = min(size, 2 * last_size + _CHUNK_GROWTH_TOKENS)
    return min(max(size, _MIN_CHUNK_TOKENS), _MAX_CHUNK_TOKENS)


class _Token(NamedTuple):
    id: int
    # The bytes in which stop strings are looked for, with a special token spelled out.
    spelled: bytes
    # The bytes that it adds to the completion, which skips special tokens.
    visible: bytes


class _StopBuffer:
    """This holds back tokens that may yet begin a stop string, or end inside a character."""

    def __init__(self, stops: list[str | bytes]) -> None:
        self._stops = [x.encode(errors="surrogatepass") if isinstance(x, str) else x for x in stops]
        self._tokens: list[_Token] = []

    @property
    def is_empty(self) -> bool:
        return not self._tokens

    @property
    def _data(self) -> bytes:
        return b"".join(token.spelled for token in self._tokens)

    def add(self, ids: list[int], spelled: list[bytes], visible: list[bytes]) -> bool:
        """Adds tokens, and tells whether a stop string came. All from its start on is dropped."""
        data = self._data
        for token in map(_Token, ids, spelled, visible):
            self._tokens.append(token)
            data += token.spelled
            if stop_starts := [data.find(stop) for stop in self._stops if stop in data]:
                self._drop_last(len(data) - min(stop_starts))
                return True
        return False

    def _drop_last(self, num_bytes: int) -> None:
        while self._tokens and len(self._tokens[-1].spelled) <= num_bytes:
            num_bytes -= len(self._tokens.pop().spelled)
        if num_bytes:
            id_, spelled, visible = self._tokens.pop()
            self._tokens.append(_Token(id_, spelled[:-num_bytes], visible[:-num_bytes]))

    def _stop_prefix_start(self) -> int:
        """Returns the first byte from which the rest may yet become a stop string, or the end."""
        data = self._data
        longest_stop = max(map(len, self._stops), default=0)
        for start in range(max(len(data) - longest_stop, 0), len(data)):
            if any(stop.startswith(data[start:]) for stop in self._stops):
                return start
        return len(data)

    def release(self, everything: bool) -> tuple[str, list[int]]:
        """Returns the text and the ids of the tokens that no later one can change."""
        safe_bytes = len(self._data) if everything else self._stop_prefix_start()
        count = len(self._tokens)
        while True:
            released = self._tokens[:count]
            visible = b"".join(token.visible for token in released)
            text, decoded_bytes = codecs.utf_8_decode(visible, "replace", everything)
            has_whole_characters = decoded_bytes == len(visible)
            if has_whole_characters and sum(len(token.spelled) for token in released) <= safe_bytes:
                del self._tokens[:count]
                return text, [token.id for token in released]
            count -= 1
