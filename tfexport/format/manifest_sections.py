"""These are the manifest's sections. docs/reference/format.md describes their fields."""

from dataclasses import dataclass, field
from typing import Any

from tfexport.format.limits import Limits
from tfexport.format.signature_record import Input


@dataclass(frozen=True)
class SourceInfo:
    """This names the source as it was `requested`, and what was really `used`."""

    requested: str
    used: str
    revision: str | None = None


@dataclass(frozen=True)
class TokenizerInfo:
    """This describes the tokenizer. One that keeps Keras's own graph has only its size."""

    vocabulary_size: int
    # A hash of the entries and merges.
    fingerprint: str | None = None
    # The ids that go before a text, or None where they are not known.
    prefix: list[int] | None = None
    end_id: int | None = None
    # The Transformers class or the Keras layer that it follows, if either.
    transformers_class: str | None = None
    layer: str | None = None


@dataclass(frozen=True)
class TeacherInfo:
    """This describes the other tokenizer of `align`."""

    source: SourceInfo
    match: str
    identical: bool


@dataclass(frozen=True)
class LanguageModelInfo:
    """This describes a model that generates, and how its prompts start and its completions end."""

    architecture: str
    parameters: int
    context_window: int
    # The most tokens that `serving_default` generates.
    max_new_tokens: int
    prompt_prefix: list[int]
    prompt_suffix: list[int]
    end_ids: list[int]
    # Only a sequence-to-sequence model has this.
    decoder_start_id: int | None
    empty_prompt_id: int | None
    forced_first_id: int | None
    # A completion's text leaves these out.
    skipped_ids: list[int]
    cleans_spaces: bool
    # The checkpoint's generation settings that the export does not apply.
    unapplied_defaults: dict[str, Any]
    strips_spaces: bool = False
    # The checkpoint's generation settings that a row of `complete` gets unless it has its own.
    generation_defaults: dict[str, Any] = field(default_factory=dict)
    max_beams: int = 1

    @property
    def is_seq2seq(self) -> bool:
        return self.decoder_start_id is not None


@dataclass(frozen=True)
class ChatInfo:
    """This holds a chat template, and all that a client needs to turn its text into ids."""

    template: str
    # The names of special tokens that a template may use, such as `eos_token`.
    variables: dict[str, Any]
    # The id of each token that no message may spell.
    special_tokens: dict[str, int]
    tool_template: str | None = None
    # Those of `special_tokens` that the tokenizer does not call special.
    turn_markers: list[str] = field(default_factory=list)
    # The tokens that take the white space before them, and those that take what follows.
    lstrip: list[str] = field(default_factory=list)
    rstrip: list[str] = field(default_factory=list)
    # Whether a prompt's first text gets a space before it.
    opens_with_space: bool = False


@dataclass(frozen=True)
class EncoderInfo:
    """This describes the model behind `embed`, and the tokens that `tfexport inspect` needs."""

    architecture: str
    parameters: int
    width: int
    # The most tokens that it reads of a text, with `prefix` and `suffix`.
    window: int
    is_decoder: bool
    prefix: list[int]
    suffix: list[int]
    sentence_pooling: list[str] | None
    unknown_token: str
    unknown_id: int
    has_unknown: bool
    has_end: bool
    special_tokens: list[str]
    byte_level: bool
    added_ids: list[int]


@dataclass(frozen=True)
class ClassifierInfo:
    """This describes the head of `classify`."""

    labels: list[str]
    # It is `softmax`, `sigmoid`, or `none` for a regression.
    activation: str
    looks_trained: bool
    # It is `linear`, `sigmoid` or `tanh`, `unknown` for an export that does not say, and None
    # for a CrossEncoder that scores in a way of its own.
    rerank_activation: str | None


@dataclass(frozen=True)
class TokenHeadInfo:
    """This describes a head that reads each token. Its `kind` is the name of its signature."""

    kind: str
    # These three are for `tag`.
    labels: list[str] = field(default_factory=list)
    marks_subwords: bool = False
    unknown_id: int | None = None
    # Whether `answer` may find that the context has none.
    no_answer: bool | None = None
    # These two are for `fill_mask`.
    mask_token: str | None = None
    mask_id: int | None = None


@dataclass(frozen=True)
class SentenceInfo:
    """This describes `encode`, in the words of sentence-transformers."""

    dimensions: int
    pooling: list[str]
    normalize: bool
    prompts: dict[str, str]
    default_prompt_name: str | None
    include_prompt: bool
    do_lower_case: bool
    # The length of the longest prompt.
    prompt_tokens: int


@dataclass(frozen=True)
class SparseInfo:
    """This describes `encode_sparse`, whose `dimensions` are the model's vocabulary."""

    dimensions: int
    # It is `max` or `sum`.
    pooling: str
    prompts: dict[str, str]
    default_prompt_name: str | None


@dataclass(frozen=True)
class GraphInfo:
    """This says how the model runs. Its `kind` is `tuned` or `traced`."""

    kind: str
    # Whether the source could also take images or sound.
    text_only: bool = False
    dtype: str = "float32"
    speculation: bool = False
    prefix_cache: bool = False
    # Why the graph is traced.
    reason: str | None = None
    # How a traced graph pads its rows: `longest`, `full` or `none`.
    padding: str | None = None
    # How a decoder that was traced from PyTorch runs: `chunks`, `tokens` or `no_cache`.
    stepping: str | None = None


@dataclass(frozen=True)
class TensorInfo:
    """This is an input or an output of `predict`. Its `shape` leaves out the batch axis."""

    dtype: str
    shape: list[int]


@dataclass(frozen=True)
class PredictorInfo:
    """This describes the user's own Keras model behind `predict`."""

    architecture: str
    parameters: int
    inputs: dict[str, TensorInfo]
    outputs: dict[str, TensorInfo]
    # Valid values to try, for each input that accepts only certain values.
    examples: dict[str, list[Any]]
    tolerance: float

    @property
    def signature_inputs(self) -> dict[str, Input]:
        return {
            name: Input(tensor.dtype, 1 + len(tensor.shape), tuple(tensor.shape))
            for name, tensor in self.inputs.items()
        }


@dataclass(frozen=True)
class RowMemory:
    """This is the memory that the longest row takes, which has `tokens` tokens."""

    tokens: int
    cache_bytes: int
    activation_bytes: int


@dataclass(frozen=True, kw_only=True)
class ExportLimits(Limits):
    """These are the limits on a request, and the width of `preprocess`."""

    sequence_length: int


@dataclass(frozen=True)
class ModelReferenceInfo:
    """This names what the model's answers were compared with."""

    library: str
    description: str


@dataclass(frozen=True)
class CorpusCheck:
    """This counts the user's `texts` whose ids were checked, and those `sampled` for answers."""

    texts: int
    sampled: int


@dataclass(frozen=True)
class VerificationInfo:
    """This counts the cases on which the export was compared with Python."""

    passed: bool
    corpus: CorpusCheck
    texts: int
    prompts: int
    embeddings: int
    predictions: int
    # The number of cases for each signature.
    task_cases: dict[str, int]
    model_reference: ModelReferenceInfo | None
    # For each other match, on how many of the `texts` it gives other ids.
    other_matches_differ_on: dict[str, int]
    # For bfloat16, how far the export is from float32.
    distance: dict[str, float] | None = None
