"""A source's tokenizer in one mode."""

from dataclasses import dataclass

from tfexport.options import Match
from tfexport.sources.source import Source
from tfexport.tokenizer.pipeline import Pipeline


@dataclass(frozen=True)
class Side:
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
