"""`/v1/embeddings` and `/v1/rerank`."""

import base64
import uuid
from typing import Any

import numpy as np

from tfexport.serve.gateway import bodies
from tfexport.serve.gateway.backend import Version
from tfexport.serve.gateway.errors import ApiError, unsupported
from tfexport.serve.gateway.rows import (
    FLOAT_BYTES,
    ReplyBudget,
    in_parts,
    require_uncut,
    token_count,
)

_BASE64_FLOAT_BYTES = 6


def embeddings(version: Version, body: bodies.Embeddings, budget: ReplyBudget) -> dict[str, Any]:
    version.require_task("encode", "embed")
    sentence = version.manifest.sentence
    version.require(signature := "encode" if sentence else "embed", "embed")
    texts: Any = [body.input] if isinstance(body.input, str) else body.input
    if not (texts and isinstance(texts[0], str)):
        raise ApiError(
            "input must be text, since token ids may be another tokenizer's. In LangChain's "
            "OpenAIEmbeddings, set check_embedding_ctx_length=False.",
            "input",
        )
    if body.prompt_name and not sentence:
        raise unsupported("prompt_name", f"{version.name} has no prompts.")
    options, prompt, width = {}, "", version.encoder.width
    if sentence:
        options, width = {"prompt_name": body.prompt_name or ""}, sentence.dimensions
        prompt = sentence.prompts.get(body.prompt_name or sentence.default_prompt_name or "", "")
    as_text = body.encoding_format == "base64"
    value_bytes = _BASE64_FLOAT_BYTES if as_text else FLOAT_BYTES
    budget.spend(len(texts) * min(body.dimensions or width, width) * value_bytes)

    rows, tokens = list[dict[str, Any]](), 0
    for part in in_parts(texts):
        rows += version.model.sender().each(dict, signature, part, **options)
        tokens += token_count(version, [prompt + text for text in part])
        require_uncut(version, [bool(row["truncated"]) for row in rows], body.truncate)
    # Without `encode`, `embed` gives an embedder's own vector beside the mean.
    has_own = not sentence and version.encoder.sentence_pooling
    vectors = np.array(
        [row["sentence_embedding" if has_own else "embedding"] for row in rows], "<f4"
    )
    if body.dimensions:
        if body.dimensions > vectors.shape[1]:
            raise ApiError(f"dimensions may be at most {vectors.shape[1]}.", "dimensions")
        vectors = vectors[:, : body.dimensions]
        if sentence and sentence.normalize:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    values = (base64.b64encode(x.tobytes()).decode() if as_text else x.tolist() for x in vectors)
    return {
        "object": "list",
        "data": [{"object": "embedding", "index": i, "embedding": x} for i, x in enumerate(values)],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def rerank(version: Version, body: bodies.Rerank, budget: ReplyBudget) -> dict[str, Any]:
    version.require_task("rerank", "rerank")
    documents = [x if isinstance(x, str) else x.text for x in body.documents]
    # The query, and the token that parts it from a document.
    beside, results, tokens = len(version.client.tokenize([body.query])[0]) + 1, list[Any](), 0
    # The query goes with each document.
    for part in in_parts(documents, lambda text: len(text) + len(body.query)):
        done = len(results)
        for row in version.client.rerank(body.query, part):
            shown = {"document": {"text": row.document}} if body.return_documents else {}
            results.append({"index": done + row.index, "relevance_score": row.score} | shown)
        tokens += token_count(version, part, beside)
    results.sort(key=lambda row: (-row["relevance_score"], row["index"]))
    return {
        "id": f"rerank-{uuid.uuid4().hex}",
        "results": results[: body.top_n or None],
        "usage": {"total_tokens": tokens},
    }
