"""One choice of a chat or a completion, from its pieces to OpenAI's shapes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from tfexport.client.results import in_characters
from tfexport.client.streaming import Pace, Piece
from tfexport.serve.gateway import bodies
from tfexport.serve.gateway.backend import Version
from tfexport.serve.gateway.errors import ApiError, unsupported
from tfexport.serve.gateway.rows import ReplyBudget

# JSON takes about this much for a token's text, and for each log-probability that comes with it.
_TEXT_BYTES = 16
_LOGPROB_BYTES = {bodies.Completion: 48, bodies.ChatCompletion: 128}


class Prompt(NamedTuple):
    ids: list[int]
    # As it was given, if that was text.
    text: str | None = None


class _Scored(NamedTuple):
    data: bytes
    # None for a first token.
    logprob: float | None
    rivals: list[tuple[bytes, float]]


@dataclass
class Choice:
    version: Version
    body: bodies.ChatCompletion | bodies.Completion
    index: int
    prompt: Prompt
    most_tokens: int
    # Those of the completion so far.
    tokens: int = 0

    @property
    def _top(self) -> int | None:
        return _top_of(self.body)

    def steps(self) -> Iterator[dict[str, Any] | None]:
        """Each takes one stretch. It gives a stream's next entry of `choices`, or the only one."""
        body, streamer = self.body, self.version.streamer
        # Log-probabilities take a pass over all the ids, so their stretches are long too.
        pace: Pace = "live" if body.stream and self._top is None else "coarse"
        options = body.options(self.index % body.n) | {"max_new_tokens": self.most_tokens}
        ids, sent, text = list(self.prompt.ids), len(self.prompt.ids), ""
        if isinstance(body, bodies.Completion) and body.echo:
            text, sent = self._prompt_text, 0
        make = streamer.reply if isinstance(body, bodies.ChatCompletion) else streamer.pieces
        is_first = True
        for piece in make(self.prompt.ids, options, pace):
            ids, text = ids + piece.token_ids, text + piece
            self.tokens += len(piece.token_ids)
            if not (piece.finish_reason or (body.stream and text)):
                yield None
                continue
            yield self._entry(text, piece, ids, sent, is_first)
            sent, text, is_first = len(ids), "", False

    @cached_property
    def _prompt_text(self) -> str:
        ids, text = self.prompt
        return self.version.client.detokenize([ids])[0] if text is None else text

    def _scored(self, ids: list[int], start: int) -> list[_Scored]:
        if start == len(ids):
            return []
        (row,) = self.version.client.top_logprobs([ids], k=self._top or 1)
        found, speller = [], self.version.streamer.speller
        speller.spell([*ids[start:], *(id_ for own in row.top_ids[start:] for id_ in own)])
        for at, data in enumerate(self._spelled(ids, start), start):
            names = [data if id_ == ids[at] else speller.spell([id_])[0] for id_ in row.top_ids[at]]
            rivals = list(zip(names, row.top_logprobs[at], strict=True))
            found.append(_Scored(data, row.logprobs[at] if at else None, rivals[: self._top]))
        return found

    def _spelled(self, ids: list[int], start: int) -> list[bytes]:
        """Returns the bytes of `ids[start:]`. The first of a text may have lost its space."""
        speller, size = self.version.streamer.speller, len(self.prompt.ids)
        if isinstance(self.body, bodies.ChatCompletion):
            return speller.spell_from_start(ids[size:])[start - size :]
        if start:
            return speller.spell(ids[start:])
        return speller.spell(ids[: self._hidden]) + speller.spell_from_start(ids[self._hidden :])

    @property
    def _hidden(self) -> int:
        """This many of the prompt's ids are start tokens that its text does not have."""
        prefix = self.version.language_model.prompt_prefix
        return 0 if self.prompt.text is None else len(prefix)

    def _offsets(self, ids: list[int], start: int) -> list[int]:
        """Returns the character at which each of `ids[start:]` stands in prompt and completion."""
        size, speller = len(self.prompt.ids), self.version.streamer.speller
        made = _starts(speller.visible(ids, size), len(self._prompt_text))
        if start:
            return made[start - size :]
        text, hidden = self.prompt.text, self._hidden
        if text is None or "offsets" not in self.version.manifest.signatures:
            own = _starts(speller.spell_from_start(self.prompt.ids[hidden:]), 0)
        else:
            # A normalizer may have changed the text, so its tokens need not spell it.
            own = in_characters(text.encode(), self.version.client.offsets([text])[0].start)
        ending = [len(self._prompt_text)] * (size - hidden - len(own))
        return [0] * hidden + own + ending + made

    def _entry(
        self, text: str, piece: Piece, ids: list[int], start: int, is_first: bool
    ) -> dict[str, Any]:
        """It holds `text`, and the log-probabilities of `ids[start:]` if those are asked for."""
        scored = None if self._top is None else self._scored(ids, start)
        entry: dict[str, Any] = {"index": self.index, "finish_reason": piece.finish_reason}
        if isinstance(self.body, bodies.Completion):
            logprobs = None if scored is None else self._legacy_logprobs(scored, ids, start)
            return entry | {"text": text, "logprobs": logprobs}
        entry["logprobs"] = (
            None if scored is None else {"content": list(map(_token, scored)), "refusal": None}
        )
        if not self.body.stream:
            return entry | {"message": {"role": "assistant", "content": text, "refusal": None}}
        return entry | {"delta": ({"role": "assistant"} if is_first else {}) | {"content": text}}

    def _legacy_logprobs(self, scored: list[_Scored], ids: list[int], start: int) -> dict[str, Any]:
        hidden = 0 if start else self._hidden
        scored = scored[hidden:]
        return {
            "tokens": [_name(token.data) for token in scored],
            "token_logprobs": [token.logprob for token in scored],
            "top_logprobs": [
                None if x.logprob is None else {_name(a): b for a, b in [*x.rivals, x[:2]]}
                for x in scored
            ],
            "text_offset": self._offsets(ids, start)[hidden:],
        }


