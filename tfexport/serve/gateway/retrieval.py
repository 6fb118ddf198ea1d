"""Answers `/v1/embeddings`, `/embed_sparse` and `/v1/rerank`."""

import base64
import uuid
from typing import Any

import numpy as np

from tfexport.serve.gateway import bodies
from tfexport.serve.gateway.backend import ModelVersion
from tfexport.serve.gateway.errors import ApiError, unsupported
from tfexport.serve.gateway.rows import (
    FLOAT_BYTES,
    ReplyBudget,
    as_texts,
    count_tokens,
    in_batches,
    require_not_truncated,
)

# One float32 takes at most this many bytes in base64.
_BASE64_FLOAT_BYTES = 6
# One index with its value takes about this many bytes of JSON.
_SPARSE_ENTRY_BYTES = 48
# A vector of zeros is divided by this, and so stays as it is.
_MIN_NORM = 1e-12


def embeddings(
    version: ModelVersion, body: bodies.Embeddings, budget: ReplyBudget
) -> dict[str, Any]:
    """Returns one vector for each text, as OpenAI's API does."""
    version.require_task("encode", "embed")
    sentence = version.manifest.sentence
    signature = "encode" if sentence else "embed"
    version.require_signature(signature, "embed")
    texts: Any = [body.input] if isinstance(body.input, str) else body.input
    if not (texts and isinstance(texts[0], str)):
        raise ApiError(
            "input must be text, since token ids may be another tokenizer's. In LangChain's "
            "OpenAIEmbeddings, set check_embedding_ctx_length=False.",
            "input",
        )
    if body.prompt_name and not sentence:
        raise unsupported("prompt_name", f"{version.name} has no prompts.")
    options = {}
    prompt = ""
    width = version.encoder.width
    if sentence:
        options = {"prompt_name": body.prompt_name or ""}
        width = sentence.dimensions
        prompt = sentence.prompts.get(body.prompt_name or sentence.default_prompt_name or "", "")
    as_base64 = body.encoding_format == "base64"
    value_bytes = _BASE64_FLOAT_BYTES if as_base64 else FLOAT_BYTES
    budget.spend(len(texts) * min(body.dimensions or width, width) * value_bytes)

    rows: list[dict[str, Any]] = []
    num_tokens = 0
    for batch in in_batches(texts):
        rows += version.model.sender().each(dict, signature, batch, **options)
        num_tokens += count_tokens(version, [prompt + text for text in batch])
        require_not_truncated(version, [bool(row["truncated"]) for row in rows], body.truncate)
    # Without `encode`, `embed` gives an embedder's own vector beside the mean.
    uses_sentence_embedding = not sentence and version.encoder.sentence_pooling
    output = "sentence_embedding" if uses_sentence_embedding else "embedding"
    # This is `[rows, width]`. OpenAI's base64 holds little-endian float32.
    vectors = np.array([row[output] for row in rows], "<f4")
    if body.dimensions:
        if body.dimensions > vectors.shape[1]:
            raise ApiError(f"dimensions may be at most {vectors.shape[1]}.", "dimensions")
        vectors = vectors[:, : body.dimensions]
        if sentence and sentence.normalize:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(_MIN_NORM)
    data = []
    for index, vector in enumerate(vectors):
        embedding = base64.b64encode(vector.tobytes()).decode() if as_base64 else vector.tolist()
        data.append({"object": "embedding", "index": index, "embedding": embedding})
    return {
        "object": "list",
        "data": data,
        "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
    }


def embed_sparse(version: ModelVersion, body: bodies.EmbedSparse, budget: ReplyBudget) -> list[Any]:
    """Returns each text's entries as `index` and `value`, as Text Embeddings Inference does."""
    version.require_task("encode_sparse", "give sparse vectors")
    vectors = []
    truncated: list[bool] = []
    for batch in in_batches(as_texts(body.inputs)):
        for row in version.client.encode_sparse(batch, body.prompt_name):
            budget.spend(len(row.indices) * _SPARSE_ENTRY_BYTES)
            entries = zip(row.indices, row.values, strict=True)
            vectors.append([{"index": index, "value": value} for index, value in entries])
            truncated.append(row.truncated)
        require_not_truncated(version, truncated, body.truncate)
    return vectors


def rerank(version: ModelVersion, body: bodies.Rerank, budget: ReplyBudget) -> dict[str, Any]:
    """Scores each document against the query, and returns them from best to worst."""
    version.require_task("rerank", "rerank")
    documents = [item if isinstance(item, str) else item.text for item in body.documents]
    # The model reads the query and a separator token with each document.
    query_tokens = len(version.client.tokenize([body.query])[0]) + 1
    results: list[dict[str, Any]] = []
    num_tokens = 0
    for batch in in_batches(documents, lambda text: len(text) + len(body.query)):
        batch_start = len(results)
        for row in version.client.rerank(body.query, batch):
            result: dict[str, Any] = {
                "index": batch_start + row.index,
                "relevance_score": row.score,
            }
            if body.return_documents:
                result["document"] = {"text": row.document}
            results.append(result)
        num_tokens += count_tokens(version, batch, query_tokens)
    results.sort(key=lambda row: (-row["relevance_score"], row["index"]))
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "results": results[: body.top_n or None],
        "usage": {"total_tokens": num_tokens},
    }
