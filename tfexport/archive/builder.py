"""Compiles a source into a version folder that still has to be verified."""

import hashlib
import json
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tfexport.archive.alignment_signatures import AlignmentSignatures, Party
from tfexport.archive.encoder_signatures import EncoderSignatures
from tfexport.archive.language_signatures import LanguageSignatures
from tfexport.archive.manifest import Manifest
from tfexport.archive.rows import Limits
from tfexport.archive.token_signatures import Signatures, TokenSignatures
from tfexport.archive.tracked_signatures import TrackedSignatures
from tfexport.archive.writer import write_saved_model
from tfexport.errors import InputError, UnsupportedError
from tfexport.models.weights import Prompting
from tfexport.options import ExportOptions, Match
from tfexport.progress import log, step
from tfexport.sources.encoding import Encoding, read_encoding
from tfexport.sources.kerashub import tokenizers
from tfexport.sources.language import read_chat, read_prompting
from tfexport.sources.packing import Packing, default_length, frame_of, read_packing
from tfexport.sources.source import Source
from tfexport.tokenizer.graph import GraphTokenizer
from tfexport.tokenizer.pipeline import Pipeline
from tfexport.tokenizer.reader import describe
from tfexport.version import VERSION

_LIBRARIES = ("tensorflow", "tensorflow-text", "keras", "keras-hub", "tokenizers", "sentencepiece")


@dataclass(frozen=True)
class Side:
    """A source's tokenizer in one mode."""

    source: Source
    match: Match
    pipeline: Pipeline
    # Start and end tokens and their kin, also where the pipeline does not look for them.
    control_tokens: dict[str, int]

    @classmethod
    def of(cls, source: Source, match: Match | None, parse_special: bool) -> "Side":
        match = match or source.default_match
        whole = source.pipeline(match)
        pipeline = whole if parse_special else whole.without_special_tokens()
        return cls(source, match, pipeline, whole.control_tokens)


