"""Declares the request bodies.

A field that is not declared here is refused. So is a value that the gateway would not honour.
"""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from tfexport.client.entities import Aggregation
from tfexport.client.zero_shot import DEFAULT_HYPOTHESIS
from tfexport.format.options import INT32_MAX
from tfexport.format.signatures import DEFAULT_OVERLAP
from tfexport.serve.gateway.body_types import MAX_ROWS, Count, Ids, Rows, StrictModel, Text
from tfexport.serve.gateway.chat_bodies import AllowedToolsChoice, Messages, NamedTool, Tools
from tfexport.serve.gateway.errors import ApiError

MAX_CHOICES = 128
_MAX_STOP_STRINGS = 16
_MAX_TOP_LOGPROBS = 20
# OpenAI's API allows a `top_p` of 0 and an export does not. This keeps only the likeliest token.
_MIN_TOP_P = 1e-30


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


class JsonSchema(StrictModel):
    """This is the `json_schema` of a `response_format`. A reply is held to it, strict or not."""

    ignored_fields = ("name", "description", "strict")
    # pydantic's models have a method of the name `schema`.
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(StrictModel):
    """This is OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GenerationBody(Body):
    """Holds the fields that chats and completions share. None leaves one to the checkpoint."""

    ignored_fields = (
        *Body.ignored_fields,
        "prompt_cache_key",
        "prompt_cache_retention",
        "prediction",
    )
    no_op_values: ClassVar[dict[str, tuple[Any, ...]]] = {
        "suffix": ("",),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
    }
    max_tokens: Count | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    seed: int | None = None
    stop: str | Annotated[list[str], Field(max_length=_MAX_STOP_STRINGS, fail_fast=True)] = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0
    # The export checks the ids and the biases.
    logit_bias: dict[str, Any] = Field(default_factory=dict, max_length=MAX_ROWS)
    response_format: ResponseFormat = ResponseFormat(type="text")
    # These fields come from vLLM. Its `top_k` of -1 means no limit, as 0 does for an export.
    top_k: Annotated[int, Field(ge=-1, le=INT32_MAX)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_tokens: Count | None = None

    @property
    def json_schema(self) -> dict[str, Any] | None:
        """This is the schema that `response_format` asks for, if any."""
        wanted = self.response_format
        if wanted.type != "json_schema":
            return {"type": "object"} if wanted.type == "json_object" else None
        if not wanted.json_schema:
            raise ApiError("response_format lacks its json_schema.", "response_format")
        return wanted.json_schema.definition

    def options(self, choice_index: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the options of one of a prompt's `n` choices. `defaults` are the model's."""
        temperature = self.temperature
        options = {
            # A request samples unless it says otherwise, as in OpenAI's API.
            "temperature": defaults.get("temperature", 1) if temperature is None else temperature,
            "top_p": None if self.top_p is None else max(self.top_p, _MIN_TOP_P),
            "top_k": None if self.top_k is None else max(self.top_k, 0),
            "repetition_penalty": self.repetition_penalty,
            "min_p": self.min_p,
            "min_new_tokens": self.min_tokens,
            "presence_penalty": self.presence_penalty or None,
            "frequency_penalty": self.frequency_penalty or None,
            "logit_bias": self.logit_bias or None,
            "seed": -1 if self.seed is None else (self.seed + choice_index) % (INT32_MAX + 1),
            "stop_strings": [self.stop] if isinstance(self.stop, str) else self.stop,
        }
        return {name: value for name, value in options.items() if value is not None}


class ChatCompletion(GenerationBody):
    """This is the body of `/v1/chat/completions`."""

    messages: Messages
    tools: Tools = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    # These two fields come from vLLM.
    add_generation_prompt: bool = True
    continue_final_message: bool = False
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
