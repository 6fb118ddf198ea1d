"""`/tokenize`, `/detokenize` and `/align`, which every export with a tokenizer serves."""

from dataclasses import asdict
from typing import Any

from tfexport.serve.gateway import bodies
from tfexport.serve.gateway.backend import Version
from tfexport.serve.gateway.choices import chat_prompt
from tfexport.serve.gateway.errors import ApiError
from tfexport.serve.gateway.rows import ReplyBudget, in_parts

# JSON takes about this much for an id, and for a token with its text and its span.
_ID_BYTES, _TOKEN_BYTES = 8, 96


def _frame(version: Version, body: bodies.Tokenize) -> tuple[list[int], list[int]]:
    """Returns the special tokens that the model puts before and after a text."""
    tokenizer, encoder = version.manifest.tokenizer, version.manifest.encoder
    if not body.add_special_tokens:
        return [], []
    if "generate" in version.tasks:
        return version.language_model.prompt_prefix, version.language_model.prompt_suffix
    if encoder:
        return encoder.prefix, encoder.suffix
    return (tokenizer.prefix or [] if tokenizer else []), []


def tokenize(version: Version, body: bodies.Tokenize, budget: ReplyBudget) -> Any:
    """`prompt` or `messages` gets vLLM's reply, and `inputs` that of Text Embeddings Inference."""
    version.require("tokenize", "tokenize")
    if [body.prompt, body.messages, body.inputs].count(None) != 2:
        raise ApiError("Give one of prompt, messages and inputs.", "prompt", "invalid_value")
    if body.inputs is not None:
        texts = [body.inputs] if isinstance(body.inputs, str) else body.inputs
        return [row for part in in_parts(texts) for row in _spans(version, body, part, budget)]
    if body.messages:
        ids = chat_prompt(version, body.messages, body.chat_template_kwargs)
    else:
        prefix, suffix = _frame(version, body)
        ids = prefix + version.client.tokenize([body.prompt or ""])[0] + suffix
    budget.spend(len(ids) * (_TOKEN_BYTES if body.return_token_strs else _ID_BYTES))
    model, encoder = version.manifest.model, version.manifest.encoder
    window = model.context_window if model else encoder and encoder.window
    return {
        "count": len(ids),
        "max_model_len": window,
        "tokens": ids,
        "token_strs": version.client.pieces([ids])[0] if body.return_token_strs else None,
    }


def _spans(
    version: Version, body: bodies.Tokenize, texts: list[str], budget: ReplyBudget
) -> list[list[dict[str, Any]]]:
    """`start` and `stop` count bytes. A token that the model adds has neither."""
    for signature in ("offsets", "pieces"):
        version.require(signature, "give the spans of tokens")
    prefix, suffix = _frame(version, body)
    rows, found = version.client.offsets(texts), []
    framed = [prefix + row.token_ids + suffix for row in rows]
    budget.spend(sum(map(len, framed)) * _TOKEN_BYTES)
    for row, ids, pieces in zip(rows, framed, version.client.pieces(framed), strict=True):
        spans: list[Any] = list(zip(row.start, row.end, strict=True))
        spans = [(None, None)] * len(prefix) + spans + [(None, None)] * len(suffix)
        found.append(
            [
                {"id": id_, "text": piece, "special": start is None, "start": start, "stop": stop}
                for id_, piece, (start, stop) in zip(ids, pieces, spans, strict=True)
            ]
        )
    return found


def detokenize(version: Version, body: bodies.Detokenize, budget: ReplyBudget) -> dict[str, Any]:
    version.require("detokenize", "detokenize")
    return {"prompt": version.client.detokenize([body.tokens])[0]}


def align(version: Version, body: bodies.Align, budget: ReplyBudget) -> dict[str, Any]:
    version.require("align", "align")
    texts, found = [body.inputs] if isinstance(body.inputs, str) else body.inputs, list[Any]()
    # No tokenizer gives more than about a token a byte.
    budget.spend(sum(len(text.encode(errors="replace")) for text in texts) * 5 * _ID_BYTES)
    for part in in_parts(texts):
        found += map(asdict, version.client.align(part))
    return {"data": found}
