"""`/v1/embeddings` and `/v1/rerank`, as steps of one batch each, so that a hang-up ends them."""

import base64
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np

from tfexport.contract.limits import BATCH_ROWS
from tfexport.gateway import bodies
from tfexport.gateway.backend import Version
from tfexport.gateway.errors import ApiError, unsupported

# All but the last are None.
Steps = Iterator[dict[str, Any] | None]
# About a second of work for an encoder on a CPU.
_STEP_CHARACTERS = 8192


def _parts(texts: list[str]) -> Iterator[list[str]]:
    part: list[str] = []
    for text in texts:
        if part and (len(part) == BATCH_ROWS or sum(map(len, part)) + len(text) > _STEP_CHARACTERS):
            yield part
            part = []
        part.append(text)
    yield part


def _token_count(version: Version, texts: list[str], beside: int = 0) -> int:
    """Of what the model saw, with its special tokens."""
    encoder = version.manifest["encoder"]
    beside += len(encoder["prefix"]) + len(encoder["suffix"])
    return sum(min(len(ids) + beside, encoder["window"]) for ids in version.client.tokenize(texts))


def embeddings(version: Version, body: bodies.Embeddings) -> Steps:
    version.require("encode" if version.manifest["sentence"] else "embed", "embed")
    texts: Any = [body.input] if isinstance(body.input, str) else body.input
    if not (texts and isinstance(texts[0], str)):
        raise ApiError(
            "input must be text, since token ids may be another tokenizer's. In LangChain's "
            "OpenAIEmbeddings, set check_embedding_ctx_length=False.",
            "input",
        )
    sentence, rows, tokens = version.manifest["sentence"], list[dict[str, Any]](), 0
    if body.prompt_name and not sentence:
        raise unsupported("prompt_name", f"{version.name} has no prompts.")
    signature, options = (
        ("encode", {"prompt_name": body.prompt_name or ""}) if sentence else ("embed", {})
    )
    prompt = (
        sentence["prompts"].get(body.prompt_name or sentence["default_prompt_name"], "")
        if sentence
        else ""
    )
    for part in _parts(texts):
        if rows:
            yield None
        rows += version.client._sender.each(dict, signature, part, **options)
        tokens += _token_count(version, [prompt + text for text in part])
        if not body.truncate and (cut := [i for i, row in enumerate(rows) if row["truncated"]]):
            raise ApiError(
                f"Input {cut[0]} is past this model's maximum context length of "
                f"{version.manifest['encoder']['window']} tokens. Split it, or set truncate.",
                "input",
                "context_length_exceeded",
            )
    # An export from before `encode` gives the model's own vector beside the mean.
    vectors = np.array([row.get("sentence_embedding", row["embedding"]) for row in rows], "<f4")
    if body.dimensions:
        if body.dimensions > vectors.shape[1]:
            raise ApiError(f"dimensions may be at most {vectors.shape[1]}.", "dimensions")
        vectors = vectors[:, : body.dimensions]
        if sentence and sentence["normalize"]:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    as_text = body.encoding_format == "base64"
    values = (base64.b64encode(x.tobytes()).decode() if as_text else x.tolist() for x in vectors)
    yield {
        "object": "list",
        "model": version.name,
        "data": [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(values)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def rerank(version: Version, body: bodies.Rerank) -> Steps:
    version.require("classify_pair", "rerank")
    documents = [x if isinstance(x, str) else x.text for x in body.documents]
    # The query, and the token that parts it from a document.
    beside, results, tokens = len(version.client.tokenize([body.query])[0]) + 1, list[Any](), 0
    for part in _parts(documents):
        if done := len(results):
            yield None
        for row in version.client.rerank(body.query, part):
            shown = {"document": {"text": row.document}} if body.return_documents else {}
            results.append({"index": done + row.index, "relevance_score": row.score} | shown)
        tokens += _token_count(version, part, beside)
    results.sort(key=lambda row: (-row["relevance_score"], row["index"]))
    yield {
        "id": f"rerank-{uuid.uuid4().hex}",
        "model": version.name,
        "results": results[: body.top_n or None],
        "usage": {"total_tokens": tokens},
    }
