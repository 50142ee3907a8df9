"""The bodies of /v1/chat/completions and /v1/completions."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic_core
from pydantic import BeforeValidator, Field, model_validator

from smalti._generation import Sampling
from smalti.text._models.choice import Prompt, Wishes
from smalti.text._models.decoder import Decoder
from smalti.text._models.grammar import Schema, Tool
from smalti.text._server.refusal import Refusal
from smalti.text._server.requests import Body, ModelRequest, Texts, as_list, items

MOST_CHOICES = 128
_Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Count = Annotated[int, Field(ge=1, lt=2**31)]


class StreamOptions(Body):
    neutral: ClassVar[Mapping[str, object]] = {"include_obfuscation": False}
    include_usage: bool = False


class SampledRequest(ModelRequest):
    neutral: ClassVar[Mapping[str, object]] = {"logit_bias": {}}
    max_tokens: _Count | None = None
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: Annotated[list[_Stop], items(0, 16), BeforeValidator(as_list)] = Field([])
    stream: bool = False
    stream_options: StreamOptions | None = None
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    # These are vLLM's additions.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0, le=100)
    ignore_eos: bool = False

    @model_validator(mode="after")
    def _check_stream(self) -> Self:
        if self.stream_options and not self.stream:
            raise Refusal(400, "stream_options needs stream", param="stream_options")
        return self

    def _wishes(self, model: Decoder, max_tokens: int | None, logprobs: int | None) -> Wishes:
        given = {it.name: getattr(self, it.name) for it in dataclasses.fields(Sampling)}
        if self.top_k == -1:
            given["top_k"] = 0
        if self.top_p == 0:  # Which leaves the likeliest token
            given |= {"top_p": 1, "top_k": 1}
        given = {name: it for name, it in given.items() if it is not None}
        return Wishes(
            sampling=dataclasses.replace(model.sampling, **given),
            max_tokens=max_tokens,
            stop=self.stop,
            logprobs=logprobs,
            ignore_eos=self.ignore_eos,
        )


class CompletionRequest(SampledRequest):
    neutral: ClassVar[Mapping[str, object]] = {
        **SampledRequest.neutral,
        "best_of": 1,
        "echo": False,
        "suffix": "",
    }
    prompt: Texts
    logprobs: int | None = Field(None, ge=0, le=20)

    def prepare(self, model: Decoder) -> tuple[list[Prompt], Wishes]:
        if len(self.prompt) * self.n > MOST_CHOICES:
            raise Refusal(400, f"the prompts times n are over {MOST_CHOICES}", param="prompt")
        prompts = list(map(model.text_prompt, self.prompt))
        room = model.context_length - max(len(it.tokens) for it in prompts)
        max_tokens = self.max_tokens or max(1, min(16, room))  # OpenAI's default is 16
        return prompts, self._wishes(model, max_tokens, self.logprobs)


class TextPart(Body):
    type: Literal["text"]
    text: str


def _as_parts(value: object) -> object:
    if isinstance(value, list):
        kinds = [it.get("type", "text") for it in value if isinstance(it, dict)]
        if other := next((kind for kind in kinds if kind != "text"), None):
            raise ValueError(f"content of the type {json.dumps(other)} is not supported")
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class CalledFunction(Body):
    name: _Name
    arguments: str

    def for_template(self) -> dict[str, Any]:
        try:
            arguments = pydantic_core.from_json(self.arguments or "{}")
        except ValueError as error:
            message = f"the arguments of a call of {self.name} are not JSON: {error}"
            raise Refusal(400, message, param="messages") from None
        return {"name": self.name, "arguments": arguments}


class MadeCall(Body):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int = 0
    """A client that joins a stream's chunks sends this back. It repeats the call's place."""


class ChatMessage(Body):
    neutral: ClassVar[Mapping[str, object]] = {"annotations": []}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], items(0, 2048), BeforeValidator(_as_parts)] = Field([])
    name: str | None = None
    tool_calls: Annotated[list[MadeCall], items(0, 128)] = Field([])
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant message may have tool_calls")
        if (self.tool_call_id is not None) != (self.role == "tool"):
            raise ValueError("a tool message, and no other, has a tool_call_id")
        return self

    def for_template(self) -> dict[str, Any]:
        message = self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = "\n".join(part.text for part in self.content)
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": it.id, "type": "function", "function": it.function.for_template()}
                for it in self.tool_calls
            ]
        return message


class Function(Body):
    name: _Name
    description: str = ""
    parameters: dict[str, Any] = Field({"type": "object", "properties": {}})
    strict: bool = False


class FunctionTool(Body):
    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: _Name


class ToolChoice(Body):
    type: Literal["none", "auto", "required", "function"]
    function: FunctionName | None = None

    @model_validator(mode="after")
    def _check_function(self) -> Self:
        if (self.type == "function") != (self.function is not None):
            raise ValueError('the type "function", and no other, names a function')
        return self


def _as_choice(value: object) -> object:
    return {"type": value} if isinstance(value, str) else value


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    definition: dict[str, Any] = Field({}, alias="schema")
    strict: bool = False


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError('the type "json_schema", and no other, has a json_schema')
        return self

    def enforced(self) -> Schema | None:
        if self.json_schema:
            return self.json_schema.definition
        return {"type": "object"} if self.type == "json_object" else None


class ChatRequest(SampledRequest):
    neutral: ClassVar[Mapping[str, object]] = {
        **SampledRequest.neutral,
        "modalities": ["text"],
        "store": False,
    }
    messages: Annotated[list[ChatMessage], items(1, 2048)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    response_format: ResponseFormat = ResponseFormat(type="text")
    tools: Annotated[list[FunctionTool], items(0, 128)] = Field([])
    tool_choice: Annotated[ToolChoice, BeforeValidator(_as_choice)] = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field({}, max_length=64)

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs", param="top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise Refusal(400, "max_tokens and max_completion_tokens differ", param="max_tokens")
        if len({it.function.name for it in self.tools}) < len(self.tools):
            raise Refusal(400, "two tools have the same name", param="tools")
        return self

    def prepare(self, model: Decoder) -> tuple[list[Prompt], Wishes]:
        choice = self.tool_choice
        tools = [Tool(**dict(it.function)) for it in self.tools if choice.type != "none"]
        must_call = []
        if choice.type in ("required", "function"):
            must_call = [
                it for it in tools if not choice.function or choice.function.name == it.name
            ]
            if not must_call:
                message = "tool_choice asks for a tool that is not among the tools"
                raise Refusal(400, message, param="tool_choice")
        prompt = model.chat_prompt(
            [message.for_template() for message in self.messages],
            variables=self.chat_template_kwargs,
            schema=self.response_format.enforced(),
            tools=tools,
            must_call=must_call,
            parallel_calls=self.parallel_tool_calls and not choice.function,
        )
        max_tokens = self.max_completion_tokens or self.max_tokens
        return [prompt], self._wishes(
            model, max_tokens, self.top_logprobs if self.logprobs else None
        )
