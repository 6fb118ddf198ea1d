"""Declares the request bodies.

A field that is not declared here is refused. So is a value that the gateway would not honour.
"""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tfexport.client.entities import Aggregation
from tfexport.client.zero_shot import DEFAULT_HYPOTHESIS
from tfexport.format.options import INT32_MAX
from tfexport.format.signatures import DEFAULT_OVERLAP
from tfexport.serve.gateway.errors import unsupported

MAX_CHOICES = 128
_MAX_ROWS = 2048
_MAX_MESSAGES = 4096
_MAX_STOP_STRINGS = 16
_MAX_TOP_LOGPROBS = 20
# OpenAI's API allows a `top_p` of 0 and an export does not. This keeps only the likeliest token.
_MIN_TOP_P = 1e-30

Count = Annotated[int, Field(ge=0, le=INT32_MAX)]
Text = Annotated[str, Field(min_length=1)]

Item = TypeVar("Item")
# Without `fail_fast`, each item would get an error of its own for each branch of a union.
ListOf = Annotated[list[Item], Field(min_length=1, fail_fast=True)]
Rows = Annotated[ListOf[Item], Field(max_length=_MAX_ROWS)]
Ids = ListOf[Count]


class StrictModel(BaseModel):
    """This is the base of each body, and of each object inside one."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    # These fields change no answer, so they are accepted and dropped.
    ignored_fields: ClassVar[tuple[str, ...]] = ()
    # These fields are not supported, but are accepted at the values that would change no answer.
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_no_ops(cls, data: Any) -> Any:
        """Drops the fields that are null or change nothing."""
        if not isinstance(data, dict):
            return data
        fields = {
            name: value
            for name, value in data.items()
            if value is not None and name not in cls.ignored_fields
        }
        for name, no_ops in cls.no_op_values.items():
            if name in fields and fields.pop(name) not in no_ops:
                raise unsupported(name)
        # Each unknown field would get an error of its own, and one is enough.
        first_unknown = next((name for name in fields if name not in cls.model_fields), None)
        return {
            name: value
            for name, value in fields.items()
            if name in cls.model_fields or name == first_unknown
        }


class Body(StrictModel):
    """Holds the fields that every route takes."""

    ignored_fields: ClassVar[tuple[str, ...]] = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
    )
    # `model` may be left out where the gateway has one model.
    model: str | None = None


class TruncatingBody(Body):
    """This is the base for routes that may truncate a text to the model's window."""

    # This field comes from Text Embeddings Inference. The gateway's `--truncate` sets its default.
    truncate: bool = False


class StreamOptions(StrictModel):
    """This is OpenAI's `stream_options`."""

    ignored_fields = ("include_obfuscation",)
    include_usage: bool = False


class GenerationBody(Body):
    """Holds the fields that chats and completions share."""

    ignored_fields = (
        *Body.ignored_fields,
        "prompt_cache_key",
        "prompt_cache_retention",
        "parallel_tool_calls",
        "prediction",
    )
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {
        "frequency_penalty": (0,),
        "presence_penalty": (0,),
        "logit_bias": ({},),
        "suffix": ("",),
        "tools": ([],),
        "functions": ([],),
        "tool_choice": ("none", "auto"),
        "function_call": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
    }
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=_MAX_STOP_STRINGS, fail_fast=True)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These two fields come from vLLM. Its `top_k` of -1 means no limit, as 0 does for an export.
    top_k: Annotated[int, Field(ge=-1, le=INT32_MAX)] = 0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1

    def options(self, choice_index: int) -> dict[str, Any]:
        """Returns the generation options of one of a prompt's `n` choices. Their seeds differ."""
        return {
            "temperature": self.temperature,
            "top_p": max(self.top_p, _MIN_TOP_P),
            "top_k": max(self.top_k, 0),
            "repetition_penalty": self.repetition_penalty,
            "seed": -1 if self.seed is None else (self.seed + choice_index) % (INT32_MAX + 1),
            "stop_strings": [self.stop] if isinstance(self.stop, str) else self.stop,
        }


