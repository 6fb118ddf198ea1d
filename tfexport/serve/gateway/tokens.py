"""Answers `/tokenize`, `/detokenize` and `/align`, which any export with a tokenizer serves."""

import json
from dataclasses import asdict
from typing import Any

from tfexport.serve.gateway import bodies
from tfexport.serve.gateway.backend import ModelVersion
from tfexport.serve.gateway.chat_requests import chat_prompt
from tfexport.serve.gateway.errors import ApiError
from tfexport.serve.gateway.rows import ReplyBudget, as_texts, in_batches

# An id takes about this many bytes of JSON.
_ID_BYTES = 8
# A token with its text and its span takes about this many.
_TOKEN_BYTES = 96
# `/align` gives about five numbers for each token.
_ALIGNED_TOKEN_BYTES = 5 * _ID_BYTES


def _special_tokens(version: ModelVersion, body: bodies.Tokenize) -> tuple[list[int], list[int]]:
    """Returns the special tokens that the model puts before and after a text."""
    tokenizer, encoder = version.manifest.tokenizer, version.manifest.encoder
    if not body.add_special_tokens:
        return [], []
    if "generate" in version.tasks:
        return version.language_model.prompt_prefix, version.language_model.prompt_suffix
    if encoder:
        return encoder.prefix, encoder.suffix
    if tokenizer and tokenizer.prefix:
        return tokenizer.prefix, []
    return [], []


def tokenize(version: ModelVersion, body: bodies.Tokenize, budget: ReplyBudget) -> Any:
    """Answers `prompt` and `messages` as vLLM does, and `inputs` as TEI does.

    TEI is Hugging Face's Text Embeddings Inference.
    """
    version.require_signature("tokenize", "tokenize")
    if [body.prompt, body.messages, body.inputs].count(None) != 2:
        raise ApiError("Give one of prompt, messages and inputs.", "prompt", "invalid_value")
    if body.inputs is not None:
        rows = []
        for batch in in_batches(as_texts(body.inputs)):
            rows += _tokens_with_spans(version, body, batch, budget)
        return rows
    if body.messages:
        ids = chat_prompt(version, body.messages, body.chat_template_kwargs)
    else:
        prefix, suffix = _special_tokens(version, body)
        ids = prefix + version.client.tokenize([body.prompt or ""])[0] + suffix
    budget.spend(len(ids) * (_TOKEN_BYTES if body.return_token_strs else _ID_BYTES))
    model, encoder = version.manifest.model, version.manifest.encoder
    window = None
    if model:
        window = model.context_window
    elif encoder:
        window = encoder.window
    return {
        "count": len(ids),
        "max_model_len": window,
        "tokens": ids,
        "token_strs": version.client.pieces([ids])[0] if body.return_token_strs else None,
    }


def _tokens_with_spans(
    version: ModelVersion, body: bodies.Tokenize, texts: list[str], budget: ReplyBudget
) -> list[list[dict[str, Any]]]:
    """Returns the tokens of each text.

    `start` and `stop` count bytes. A special token that the model adds has neither.
    """
    for signature in ("offsets", "pieces"):
        version.require_signature(signature, "give the spans of tokens")
    prefix, suffix = _special_tokens(version, body)
    rows = version.client.offsets(texts)
    input_ids = [prefix + row.token_ids + suffix for row in rows]
    budget.spend(sum(map(len, input_ids)) * _TOKEN_BYTES)
    results = []
    for row, ids, pieces in zip(rows, input_ids, version.client.pieces(input_ids), strict=True):
        spans: list[Any] = list(zip(row.start, row.end, strict=True))
        spans = [(None, None)] * len(prefix) + spans + [(None, None)] * len(suffix)
        results.append(
            [
                {"id": id_, "text": piece, "special": start is None, "start": start, "stop": stop}
                for id_, piece, (start, stop) in zip(ids, pieces, spans, strict=True)
            ]
        )
    return results


def detokenize(
    version: ModelVersion, body: bodies.Detokenize, budget: ReplyBudget
) -> dict[str, Any]:
    version.require_signature("detokenize", "detokenize")
    (text,) = version.client.detokenize([body.tokens])
    # One id may stand for a hundred bytes, so only the text itself tells the reply's size.
    budget.spend(len(json.dumps(text)))
    return {"prompt": text}


def align(version: ModelVersion, body: bodies.Align, budget: ReplyBudget) -> dict[str, Any]:
    version.require_signature("align", "align")
    texts = as_texts(body.inputs)
    # No tokenizer gives more than about a token a byte.
    max_tokens = sum(len(text.encode(errors="replace")) for text in texts)
    budget.spend(max_tokens * _ALIGNED_TOKEN_BYTES)
    alignments: list[dict[str, Any]] = []
    for batch in in_batches(texts):
        alignments += map(asdict, version.client.align(batch))
    return {"data": alignments}