def _starts(parts: list[bytes], first: int) -> list[int]:
    """Returns the character at which each part starts, if they follow `first` characters."""
    sizes = (sum(byte & 0xC0 != 0x80 for byte in part) for part in parts)
    return list(accumulate(sizes, initial=first))[:-1]


def _name(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _token(token: _Scored) -> dict[str, Any]:
    def shown(data: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": _name(data), "logprob": logprob, "bytes": list(data)}

    return shown(*token[:2]) | {"top_logprobs": [shown(*rival) for rival in token.rivals]}


def prompts_in(body: bodies.ChatCompletion | bodies.Completion) -> list[Any]:
    if isinstance(body, bodies.ChatCompletion):
        return [body.messages]
    given = body.prompt
    return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)


def choices_of(
    version: Version, body: bodies.ChatCompletion | bodies.Completion, budget: ReplyBudget
) -> list[Choice]:
    if len(prompts_in(body)) * body.n > bodies.MOST_CHOICES:
        message = f"A request may have {bodies.MOST_CHOICES} choices, for all its prompts together."
        raise ApiError(message, "n")
    asked, frame = body.max_tokens, version.streamer.prompt_ids
    if isinstance(body, bodies.ChatCompletion):
        asked = asked if body.max_completion_tokens is None else body.max_completion_tokens
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        prompts: Iterable[Prompt]
        prompts = [Prompt(chat_prompt(version, body.messages, body.chat_template_kwargs))]
    else:
        if body.best_of not in (None, 1, body.n):
            raise unsupported("best_of")
        prompts = (
            Prompt(frame(x), x) if isinstance(x, str) else Prompt(x) for x in prompts_in(body)
        )
    if (top := _top_of(body)) is not None:
        version.require("top_logprobs", "give log-probabilities", "logprobs")
    token_bytes = _TEXT_BYTES + (0 if top is None else (top + 1) * _LOGPROB_BYTES[type(body)])
    model, found = version.language_model, list[Choice]()
    # A choice that names no length is given the longest that the reply has room for.
    fitting = max(budget.left // (len(prompts_in(body)) * body.n * token_bytes), 1)
    longest = min(version.manifest.limits.new_token_limit, fitting)
    for prompt in prompts:
        window, size = model.context_window, len(prompt.ids)
        room = window - (1 if model.is_seq2seq else size)
        if size > window or (1 if asked is None else asked) > room:
            raise ApiError(
                f"This model's maximum context length is {window} tokens. The prompt has {size}, "
                f"and the completion may have {1 if asked is None else asked}. Shorten either.",
                "messages" if isinstance(body, bodies.ChatCompletion) else "prompt",
                "context_length_exceeded",
            )
        most = min(room, longest) if asked is None else asked
        echoed = 0
        if isinstance(body, bodies.Completion) and body.echo:
            echoed = size * token_bytes + len(prompt.text or "")
        budget.spend(body.n * (echoed + most * token_bytes))
        found += [Choice(version, body, len(found) + i, prompt, most) for i in range(body.n)]
    return found


def _top_of(body: bodies.ChatCompletion | bodies.Completion) -> int | None:
    """Returns how many rivals each token's log-probability comes with, if that is asked for."""
    if isinstance(body, bodies.Completion):
        return body.logprobs
    return body.top_logprobs if body.logprobs else None


def chat_prompt(
    version: Version, messages: list[bodies.Message], given: dict[str, Any]
) -> list[int]:
    template = version.prompter.template
    # The template writes its own special tokens through variables such as `eos_token`.
    reserved = {"messages", "tools", *template.variables}
    for name in given:
        if name in reserved or name.endswith("_token") or not template.takes(name):
            raise unsupported("chat_template_kwargs", f"Leave out {name[:100]}.")
    return version.prompter.prompt([message.for_template() for message in messages], given)
