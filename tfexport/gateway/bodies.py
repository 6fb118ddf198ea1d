"""The request bodies. A field that is not here, or that is here and not followed, is refused."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tfexport.gateway.errors import unsupported
from tfexport.options import INT32_MAX

MOST_CHOICES = 128
Count = Annotated[int, Field(ge=0, le=INT32_MAX)]
Text = Annotated[str, Field(min_length=1)]
Ids = Annotated[list[Count], Field(min_length=1)]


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
        return given


class Body(Part):
    ignored: ClassVar[tuple[str, ...]] = (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
    )
    model: str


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
    stop: str | Annotated[list[str], Field(max_length=16)] = ""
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
    content: str | list[TextPart]
    name: str | None = None
    reasoning_content: str | None = None

    def for_template(self) -> dict[str, Any]:
        parts = self.content
        content = parts if isinstance(parts, str) else "".join(part.text for part in parts)
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": content}


class ChatCompletion(Generating):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)


class Completion(Generating):
    prompt: (
        str
        | Annotated[list[str], Field(min_length=1)]
        | Ids
        | Annotated[list[Ids], Field(min_length=1)]
    ) = ""
    max_tokens: Count | None = 16
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False
    best_of: Annotated[int, Field(ge=1)] | None = None


class Embeddings(Body):
    input: Text | Annotated[list[Text], Field(min_length=1, max_length=2048)] | Ids | list[Ids]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    # These two are Text Embeddings Inference's.
    prompt_name: str | None = None
    truncate: bool = False


class Document(Part):
    text: str


class Rerank(Body):
    query: str
    documents: Annotated[list[str | Document], Field(min_length=1, max_length=2048)]
    top_n: Count = 0
    return_documents: bool = True
