"""Where a model's generation starts and stops, and how its tokens become text."""

from collections.abc import Callable
from dataclasses import dataclass

from tfexport.tokenizer.input_template import InputTemplate


@dataclass(frozen=True)
class GenerationSettings:
    # Its `length` is the context window. A longer prompt is refused, never cut.
    prompt: InputTemplate
    # A sequence-to-sequence decoder's first input. Elsewhere, what stands in for an empty prompt.
    start_id: int | None
    end_ids: tuple[int, ...]
    # A sequence-to-sequence model's first new token, whatever the logits say.
    forced_first_id: int | None = None
    # A completion's text leaves these special tokens out, as `skip_special_tokens` does.
    skipped_ids: tuple[int, ...] = ()
    # Transformers' `clean_up_tokenization_spaces`.
    cleans_spaces: bool = False
    # Python's own way from ids to text, which completions are checked against.
    decode: Callable[[list[int]], str] | None = None
