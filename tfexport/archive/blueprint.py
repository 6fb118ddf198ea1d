"""All that an export is made from."""

from typing import Any

from tfexport.errors import InputError, UnsupportedError
from tfexport.models.weights import Prompting
from tfexport.options import ExportOptions
from tfexport.progress import log, step
from tfexport.sources.encoding import Encoding, read_encoding
from tfexport.sources.language import read_prompting
from tfexport.sources.packing import Packing, default_length, frame_of, read_packing
from tfexport.sources.side import Side
from tfexport.sources.source import Source
from tfexport.tokenizer.reader import describe


class Blueprint:
    """Reads all that can be refused in `__init__`, so that bad input fails before any writing."""

    def __init__(self, source: Source, teacher: Source | None, options: ExportOptions) -> None:
        self.source, self.options = source, options
        self.parse_special = options.special_tokens == "parse"
        self.limits = options.limits
        self.student: Side | None = None
        self.teacher: Side | None = None
        self.prompting: Prompting | None = None
        self.encoding: Encoding | None = None
        self.backbone: Any = None
        self.teacher_is_student = False

        step("Reading the tokenizer")
        if options.cache == "strip":
            self.student = Side.of(source, options.match, self.parse_special)
            self.description = describe(self.student.pipeline)
            self.teacher = self._choose_teacher(teacher)
            self.teacher_description = describe(self.teacher.pipeline)
            self.teacher_is_student = self.teacher_description == self.description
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
