"""Generates each choice of a chat or a completion, and puts it into OpenAI's shapes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

from tfexport.client.results import to_character_offsets
from tfexport.client.streaming import Pace, Piece
from tfexport.serve.gateway import bodies
from tfexport.serve.gateway.backend import ModelVersion
from tfexport.serve.gateway.chat_messages import MessageWriter
from tfexport.serve.gateway.chat_requests import read_chat
from tfexport.serve.gateway.errors import ApiError, unsupported
from tfexport.serve.gateway.reply_parsing import MARKERS, ReplyParser
from tfexport.serve.gateway.rows import ReplyBudget

_Body = bodies.ChatCompletion | bodies.Completion

# A token's text takes about this many bytes of JSON.
_TEXT_BYTES = 16
# Each log-probability that comes with a token takes about this many.
_LOGPROB_BYTES = {bodies.Completion: 48, bodies.ChatCompletion: 128}


class Prompt(NamedTuple):
    """Holds the ids that generation starts from."""

    ids: list[int]
    # This is the caller's text, or None if the caller sent ids or messages.
    text: str | None = None
    # The schema that the completion is held to.
    json_schema: dict[str, Any] | None = None
    # For a chat, this parses the reply.
    parser: ReplyParser = ReplyParser()


class _TokenLogprobs(NamedTuple):
    """Holds a token's bytes and log-probability, and those of the likeliest tokens in its place."""

    data: bytes
    # This is None for the first token of a sequence, which nothing predicts.
    logprob: float | None
    top_logprobs: list[tuple[bytes, float]]


