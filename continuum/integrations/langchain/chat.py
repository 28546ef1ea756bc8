"""A LangChain chat model whose calls are a session's steps."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import (
    AIMessage,
    AIMessageChunk,
    BaseMessage,
    convert_to_openai_messages,
)
from langchain_core.messages.ai import UsageMetadata
from langchain_core.messages.tool import default_tool_parser, tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import ConfigDict, Field, model_validator

from continuum.calls import Delta, Message, Reply
from continuum.session import Session

_CARRIED = ("reasoning_content", "reasoning", "reasoning_details")
_CARRIED_BLOCKS = ("thinking_blocks", "content_blocks")
_TOOL_CHOICES = {True: "required", "any": "required", False: "none"}

Manager = CallbackManagerForLLMRun | AsyncCallbackManagerForLLMRun | None


class ChatContinuum(BaseChatModel):
    """`ChatContinuum(session=session, model="hf:...", max_tokens=64)`.

    Other keywords are call options, as for `session.chat`. Those whose names LangChain has taken
    (`cache`, `name`) go in `options`. A message's `response_metadata["continuum"]` tells of reuse.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    session: Session = Field(exclude=True, repr=False)
    model: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    cache: bool = False
    """A global LangChain cache knows nothing of the session's namespaces."""

    @model_validator(mode="before")
    @classmethod
    def _gather_options(cls, values: dict[str, Any]) -> dict[str, Any]:
        own = {name: value for name, value in values.items() if name in cls.model_fields}
        others = {name: value for name, value in values.items() if name not in own}
        return {**own, "options": {**others, **own.get("options", {})}}

    @property
    def _llm_type(self) -> str:
        return "continuum"

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"model": self.model, **self.options}

    def bind_tools(
        self,
        tools: Sequence[dict[str, Any] | type | Callable[..., Any] | BaseTool],
        *,
        tool_choice: dict[str, Any] | str | bool | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        if isinstance(tool_choice, str | bool):
            tool_choice = _TOOL_CHOICES.get(tool_choice, tool_choice)
            if tool_choice not in ("auto", "none", "required"):
                tool_choice = {"type": "function", "function": {"name": tool_choice}}
        shaped = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        return self.bind(tools=shaped or None, tool_choice=tool_choice, **kwargs)

    def _arguments(
        self, stop: list[str] | None, manager: Manager, given: dict[str, Any]
    ) -> dict[str, Any]:
        node = manager.metadata.get("langgraph_node") if manager else None
        options = {"model": self.model, "name": node, **self.options, **given}
        options |= {"stop": stop} if stop else {}
        dropped = ("ls_structured_output_format", "stream")
        return {n: v for n, v in options.items() if v is not None and n not in dropped}

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        options = self._arguments(stop, run_manager, kwargs)
        return _result(self.session.chat(_history(messages), **options))

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        options = self._arguments(stop, run_manager, kwargs)
        return _result(await self.session.achat(_history(messages), **options))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        options = self._arguments(stop, run_manager, kwargs)
        with self.session.stream(_history(messages), **options) as stream:
            yield from map(_chunk, stream)
        yield _last_chunk(stream.reply)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        options = self._arguments(stop, run_manager, kwargs)
        async with self.session.astream(_history(messages), **options) as stream:
            async for delta in stream:
                yield _chunk(delta)
        yield _last_chunk(stream.reply)


def _history(messages: list[BaseMessage]) -> list[Message]:
    """Ids and metadata differ from run to run, and are left out."""
    history: list[Message] = []
    for message in messages:
        converted = convert_to_openai_messages([message])
        assert isinstance(converted, list)
        if isinstance(message, AIMessage):
            extras = message.additional_kwargs
            names = (*_CARRIED, *_CARRIED_BLOCKS)
            converted[0] |= {name: extras[name] for name in names if extras.get(name)}
            for call in message.invalid_tool_calls:  # a tool's complaint will refer to it
                function = {"name": call["name"], "arguments": call["args"] or ""}
                shaped = {"id": call["id"], "type": "function", "function": function}
                converted[0].setdefault("tool_calls", []).append(shaped)
        history += converted
    return history


def _metadata(reply: Reply) -> dict[str, Any]:
    step = reply.step
    usage = UsageMetadata(
        input_tokens=step.total_tokens,
        output_tokens=step.output_tokens,
        total_tokens=step.total_tokens + step.output_tokens,
        input_token_details={"cache_read": step.tokens_saved},
    )
    reuse = {"step": step.id, "tier": step.tier, "tokens_saved": step.tokens_saved}
    about = {"model_name": step.model, "finish_reason": reply.finish_reason, "continuum": reuse}
    return {"usage_metadata": usage, "response_metadata": about}


def _result(reply: Reply) -> ChatResult:
    calls, invalid = default_tool_parser(reply.tool_calls)
    thought = {"reasoning_content": reply.reasoning} if reply.reasoning else {}
    message = AIMessage(
        reply.text,
        additional_kwargs=thought | (reply.message_fields or {}),
        tool_calls=calls,
        invalid_tool_calls=invalid,
        **_metadata(reply),
    )
    return ChatResult(generations=[ChatGeneration(message=message)])


def _chunk(delta: Delta) -> ChatGenerationChunk:
    calls = [
        tool_call_chunk(
            name=(function := call.get("function") or {}).get("name"),
            args=function.get("arguments"),
            id=call.get("id"),
            index=call.get("index"),
        )
        for call in delta.tool_calls
    ]
    thought = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
    message = AIMessageChunk(content=delta.text, additional_kwargs=thought, tool_call_chunks=calls)
    return ChatGenerationChunk(message=message)


def _last_chunk(reply: Reply) -> ChatGenerationChunk:
    fields = reply.message_fields or {}
    message = AIMessageChunk(
        content="", additional_kwargs=fields, chunk_position="last", **_metadata(reply)
    )
    return ChatGenerationChunk(message=message)