class TextPart(StrictModel):
    """This is one item of a message's `content`."""

    type: Literal["text"]
    text: str


class Message(StrictModel):
    """This is one message of a conversation."""

    # A client sends an earlier reply back as it got it, with these empty fields.
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {"annotations": ([],), "tool_calls": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(max_length=_MAX_ROWS, fail_fast=True)]
    name: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, Any]:
        """Returns the message as a chat template takes it."""
        parts = self.content
        content = parts if isinstance(parts, str) else "".join(part.text for part in parts)
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": content}


Messages = Annotated[ListOf[Message], Field(max_length=_MAX_MESSAGES)]


class ChatCompletion(GenerationBody):
    """This is the body of `/v1/chat/completions`."""

    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)] = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


class Completion(GenerationBody):
    """This is the body of `/v1/completions`."""

    prompt: str | Rows[str] | Ids | Rows[Ids] = ""
    max_tokens: Count | None = 16
    logprobs: Annotated[int, Field(ge=0, le=_MAX_TOP_LOGPROBS)] | None = None
    echo: bool = False
    best_of: Annotated[int, Field(ge=1)] | None = None


class Embeddings(TruncatingBody):
    """This is the body of `/v1/embeddings`."""

    input: Text | Rows[Text] | Ids | Rows[Ids]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    # This field comes from Text Embeddings Inference.
    prompt_name: str | None = None


class EmbedSparse(TruncatingBody):
    """This is the body of `/embed_sparse`, as in Text Embeddings Inference."""

    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {
        "truncation_direction": ("Right", "right")
    }
    inputs: Text | Rows[Text]
    prompt_name: str | None = None


class Document(StrictModel):
    """This is a document to rerank that is sent as an object."""

    text: str


class Rerank(Body):
    """This is the body of `/v1/rerank`."""

    query: str
    documents: Rows[str | Document]
    top_n: Count = 0
    return_documents: bool = True


class Classify(TruncatingBody):
    """This is the body of `/classify`."""

    input: str | Rows[str]


class Predict(TruncatingBody):
    """This is the body of `/predict`."""

    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {
        "truncation_direction": ("Right", "right")
    }
    # A classifier takes texts and pairs, and a Keras model takes texts or objects.
    inputs: str | dict[str, Any] | Rows[str] | Rows[Rows[str]] | Rows[dict[str, Any]]
    raw_scores: bool = False


class ZeroShotParameters(StrictModel):
    """Holds the options of Transformers' zero-shot classification pipeline."""

    candidate_labels: Text | Rows[Text]
    hypothesis_template: str = DEFAULT_HYPOTHESIS
    multi_label: bool = False


class ZeroShot(TruncatingBody):
    """This is the body of `/zero_shot`."""

    inputs: str | Rows[str]
    parameters: ZeroShotParameters


class EntityParameters(StrictModel):
    """Holds the options of Transformers' token classification pipeline."""

    aggregation_strategy: Aggregation = "simple"
    stride: Count = DEFAULT_OVERLAP


class Entities(Body):
    """This is the body of `/entities`."""

    inputs: str | Rows[str]
    parameters: EntityParameters = EntityParameters()


class Question(StrictModel):
    """Holds a question, and the text in which to find its answer."""

    question: str
    context: str


class AnswerParameters(StrictModel):
    """Holds the options of Transformers' question answering pipeline."""

    doc_stride: Count = DEFAULT_OVERLAP


class Answer(Body):
    """This is the body of `/answer`."""

    inputs: Question | Rows[Question]
    parameters: AnswerParameters = AnswerParameters()


class FillMask(TruncatingBody):
    """This is the body of `/fill_mask`."""

    inputs: str | Rows[str]


class Tokenize(Body):
    """This is the body of `/tokenize`. It takes one of `prompt`, `messages` and `inputs`."""

    prompt: str | None = None
    messages: Messages | None = None
    inputs: str | Rows[str] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


class Detokenize(Body):
    """This is the body of `/detokenize`."""

    tokens: Annotated[list[Count], Field(fail_fast=True)]


class Align(Body):
    """This is the body of `/align`."""

    inputs: str | Rows[str]