@dataclass
class Choice:
    """Generates one of the `n` completions of one prompt."""

    version: ModelVersion
    body: _Body
    index: int
    prompt: Prompt
    max_new_tokens: int
    # This grows as the choice is generated.
    num_completion_tokens: int = 0

    @property
    def _num_top_logprobs(self) -> int | None:
        return _requested_top_logprobs(self.body)

    def steps(self) -> Iterator[dict[str, Any] | None]:
        """Generates one chunk at each step, and yields an entry of the reply's `choices` or None.

        A stream gets an entry whenever there is new text. Any other reply gets one, at the end.
        """
        body = self.body
        streamer = self.version.streamer
        # Log-probabilities take a pass over all the ids, so they too are made in long chunks.
        pace: Pace = "live" if body.stream and self._num_top_logprobs is None else "coarse"
        options = body.options(self.index % body.n, self.version.language_model.generation_defaults)
        options |= {"max_new_tokens": self.max_new_tokens, "json_schema": self.prompt.json_schema}
        ids = list(self.prompt.ids)
        if isinstance(body, bodies.Completion) and body.echo:
            unsent_text, first_unsent = self._prompt_text, 0
        else:
            unsent_text, first_unsent = "", len(ids)
        if isinstance(body, bodies.ChatCompletion):
            pieces = streamer.reply(self.prompt.ids, options, pace, body.continue_final_message)
        else:
            pieces = streamer.pieces(self.prompt.ids, options, pace)
        for piece in pieces:
            ids = ids + piece.token_ids
            unsent_text += self._with_markers(piece, ids)
            self.num_completion_tokens += len(piece.token_ids)
            if piece.finish_reason or (body.stream and unsent_text):
                yield self._entry(unsent_text, piece, ids, first_unsent)
                unsent_text, first_unsent = "", len(ids)
            else:
                yield None

    @cached_property
    def _writer(self) -> MessageWriter:
        return MessageWriter(self.prompt.parser)

    @cached_property
    def _skipped_markers(self) -> dict[int, bytes]:
        """This has the special tokens that the reply's parser must see, by their ids."""
        parser = self.prompt.parser
        if not (parser.may_reason or parser.call_format):
            return {}
        skipped = self.version.language_model.skipped_ids
        spelled = self.version.streamer.token_decoder.bytes_of(skipped)
        markers = set(map(str.encode, MARKERS))
        return {id_: data for id_, data in zip(skipped, spelled, strict=True) if data in markers}

    def _with_markers(self, piece: Piece, ids: list[int]) -> str:
        """Returns the text of `piece`, which `ids` end in, with those special tokens put back."""
        if self._skipped_markers.keys().isdisjoint(piece.token_ids):
            return piece
        new_ids = ids[len(self.prompt.ids) :]
        token_decoder = self.version.streamer.token_decoder
        parts = token_decoder.visible(new_ids, len(new_ids) - len(piece.token_ids))
        text, rest = b"", piece.encode()
        for id_, part in zip(piece.token_ids, parts, strict=True):
            text += self._skipped_markers.get(id_, b"") + rest[: len(part)]
            rest = rest[len(part) :]
        return (text + rest).decode(errors="replace")

    @cached_property
    def _prompt_text(self) -> str:
        ids, text, *_ = self.prompt
        return self.version.client.detokenize([ids])[0] if text is None else text

    def _token_logprobs(self, ids: list[int], start: int) -> list[_TokenLogprobs]:
        """Returns the log-probabilities of each of `ids[start:]`."""
        if start == len(ids):
            return []
        (row,) = self.version.client.top_logprobs([ids], k=self._num_top_logprobs or 1)
        token_decoder = self.version.streamer.token_decoder
        # This fills the speller's cache at once, so that the loop makes no call for each token.
        token_decoder.bytes_of([*ids[start:], *chain.from_iterable(row.top_ids[start:])])
        tokens = []
        for position, data in enumerate(self._token_bytes(ids, start), start):
            top_bytes = [
                data if id_ == ids[position] else token_decoder.bytes_of([id_])[0]
                for id_ in row.top_ids[position]
            ]
            top = list(zip(top_bytes, row.top_logprobs[position], strict=True))
            logprob = row.logprobs[position] if position else None
            tokens.append(_TokenLogprobs(data, logprob, top[: self._num_top_logprobs]))
        return tokens

    def _token_bytes(self, ids: list[int], start: int) -> list[bytes]:
        """Returns the bytes of `ids[start:]`. A text's first token may lose its leading space."""
        token_decoder = self.version.streamer.token_decoder
        if isinstance(self.body, bodies.ChatCompletion):
            prompt_length = len(self.prompt.ids)
            return token_decoder.bytes_from_start(ids[prompt_length:])[start - prompt_length :]
        if start:
            return token_decoder.bytes_of(ids[start:])
        text_start = self._num_start_tokens
        return token_decoder.bytes_of(ids[:text_start]) + token_decoder.bytes_from_start(
            ids[text_start:]
        )

    @property
    def _num_start_tokens(self) -> int:
        """Returns how many of the prompt's ids are start tokens that its text does not have."""
        prefix = self.version.language_model.prompt_prefix
        return 0 if self.prompt.text is None else len(prefix)

    def _text_offsets(self, ids: list[int], start: int) -> list[int]:
        """Returns the character at which each of `ids[start:]` stands in prompt and completion."""
        prompt_length = len(self.prompt.ids)
        token_decoder = self.version.streamer.token_decoder
        completion_bytes = token_decoder.visible(ids, prompt_length)
        completion_offsets = _character_starts(completion_bytes, len(self._prompt_text))
        if start:
            return completion_offsets[start - prompt_length :]
        text = self.prompt.text
        num_start_tokens = self._num_start_tokens
        if text is None or "offsets" not in self.version.manifest.signatures:
            prompt_bytes = token_decoder.bytes_from_start(self.prompt.ids[num_start_tokens:])
            prompt_offsets = _character_starts(prompt_bytes, 0)
        else:
            # A normalizer may have changed the text, so its tokens need not spell it.
            byte_offsets = self.version.client.offsets([text])[0].start
            prompt_offsets = to_character_offsets(text.encode(), byte_offsets)
        num_end_tokens = prompt_length - num_start_tokens - len(prompt_offsets)
        end_offsets = [len(self._prompt_text)] * num_end_tokens
        return [0] * num_start_tokens + prompt_offsets + end_offsets + completion_offsets

    def _entry(self, text: str, piece: Piece, ids: list[int], start: int) -> dict[str, Any]:
        """Returns an entry of `choices`, with `text` and any log-probabilities of `ids[start:]`."""
        tokens = None if self._num_top_logprobs is None else self._token_logprobs(ids, start)
        entry: dict[str, Any] = {"index": self.index, "finish_reason": piece.finish_reason}
        if isinstance(self.body, bodies.Completion):
            logprobs = None if tokens is None else self._completion_logprobs(tokens, ids, start)
            return entry | {"text": text, "logprobs": logprobs}
        entry["logprobs"] = None
        if tokens is not None:
            entry["logprobs"] = {"content": list(map(_chat_logprobs, tokens)), "refusal": None}
        if self.body.stream:
            entry["delta"] = self._writer.delta(text, is_final=bool(piece.finish_reason))
        else:
            entry["message"] = self._writer.message(text)
        if piece.finish_reason == "stop" and self._writer.has_calls:
            entry["finish_reason"] = "tool_calls"
        return entry

    def _completion_logprobs(
        self, tokens: list[_TokenLogprobs], ids: list[int], start: int
    ) -> dict[str, Any]:
        """Returns `logprobs` as `/v1/completions` has it. An echo leaves out the start tokens."""
        num_skipped = 0 if start else self._num_start_tokens
        tokens = tokens[num_skipped:]
        return {
            "tokens": [_token_text(token.data) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [_top_logprobs_by_text(token) for token in tokens],
            "text_offset": self._text_offsets(ids, start)[num_skipped:],
        }


def _character_starts(tokens: list[bytes], first: int) -> list[int]:
    """Returns the character at which each token starts, if they follow `first` characters."""
    # In UTF-8, each byte starts a character unless its bits are 10xxxxxx.
    lengths = (sum(byte & 0xC0 != 0x80 for byte in token) for token in tokens)
    return list(accumulate(lengths, initial=first))[:-1]


def _token_text(data: bytes) -> str:
    """Returns a token as OpenAI shows it, which is as escaped bytes if it is not whole UTF-8."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def _top_logprobs_by_text(token: _TokenLogprobs) -> dict[str, float] | None:
    """Returns the log-probabilities of the likeliest tokens, and of `token` itself."""
    if token.logprob is None:
        return None
    candidates = [*token.top_logprobs, (token.data, token.logprob)]
    return {_token_text(data): logprob for data, logprob in candidates}


def _chat_logprobs(token: _TokenLogprobs) -> dict[str, Any]:
    """Returns one item of a chat's `logprobs.content`."""

    def as_json(data: bytes, logprob: float | None) -> dict[str, Any]:
        return {"token": _token_text(data), "logprob": logprob, "bytes": list(data)}

    top = [as_json(data, logprob) for data, logprob in token.top_logprobs]
    return as_json(token.data, token.logprob) | {"top_logprobs": top}


def _raw_prompts(body: _Body) -> list[Any]:
    """Returns the prompts as they were sent. Each is a text, a list of ids or a conversation."""
    if isinstance(body, bodies.ChatCompletion):
        return [body.messages]
    is_single = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    return [body.prompt] if is_single else list(body.prompt)


def _prompts(version: ModelVersion, body: _Body) -> Iterable[Prompt]:
    """Returns the prompts with their ids. A text is tokenized only when it is reached."""
    # This refuses a model that cannot generate, before any other complaint.
    streamer = version.streamer
    if isinstance(body, bodies.ChatCompletion):
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
        chat = read_chat(version, body)
        return [Prompt(chat.prompt, None, chat.json_schema, chat.parser)]
    if body.best_of not in (None, 1, body.n):
        raise unsupported("best_of")
    schema = body.json_schema
    return (
        Prompt(streamer.prompt_ids(raw), raw, schema)
        if isinstance(raw, str)
        else Prompt(raw, None, schema)
        for raw in _raw_prompts(body)
    )


def make_choices(version: ModelVersion, body: _Body, budget: ReplyBudget) -> list[Choice]:
    """Checks a request, and returns `body.n` choices for each prompt. None has started yet."""
    num_choices = len(_raw_prompts(body)) * body.n
    if num_choices > bodies.MAX_CHOICES:
        message = f"A request may have {bodies.MAX_CHOICES} choices, for all its prompts together."
        raise ApiError(message, "n")
    prompts = _prompts(version, body)
    requested_tokens = body.max_tokens
    if isinstance(body, bodies.ChatCompletion) and body.max_completion_tokens is not None:
        requested_tokens = body.max_completion_tokens
    token_bytes = _TEXT_BYTES
    if (num_top_logprobs := _requested_top_logprobs(body)) is not None:
        version.require_signature("top_logprobs", "give log-probabilities", "logprobs")
        token_bytes += (num_top_logprobs + 1) * _LOGPROB_BYTES[type(body)]
    # A choice that names no length is given the longest that the reply has room for.
    affordable_tokens = max(budget.remaining // (num_choices * token_bytes), 1)
    default_tokens = min(version.manifest.limits.new_token_limit, affordable_tokens)
    needed_tokens = 1 if requested_tokens is None else requested_tokens

    model = version.language_model
    window = model.context_window
    choices: list[Choice] = []
    for prompt in prompts:
        prompt_length = len(prompt.ids)
        # The decoder of a seq2seq model holds one start token in place of the prompt.
        room = window - (1 if model.is_seq2seq else prompt_length)
        if prompt_length > window or needed_tokens > room:
            raise ApiError(
                f"This model's maximum context length is {window} tokens. The prompt has "
                f"{prompt_length}, and the completion may have {needed_tokens}. Shorten either.",
                "messages" if isinstance(body, bodies.ChatCompletion) else "prompt",
                "context_length_exceeded",
            )
        max_new_tokens = min(room, default_tokens) if requested_tokens is None else requested_tokens
        echo_bytes = 0
        if isinstance(body, bodies.Completion) and body.echo:
            echo_bytes = prompt_length * token_bytes + len(prompt.text or "")
        budget.spend(body.n * (echo_bytes + max_new_tokens * token_bytes))
        for _ in range(body.n):
            choices.append(Choice(version, body, len(choices), prompt, max_new_tokens))
    return choices


def _requested_top_logprobs(body: _Body) -> int | None:
    """Returns how many top tokens go with each log-probability, or None if none is asked for."""
    if isinstance(body, bodies.Completion):
        return body.logprobs
    return body.top_logprobs if body.logprobs else None
