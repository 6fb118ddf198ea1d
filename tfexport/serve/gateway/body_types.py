"""Declares the base class and the bounded types that request bodies are made of."""

from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tfexport.format.options import INT32_MAX
from tfexport.serve.gateway.errors import unsupported

MAX_ROWS = 2048

Count = Annotated[int, Field(ge=0, le=INT32_MAX)]
Text = Annotated[str, Field(min_length=1)]

Item = TypeVar("Item")
# Without `fail_fast`, each item would get an error of its own for each branch of a union.
ListOf = Annotated[list[Item], Field(min_length=1, fail_fast=True)]
Rows = Annotated[ListOf[Item], Field(max_length=MAX_ROWS)]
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
        known = {field.alias or name for name, field in cls.model_fields.items()}
        first_unknown = next((name for name in fields if name not in known), None)
        return {name: x for name, x in fields.items() if name in known or name == first_unknown}
