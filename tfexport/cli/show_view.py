"""Puts a manifest into words for `tfexport show`."""

from dataclasses import asdict

from tfexport.cli.summary import REFERENCES, row_cost, tokenizer_reference
from tfexport.format.manifest import Manifest
from tfexport.format.manifest_sections import GraphInfo, SentenceInfo, TensorInfo, TokenHeadInfo

# Each of these ends the sentence "Rows are padded …".
_STEPPINGS = {
    "tokens": ". A prompt is read one token at a time",
    "no_cache": ". Each new token runs its whole row again",
}
_PADDING = {
    "longest": "only to the batch's longest, which changes no answer",
    "full": "to their full length, as in Python, since less may change the answer",
    "none": "not at all: each runs alone, since its neighbours' lengths may change the answer",
}


def describe(manifest: Manifest) -> dict[str, str]:
    """Returns the lines to print, each under its label."""
    return _tokenizer(manifest) | _model(manifest) | _tasks(manifest) | _provenance(manifest)


def _tokenizer(manifest: Manifest) -> dict[str, str]:
    source, verification = manifest.source, manifest.verification
    lines = {
        "Name": manifest.name,
        "Source": f"{source.used} (revision {source.revision})" if source.revision else source.used,
        "Match": f"{manifest.match} ({tokenizer_reference(manifest)})",
        "Special tokens": manifest.special_tokens,
    }
    if verification and verification.other_matches_differ_on:
        lines["Other matches"] = "; ".join(
            f"{match} ({REFERENCES.get(match, match)}) gives other ids on {texts} of "
            f"{verification.texts} hard texts"
            for match, texts in verification.other_matches_differ_on.items()
        )
    if manifest.tokenizer:
        lines["Vocabulary"] = f"{manifest.tokenizer.vocabulary_size:,} entries"
    return lines


def _model(manifest: Manifest) -> dict[str, str]:
    lines = {}
    if model := manifest.predictor or manifest.model or manifest.encoder:
        lines["Model"] = f"{model.architecture}, {model.parameters:,} parameters"
    if manifest.model and not manifest.predictor:
        lines["Model"] += f", a window of {manifest.model.context_window:,} tokens"
        lines["Model"] += ", a chat template" if manifest.chat else ""
    if encoder := manifest.encoder:
        if manifest.verification and manifest.verification.model_reference:
            lines["Checked against"] = manifest.verification.model_reference.description
        size = f"{encoder.width:,} dimensions, from a window of {encoder.window:,} tokens"
        if encoder.sentence_pooling == ["own"]:
            size += "; sentence_embedding is the model's own"
        elif encoder.sentence_pooling:
            size += f"; sentence_embedding pools by {' and '.join(encoder.sentence_pooling)}"
        lines["Embeddings"] = size
    if manifest.predictor:
        lines["Inputs"] = _tensors(manifest.predictor.inputs)
        lines["Outputs"] = _tensors(manifest.predictor.outputs)
    if manifest.graph:
        lines["Graph"] = _graph(manifest.graph)
    if manifest.full_row:
        lines["Memory"] = row_cost(manifest.full_row)
    return lines


def _graph(graph: GraphInfo) -> str:
    media = ". It serves text only, and no image or sound" if graph.text_only else ""
    if graph.kind == "tuned":
        return f"tuned, in bfloat16{media}" if graph.dtype == "bfloat16" else f"tuned{media}"
    stepping = _STEPPINGS.get(str(graph.stepping), "")
    padding = _PADDING[str(graph.padding)]
    return f"traced, since {graph.reason}{media}. Rows are padded {padding}{stepping}"


def _tensors(tensors: dict[str, TensorInfo]) -> str:
    return ", ".join(
        f"{name} {tensor.dtype}[{', '.join(map(str, ['B', *tensor.shape]))}]"
        for name, tensor in tensors.items()
    )


def _tasks(manifest: Manifest) -> dict[str, str]:
    """Returns for each of the model's tasks the call that does it."""
    lines = {}
    classifier = manifest.classifier
    if classifier:
        activation = "a regression" if classifier.activation == "none" else classifier.activation
        caution = "" if classifier.looks_trained else ", from a head that looks UNTRAINED"
        lines["Labels"] = f"{', '.join(classifier.labels)} ({activation}){caution}"
    lines["Default"] = f"serving_default does what {manifest.default_signature} does"
    if manifest.sentence:
        lines["Retrieval"] = _retrieval(manifest.sentence)
    if manifest.token_head:
        lines |= _token_head(manifest.token_head)
    is_reranker = (
        classifier is not None
        and classifier.rerank_activation not in (None, "unknown")
        and len(classifier.labels) == 1
    )
    if is_reranker and "classify_pair" in manifest.signatures:
        lines["Reranking"] = "Client.rerank orders documents by the score of classify_pair."
    if manifest.left_out:
        heads = (
            f"the head of {name}, since {reason}" for name, reason in manifest.left_out.items()
        )
        lines["NOT served"] = "; ".join(heads)
    if teacher := manifest.teacher:
        same = ", identical to the student" if teacher.identical else ""
        lines["Teacher"] = f"{teacher.source.used} ({teacher.match}){same}"
    return lines


def _retrieval(sentence: SentenceInfo) -> str:
    text = (
        "For search and similarity, call encode: it gives the model's own embedding, of "
        f"{sentence.dimensions:,} dimensions. embed gives a plain mean."
    )
    names = [name for name, prompt in sentence.prompts.items() if prompt]
    if not names:
        return text
    default = sentence.default_prompt_name
    ending = f"; the default is {default}." if default else "."
    return f"{text} Its prompts are {', '.join(names)}{ending}"


def _token_head(head: TokenHeadInfo) -> dict[str, str]:
    if head.kind == "tag":
        return {"Entities": f"Client.entities and tag give the labels {', '.join(head.labels)}."}
    if head.kind == "fill_mask":
        return {"Masks": f"fill_mask fills each {head.mask_token} in a text."}
    if head.no_answer:
        return {"Answers": "answer may find that the context has none."}
    return {
        "Answers": "answer always finds one. If the model knows unanswerable questions, export it "
        "with --no-answer allow."
    }


def _provenance(manifest: Manifest) -> dict[str, str]:
    limits = asdict(manifest.limits).items()
    lines = {"Limits": ", ".join(f"{name} {value:,}" for name, value in limits)}
    if manifest.verification:
        kinds = "texts", "prompts", "embeddings", "predictions"
        counts = {kind: getattr(manifest.verification, kind) for kind in kinds}
        lines["Verified"] = f"on {', '.join(f'{n} {kind}' for kind, n in counts.items() if n)}"
    lines["Made with"] = ", ".join(f"{name} {x}" for name, x in manifest.libraries.items())
    return lines