class Builder:
    """Reads all that can be refused in `__init__`, so that bad input fails before any writing."""

    def __init__(self, source: Source, teacher: Source | None, options: ExportOptions) -> None:
        self.source, self.options = source, options
        self.parse_special = options.special_tokens == "parse"
        self._limits = Limits.for_text(options.max_text_bytes)
        self.student: Side | None = None
        self.teacher: Side | None = None
        self.prompting: Prompting | None = None
        self.encoding: Encoding | None = None
        self.backbone: Any = None
        self._teacher_is_student = False

        step("Reading the tokenizer")
        if options.cache == "strip":
            self.student = Side.of(source, options.match, self.parse_special)
            self._description = describe(self.student.pipeline)
            self.teacher = self._choose_teacher(teacher)
            self._teacher_description = describe(self.teacher.pipeline)
            self._teacher_is_student = self._teacher_description == self._description
        # The reference for `preprocess`, if KerasHub has one that we can follow.
        self.preprocessor = source.preprocessor
        self.packing = self._read_packing(options.sequence_length)
        if self.packing.length < (frame := len(self.packing.prefix + self.packing.suffix)):
            raise InputError(f"--sequence-length must be at least {frame}, for the special tokens.")
        if self.student and options.with_model and source.has_model:
            step("Loading the model")
            match, pipeline = self.student.match, self.student.pipeline
            self.encoding = read_encoding(source, match, options.sequence_length)
            self.backbone = self.encoding.backbone
            if self.encoding.is_decoder:
                self.prompting = read_prompting(source, self.backbone, match, pipeline)
            else:
                self.packing = self._read_packing(self.encoding.embedder.framing.window)

    def _choose_teacher(self, teacher: Source | None) -> Side:
        if teacher or self.options.teacher_match:
            return Side.of(teacher or self.source, self.options.teacher_match, self.parse_special)
        try:
            side = Side.of(self.source, "original", self.parse_special)
            describe(side.pipeline)
        except UnsupportedError:
            log.info("No original tokenizer can be rebuilt, so align's teacher is the tf-data one")
            return Side.of(self.source, "tf-data", self.parse_special)
        return side

    def _read_packing(self, length: int | None) -> Packing:
        if self.preprocessor is not None:
            try:
                return read_packing(self.preprocessor, length or default_length(self.preprocessor))
            except UnsupportedError:
                if self.source.was_given_preprocessor:
                    raise
                name, self.preprocessor = type(self.preprocessor).__name__, None
                log.warning("%s cannot be served, so preprocess frames as the tokenizer does", name)
        if not self.student:
            return Packing(length or default_length(None))
        publisher, pipeline = self.source.publisher, self.student.pipeline
        pad_id = pipeline.ids.get(publisher.named_token("pad_token") or "", 0) if publisher else 0
        length = length or (publisher and publisher.sequence_length) or default_length(None)
        return Packing(length, *frame_of(pipeline), pad_id)

    def write(self, folder: Path) -> Manifest:
        step("Compiling the graph")
        chat = (
            read_chat(self.source, self.student.match) if self.student and self.prompting else None
        )
        model = None
        if not self.student:
            tokenizer = tokenizers.plain_twin(self.source.tokenizer)
            signatures = TrackedSignatures(tokenizer, self.packing, self._limits).all()
            resources = tokenizers.resources_of(tokenizer)
        else:
            student = GraphTokenizer(self._description)
            signatures, resources = self._token_signatures(student, with_plain=bool(chat))
            if encoding := self.encoding:
                unknown = encoding.landmarks.unknown_token
                encoder = EncoderSignatures(student, encoding.embedder, unknown, self._limits)
                signatures, resources = signatures | encoder.all(), resources + encoder.resources
                if self.prompting:
                    model = self._add_model(student, encoding, self.prompting, signatures)
        first = next(name for name in ("classify", "embed", "tokenize") if name in signatures)
        signatures.setdefault("serving_default", signatures[first])
        step("Writing the SavedModel")
        write_saved_model(folder, signatures, resources, self._limits, with_info=bool(self.student))
        names = [*signatures, *(["info"] if self.student else [])]
        return replace(self._manifest(sorted(names)), model=model, chat=chat)

    def _token_signatures(
        self, student: GraphTokenizer, with_plain: bool
    ) -> tuple[Signatures, list[Any]]:
        teacher = student
        if not self._teacher_is_student:
            teacher = GraphTokenizer(self._teacher_description, beside=student)
        assert self.student and self.teacher
        own, other = (
            Party(tokenizer, side.control_tokens.values())
            for tokenizer, side in ((student, self.student), (teacher, self.teacher))
        )
        tokens = TokenSignatures(student, self.packing, self._limits)
        signatures = tokens.all() | AlignmentSignatures(own, other, self._limits).all()
        signatures |= {"tokenize_plain": tokens.tokenize_plain} if with_plain else {}
        return signatures, student.resources + teacher.resources

    def _add_model(
        self,
        tokenizer: GraphTokenizer,
        encoding: Encoding,
        prompting: Prompting,
        signatures: Signatures,
    ) -> dict[str, Any]:
        model: Any = encoding.embedder.model
        new_tokens = self.options.max_new_tokens
        language = LanguageSignatures(tokenizer, model, prompting, new_tokens, self._limits)
        signatures |= language.all()
        return {
            "architecture": type(self.backbone).__name__,
            "parameters": sum(variable.shape.num_elements() for variable in model[1].variables),
            "context_window": prompting.context_window,
            "max_new_tokens": new_tokens,
            "prompt_prefix": list(prompting.prefix),
            "end_ids": list(prompting.end_ids),
        }

    def _manifest(self, signatures: list[str]) -> Manifest:
        teacher = None
        if self.student and self.teacher:
            tokenizer = {
                "vocabulary_size": len(self.student.pipeline.ids),
                "fingerprint": _fingerprint(self.student.pipeline),
            }
            teacher = {
                "source": self.teacher.source.origin,
                "match": self.teacher.match,
                "identical": self._teacher_is_student,
            }
        else:
            tokenizer = {"vocabulary_size": self.source.tokenizer.vocabulary_size()}
        return Manifest(
            name=self.source.name,
            source=self.source.origin,
            match=self.student.match if self.student else "keras-graph",
            special_tokens=self.options.special_tokens,
            tokenizer=tokenizer,
            teacher=teacher,
            model=None,
            chat=None,
            encoder=self.encoding.encoder_facts() if self.encoding else None,
            classifier=self.encoding.classifier_facts() if self.encoding else None,
            limits=asdict(self._limits) | {"sequence_length": self.packing.length},
            signatures=signatures,
            libraries={"tfexport": VERSION} | {name: version(name) for name in _LIBRARIES},
        )


def _fingerprint(pipeline: Pipeline) -> str:
    """Equal for equal entries and merges, whatever order a file lists the entries in."""
    model = pipeline.config["model"]
    scores = model["vocab"] if isinstance(model["vocab"], list) else model.get("proto")
    content = [sorted(pipeline.ids.items()), model.get("merges", scores)]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()
