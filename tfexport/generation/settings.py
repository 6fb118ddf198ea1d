"""Where a model's generation starts and stops."""

from dataclasses import dataclass

from tfexport.tokenizer.template import InputTemplate


@dataclass(frozen=True)
class GenerationSettings:
    # Its `length` is the context window. A longer prompt is refused, never cut.
    prompt: InputTemplate
    # A sequence-to-sequence decoder's first input. Elsewhere, what stands in for an empty prompt.
    start_id: int | None
    end_ids: tuple[int, ...]
    # A sequence-to-sequence model's first new token, whatever the logits say. It spells nothing.
    forced_first_id: int | None = None
