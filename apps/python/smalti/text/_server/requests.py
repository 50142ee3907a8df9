"""The bodies of requests. A parameter that is not listed here is refused by name."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
import pydantic_core
from pydantic import BeforeValidator, Field

from smalti.text._server.refusal import Refusal

MOST_TEXTS = 2048


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)
    neutral: ClassVar[Mapping[str, object]] = {}
    """Parameters that are not implemented, each with the value that asks for nothing."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _omit_nulls(cls, value: object) -> object:
        """To OpenAI, a null is a parameter that is not given."""
        if not isinstance(value, dict):
            return value
        value = {name: it for name, it in value.items() if it not in (None, cls.neutral.get(name))}
        # All but the first that is unknown are left out, since each would cost an error.
        known = {field.alias or name for name, field in cls.model_fields.items()}
        unknown = [name for name in value if name not in known]
        for name in unknown[1:]:
            del value[name]
        return value

    @classmethod
    def parse(cls, body: bytearray) -> Self:
        try:
            value = pydantic_core.from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
        except ValueError as error:
            reason = str(error).replace("recursion limit exceeded", "it nests over 200 deep")
            raise Refusal(400, f"the body is not valid JSON: {reason}") from None
        try:
            return cls.model_validate(value)
        except pydantic.ValidationError as error:
            raise _refusal_of(error.errors(include_input=False, include_url=False)) from None


def _refusal_of(errors: list[pydantic_core.ErrorDetails]) -> Refusal:
    # Of a union's errors, the deepest is from the member that came closest.
    error = max(
        errors, key=lambda it: len(it["loc"]) if it["loc"][:1] == errors[0]["loc"][:1] else 0
    )
    steps = [it for it in error["loc"] if not _is_member_of_union(it)]
    name = "".join(f"[{it}]" if isinstance(it, int) else f".{it}" for it in steps).lstrip(".")
    if error["type"] == "extra_forbidden":
        message = f'the parameter "{name}" is not supported'
        return Refusal(400, message, param=name, code="unsupported_parameter")
    if error["type"] == "model_type":
        error["msg"] = "Input should be an object"
    message = error["msg"].removeprefix("Value error, ")
    return Refusal(400, f"{name or 'the body'}: {message}", param=name or None)


def _is_member_of_union(step: str | int) -> bool:
    """Pydantic puts the member's type, such as list[int], in an error's location."""
    return isinstance(step, str) and (step in ("str", "constrained-str") or step.endswith("]"))


def as_list(value: object) -> object:
    """One text, or one list of tokens, is a list of one."""
    is_tokens = isinstance(value, list) and value and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_tokens else value


def items(least: int, most: int | None) -> Any:  # noqa: ANN401
    """The constraint on a list, whose checking stops at the first item that is wrong."""
    return Field(min_length=least, max_length=most, fail_fast=True)


Text = str | Annotated[list[int], items(1, None)]
Texts = Annotated[list[Text], items(1, MOST_TEXTS), BeforeValidator(as_list)]


class ModelRequest(Body):
    model: str
    user: str = ""
    """Identifies the end user to a proxy. It never changes an answer."""


class EmbeddingRequest(ModelRequest):
    input: Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)


class RerankRequest(ModelRequest):
    query: str
    documents: Annotated[list[str], items(1, MOST_TEXTS)]
    top_n: int | None = Field(None, ge=1)
    return_documents: bool = True
