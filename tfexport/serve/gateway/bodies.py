"""The request bodies. A field that is not here, or that is here and not followed, is refused."""

from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tfexport.client.entities import Aggregation
from tfexport.format.options import INT32_MAX
from tfexport.format.signatures import DEFAULT_OVERLAP
from tfexport.serve.gateway.errors import unsupported

MOST_CHOICES, _MOST_ROWS, _MOST_MESSAGES = 128, 2048, 4096
Count = Annotated[int, Field(ge=0, le=INT32_MAX)]
Text = Annotated[str, Field(min_length=1)]

Item = TypeVar("Item")
# Without `fail_fast`, each item would get an error of its own for each branch of a union.
ListOf = Annotated[list[Item], Field(min_length=1, fail_fast=True)]
Rows = Annotated[ListOf[Item], Field(max_length=_MOST_ROWS)]
Ids = ListOf[Count]


class Part(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    # Fields that change no answer, and those that change none at these values.
    ignored: ClassVar[tuple[str, ...]] = ()
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_no_ops(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {k: x for k, x in given.items() if x is not None and k not in cls.ignored}
        for name, values in cls.neutral.items():
            if given.pop(name, values[0]) not in values:
                raise unsupported(name)
        # Each unknown field would get an error of its own, and one is enough.
        unknown = next((name for name in given if name not in cls.model_fields), None)
        return {k: x for k, x in given.items() if k in cls.model_fields or k == unknown}


class Body(Part):
    ignored: ClassVar[tuple[str, ...]] = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
    )
    # It may be left out where the gateway has one model.
    model: str | None = None


class Truncating(Body):
    # This is Text Embeddings Inference's. The gateway's `--truncate` sets its default.
    truncate: bool = False


class StreamOptions(Part):
    ignored = ("include_obfuscation",)
    include_usage: bool = False


class Generating(Body):
    ignored = (
        *Body.ignored,
        "prompt_cache_key",
        "prompt_cache_retention",
        "parallel_tool_calls",
        "prediction",
    )
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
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
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] = 1
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=16, fail_fast=True)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These two are vLLM's. Its -1 is our 0.
    top_k: Annotated[int, Field(ge=-1, le=INT32_MAX)] = 0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1

    def options(self, choice: int) -> dict[str, Any]:
        return {
            "temperature": self.temperature,
            "top_p": max(self.top_p, 1e-30),
            "top_k": max(self.top_k, 0),
            "repetition_penalty": self.repetition_penalty,
            "seed": -1 if self.seed is None else (self.seed + choice) % 2**31,
            "stop_strings": [self.stop] if isinstance(self.stop, str) else self.stop,
        }


class TextPart(Part):
    type: Literal["text"]
    text: str


class Message(Part):
    # A client sends a reply back as it got it.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"annotations": ([],), "tool_calls": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart], Field(max_length=_MOST_ROWS, fail_fast=True)]
    name: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, Any]:
        parts = self.content
        content = parts if isinstance(parts, str) else "".join(part.text for part in parts)
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": content}


Messages = Annotated[ListOf[Message], Field(max_length=_MOST_MESSAGES)]


class ChatCompletion(Generating):
    messages: Messages
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


class Completion(Generating):
    prompt: str | Rows[str] | Ids | Rows[Ids] = ""
    max_tokens: Count | None = 16
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False
    best_of: Annotated[int, Field(ge=1)] | None = None


class Embeddings(Truncating):
    input: Text | Rows[Text] | Ids | Rows[Ids]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    # This is Text Embeddings Inference's.
    prompt_name: str | None = None


class Document(Part):
    text: str


class Rerank(Body):
    query: str
    documents: Rows[str | Document]
    top_n: Count = 0
    return_documents: bool = True


class Classify(Truncating):
    input: str | Rows[str]


class Predict(Truncating):
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {"truncation_direction": ("Right", "right")}
    # A classifier takes texts and pairs, and a Keras model takes texts or objects.
    inputs: str | dict[str, Any] | Rows[str] | Rows[Rows[str]] | Rows[dict[str, Any]]
    raw_scores: bool = False


class EntityParameters(Part):
    aggregation_strategy: Aggregation = "simple"
    stride: Count = DEFAULT_OVERLAP


class Entities(Body):
    inputs: str | Rows[str]
    parameters: EntityParameters = EntityParameters()


class Question(Part):
    question: str
    context: str


class AnswerParameters(Part):
    doc_stride: Count = DEFAULT_OVERLAP


class Answer(Body):
    inputs: Question | Rows[Question]
    parameters: AnswerParameters = AnswerParameters()


class FillMask(Truncating):
    inputs: str | Rows[str]


class Tokenize(Body):
    prompt: str | None = None
    messages: Messages | None = None
    inputs: str | Rows[str] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


class Detokenize(Body):
    tokens: Annotated[list[Count], Field(fail_fast=True)]


class Align(Body):
    inputs: str | Rows[str]
