"""The manifest of an export that has been built."""

import hashlib
import json
from dataclasses import asdict
from importlib.metadata import version

from tfexport.archive.blueprint import Blueprint
from tfexport.archive.manifest import Manifest
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.version import VERSION

_LIBRARIES = ("tensorflow", "tensorflow-text", "keras", "keras-hub", "tokenizers", "sentencepiece")


def manifest_of(plan: Blueprint, signatures: list[str]) -> Manifest:
    teacher = None
    if plan.student and plan.teacher:
        tokenizer = {
            "vocabulary_size": len(plan.student.pipeline.ids),
            "fingerprint": _fingerprint(plan.student.pipeline),
        }
        teacher = {
            "source": plan.teacher.source.origin,
            "match": plan.teacher.match,
            "identical": plan.teacher_is_student,
        }
    else:
        tokenizer = {"vocabulary_size": plan.source.tokenizer.vocabulary_size()}
    return Manifest(
        name=plan.source.name,
        source=plan.source.origin,
        match=plan.student.match if plan.student else "keras-graph",
        special_tokens=plan.options.special_tokens,
        tokenizer=tokenizer,
        teacher=teacher,
        model=None,
        chat=None,
        encoder=plan.encoding.encoder_facts() if plan.encoding else None,
        classifier=plan.encoding.classifier_facts() if plan.encoding else None,
        limits=asdict(plan.limits) | {"sequence_length": plan.packing.length},
        signatures=signatures,
        libraries={"tfexport": VERSION} | {name: version(name) for name in _LIBRARIES},
    )


def _fingerprint(pipeline: Pipeline) -> str:
    """Equal for equal entries and merges, whatever order a file lists the entries in."""
    model = pipeline.config["model"]
    scores = model["vocab"] if isinstance(model["vocab"], list) else model.get("proto")
    content = [sorted(pipeline.ids.items()), model.get("merges", scores)]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
