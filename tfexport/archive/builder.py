"""Compiles a blueprint into a version folder that still has to be verified."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tfexport.archive.alignment_signatures import AlignmentSignatures, Party
from tfexport.archive.blueprint import Blueprint
from tfexport.archive.encoder_signatures import EncoderSignatures
from tfexport.archive.language_signatures import LanguageSignatures
from tfexport.archive.manifest import Manifest
from tfexport.archive.record import manifest_of
from tfexport.archive.token_signatures import Signatures, TokenSignatures
from tfexport.archive.tracked_signatures import TrackedSignatures
from tfexport.archive.writer import write_saved_model
from tfexport.models.weights import Prompting
from tfexport.progress import step
from tfexport.sources.encoding import Encoding
from tfexport.sources.kerashub import tokenizers
from tfexport.sources.language import read_chat
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.sealed import sealed


def build(plan: Blueprint, folder: Path) -> Manifest:
    step("Compiling the graph")
    chat = read_chat(plan.source, plan.student.match) if plan.student and plan.prompting else None
    model = None
    if not plan.student:
        tokenizer = tokenizers.plain_twin(plan.source.tokenizer)
        signatures = TrackedSignatures(tokenizer, plan.packing, plan.limits).all()
        resources = tokenizers.resources_of(tokenizer)
    else:
        student = GraphTokenizer(plan.description)
        signatures, resources = _token_signatures(plan, student, with_plain=bool(chat))
        if encoding := plan.encoding:
            unknown = encoding.landmarks.unknown_token
            encoder = EncoderSignatures(student, encoding.embedder, unknown, plan.limits)
            signatures, resources = signatures | encoder.all(), resources + encoder.resources
            if plan.prompting:
                model = _add_model(plan, student, encoding, plan.prompting, signatures)
    first = next(name for name in ("classify", "embed", "tokenize") if name in signatures)
    signatures.setdefault("serving_default", signatures[first])
    step("Writing the SavedModel")
    write_saved_model(folder, signatures, resources, plan.limits, with_info=bool(plan.student))
    names = [*signatures, *(["info"] if plan.student else [])]
    return replace(manifest_of(plan, sorted(names)), model=model, chat=chat)


def _token_signatures(
    plan: Blueprint, student: GraphTokenizer, with_plain: bool
) -> tuple[Signatures, list[Any]]:
    teacher = student
    if not plan.teacher_is_student:
        teacher = GraphTokenizer(plan.teacher_description, beside=student)
    assert plan.student and plan.teacher
    own, other = (
        Party(tokenizer, side.control_tokens.values())
        for tokenizer, side in ((student, plan.student), (teacher, plan.teacher))
    )
    tokens = TokenSignatures(student, plan.packing, plan.limits)
    signatures = tokens.all() | AlignmentSignatures(own, other, plan.limits).all()
    signatures |= {"tokenize_plain": tokens.tokenize_plain} if with_plain else {}
    signatures = {name: sealed(function) for name, function in signatures.items()}
    return signatures, student.resources + teacher.resources


def _add_model(
    plan: Blueprint,
    tokenizer: GraphTokenizer,
    encoding: Encoding,
    prompting: Prompting,
    signatures: Signatures,
) -> dict[str, Any]:
    model: Any = encoding.embedder.model
    new_tokens = plan.options.max_new_tokens
    language = LanguageSignatures(tokenizer, model, prompting, new_tokens, plan.limits)
    signatures |= language.all()
    return {
        "architecture": type(plan.backbone).__name__,
        "parameters": sum(variable.shape.num_elements() for variable in model[1].variables),
        "context_window": prompting.context_window,
        "max_new_tokens": new_tokens,
        "prompt_prefix": list(prompting.prefix),
        "end_ids": list(prompting.end_ids),
    }
