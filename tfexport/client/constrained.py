"""Generates under a grammar on a stock server, by sending the allowed tokens with each step.

The server resumes each step from its prefix cache. Tokens that the grammar forces need no step of
their own, and go in with the next one.
"""

import base64
from collections.abc import Iterator, Sequence

import numpy as np

from tfexport.client import generation
from tfexport.client.generation import RowOptions
from tfexport.client.grammars import GrammarTokenizer
from tfexport.client.results import Generation
from tfexport.client.sender import Sender
from tfexport.errors import InputError, RowError
from tfexport.format.manifest import Manifest

# The server keeps the caches of this many rows between two requests.
MAX_ROWS = 16


class ConstrainedRow:
    """Follows one completion through its grammar."""

    def __init__(
        self,
        tokenizer: GrammarTokenizer,
        grammar: str,
        manifest: Manifest,
        prompt: list[int],
        options: RowOptions,
    ) -> None:
        model = manifest.model
        assert model and manifest.graph
        if options["stop"] or (options.get("num_beams") or 1) > 1:
            raise InputError(
                "stop and num_beams cannot be combined with a schema, a regex or choices, since "
                "the completion might then not fit. Leave them out."
            )
        self.prompt = prompt
        self.ids: list[int] = []
        self.finish_reason: str | None = None
        self.error: RowError | None = None
        self._tokenizer = tokenizer
        self._matcher = tokenizer.matcher(grammar)
        wanted = options.get("max_new_tokens")
        if wanted is None and (max_length := options.get("max_length")) is not None:
            wanted = max_length - len(prompt)
        self._max_new_tokens = model.max_new_tokens if wanted is None else wanted
        self._room = model.context_window - len(prompt)
        self._limit = manifest.limits.new_token_limit
        # A graph that is traced from PyTorch resumes only a row that has one token more.
        self._skips_forced = manifest.graph.kind == "tuned"
        self._options = options | {
            "max_new_tokens": 1,
            "completion_start": len(prompt),
            "num_beams": None,
            "forced_eos_token_id": None,
        }

    def next_options(self) -> RowOptions | None:
        """Takes the tokens that are forced, and returns the options of the next step, if any."""
        budget = min(self._max_new_tokens, self._room)
        if not 0 <= budget <= self._limit:
            # The export refuses this, with its own message.
            return self._options | {"max_new_tokens": self._max_new_tokens}
        while not (self.finish_reason or self.error):
            mask = self._tokenizer.mask(self._matcher)
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")
            num_allowed = np.count_nonzero(bits)
            if num_allowed == np.count_nonzero(bits[self._tokenizer.end_ids]):
                self._stop()
            elif len(self.ids) >= budget:
                self.finish_reason = "length"
            elif num_allowed == 1 and self._skips_forced:
                self._add(int(bits.argmax()))
            else:
                return self._options | {"allowed_tokens": base64.urlsafe_b64encode(mask)}
        return None

    def take(self, step: Generation | RowError) -> None:
        """Takes the reply to the request of `next_options`."""
        if isinstance(step, RowError):
            self.error = step
        elif step.token_ids:
            self._add(step.token_ids[0])
        else:
            self._stop()

    def _add(self, token_id: int) -> None:
        self.ids.append(token_id)
        # A token that does not fit leaves the matcher in an error, which the next mask reports.
        self._matcher.consume_token(token_id)

    def _stop(self) -> None:
        if not self._matcher.is_accepting():
            raise InputError("This model's vocabulary cannot spell a text that fits the grammar.")
        self.finish_reason = "stop"


def steps(sender: Sender[RowError], rows: Sequence[ConstrainedRow]) -> Iterator[None]:
    """Takes all rows to their end in shared requests, and yields before each and after the last."""
    while True:
        waiting = [
            (row, options) for row in rows if not row.error and (options := row.next_options())
        ]
        yield
        if not waiting:
            return
        ids = [row.prompt + row.ids for row, _ in waiting]
        all_options = [options for _, options in waiting]
        replies = generation.send(sender, ["complete_ids"], "generate_ids", ids, all_options)
        for (row, _), reply in zip(waiting, replies, strict=True):
            row.take(reply)
