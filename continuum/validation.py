"""The shape of a well-formed request. Only misses pay for it: what is stored was valid."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from continuum.errors import InvalidRequest


class _Shape(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")


class _Function(_Shape):
    name: Annotated[str, Field(min_length=1)]


class _CalledFunction(_Function):
    arguments: str


class _ToolCall(_Shape):
    function: _CalledFunction | None = None
    type: str = "function"

    @model_validator(mode="after")
    def _has_function(self) -> _ToolCall:
        if self.type == "function" and self.function is None:
            raise ValueError("needs a 'function'")
        return self


class _Tool(_ToolCall):
    function: _Function | None = None  # type: ignore[assignment]


class _Part(_Shape):
    type: str
    text: str | None = None
    image_url: Any = None

    @model_validator(mode="after")
    def _has_content(self) -> _Part:
        if self.type == "text" and self.text is None:
            raise ValueError("a text part needs 'text'")
        url = self.image_url.get("url") if isinstance(self.image_url, dict) else self.image_url
        if self.type == "image_url" and not isinstance(url, str):
            raise ValueError("an image part needs 'image_url': {'url': ...}")
        return self


class _Message(_Shape):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: object) -> object:
        if not isinstance(content, str | list | None):
            raise ValueError("should be a string, a list of parts or null")
        return [] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _has_content(self) -> _Message:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs 'content'")
        return self


class _Format(_Shape):
    type: str


class _Options(_Shape):
    temperature: Annotated[float, Field(ge=0)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1)] = 0
    max_tokens: int = 1
    max_completion_tokens: int = 1
    top_logprobs: Annotated[int, Field(ge=0)] = 0
    seed: int = 0
    stop: list[Annotated[str, Field(min_length=1)]] = []
    tools: list[_Tool] = []
    parallel_tool_calls: bool = True
    response_format: _Format | None = None

    @field_validator("max_tokens", "max_completion_tokens")
    @classmethod
    def _is_a_limit(cls, limit: int) -> int:
        if limit < 1 and limit != -1:
            raise ValueError("should be at least 1, or -1 for no limit")
        return limit

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop


class _Chat(_Shape):
    messages: Annotated[list[_Message], Field(min_length=1)]
    options: _Options


class _Completion(_Shape):
    prompt: Annotated[list[int], Field(min_length=1)]
    options: _Options

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_ids(cls, prompt: object) -> object:
        if not isinstance(prompt, str | list) or not prompt:
            raise ValueError("should be text or a list of token ids, and not empty")
        return [0] if isinstance(prompt, str) else prompt


def validate(body: dict[str, Any]) -> None:
    """Checks a parsed canonical request, and names the first field that is wrong."""
    try:
        (_Chat if "messages" in body else _Completion).model_validate(body)
    except ValidationError as error:
        first = error.errors()[0]
        path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in first["loc"])
        where = path.removeprefix(".options").removeprefix(".")
        problem = first["msg"].removeprefix("Value error, ").removeprefix("Input ")
        if first["type"] == "model_type":
            problem = "should be an object"
        found = "" if first["type"] == "missing" else f" (got {first['input']!r:.80})"
        raise InvalidRequest(f"{where}: {problem}{found}") from None
