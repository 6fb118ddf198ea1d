"""Describes where a model's generation starts and stops, and how its tokens become text."""

from collections.abc import Callable
from dataclasses import dataclass

from tfexport.tokenizer.input_template import InputTemplate
from tfexport.tokenizer.pipeline import Pipeline


@dataclass(frozen=True)
class GenerationSettings:
    """Holds what is fixed for a model's generation, as opposed to a request's options."""

    # How a prompt is framed. Its `length` is the context window: a longer prompt is refused, never
    # cut.
    prompt: InputTemplate
    # A sequence-to-sequence decoder's first input. In other models, it replaces an empty prompt.
    start_id: int | None
    # Any of these tokens ends a completion.
    end_ids: tuple[int, ...]
    # A sequence-to-sequence model's first new token, whatever the logits say.
    forced_first_id: int | None = None
    # A completion's text leaves these special tokens out, as `skip_special_tokens` does.
    skipped_ids: tuple[int, ...] = ()
    # This is Transformers' `clean_up_tokenization_spaces`.
    cleans_spaces: bool = False
    # Whether a completion loses the white space at its end, as Marian's does.
    strips_spaces: bool = False
    # The vocabulary of the completions, where that is not the prompts'.
    target_pipeline: Pipeline | None = None
    # The source tokenizer's way from ids to text in Python, which completions are checked against.
    decode: Callable[[list[int]], str] | None = None
