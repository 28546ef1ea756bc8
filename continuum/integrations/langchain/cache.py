"""LangChain's cache interface on a session's reply tiers."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import orjson
from langchain_core.caches import BaseCache
from langchain_core.messages import message_to_dict, messages_from_dict
from langchain_core.outputs import ChatGeneration, Generation
from pydantic_core import to_jsonable_python

from continuum.calls import Message, Reply, usage_of
from continuum.errors import Rejected, describe, warn
from continuum.keys import digest
from continuum.pipeline.call import Foreign
from continuum.pipeline.lookup import Miss
from continuum.session import Session
from continuum.wire.chat import FINISHED

_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
_OF_ONE_RUN = ("id", "response_metadata", "usage_metadata")
_REASONS = ("finish_reason", "stop_reason", "stopReason", "done_reason")
_FINISHED = FINISHED | {"refusal", "safety", "content_filtered", "guardrail_intervened"}


class ContinuumCache(BaseCache):
    """For `set_llm_cache`, or a model's `cache=`.

    As everywhere, a sampled call is stored only with a seed or a draw, or under
    `sampled="replay"`; a model that states no temperature counts as sampled.
    """

    def __init__(self, session: Session) -> None:
        self._session = session

    def lookup(self, prompt: str, llm_string: str) -> Sequence[Generation] | None:
        found = self._session.lookup(self._foreign(prompt, llm_string))
        if isinstance(found, Miss):
            found.abandon()  # LangChain does not say when its own call fails
            return None
        return [_generation(stored) for stored in (found.reply.raw or {})["generations"]]

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        try:
            reply = _reply(return_val)
        except ValueError as error:
            warn(f"a LangChain result is not JSON, and was not stored: {describe(error)}")
            return
        if isinstance(found := self._session.lookup(self._foreign(prompt, llm_string)), Miss):
            with suppress(Rejected):
                found.commit(reply)

    def clear(self, **kwargs: Any) -> None:
        """Forgets what LangChain caches stored in this namespace, and nothing else."""
        self._session.forget(model=self._model())

    def _model(self) -> str:
        namespace = self._session.cache_namespace()
        return "langchain:cache" + (f"/{digest(namespace).hex()[:16]}" if namespace else "")

    def _foreign(self, prompt: str, llm_string: str) -> Foreign:
        # Only a digest: a model that LangChain cannot serialise may list its key here.
        options: dict[str, Any] = {"settings": digest(llm_string).hex()}
        for name in ("temperature", "seed"):
            if found := re.findall(
                rf"""["']{name}["'][:,] (-?\d+(?:\.\d+)?(?:e-?\d+)?)""", llm_string
            ):
                options[name] = float(found[-1])  # a call's own arguments come last
        model = self._model()
        identity = digest("langchain", model.partition(":")[2]).hex()
        if messages := _messages(prompt):
            return Foreign(model, "messages", messages, options, identity, is_finished=_is_finished)
        return Foreign(model, "prompt", prompt, options, identity, is_finished=_is_finished)


def _is_finished(raw: dict[str, Any]) -> bool:
    """Where the model gives a reason for its end, that must be known to be no failure."""
    for stored in raw["generations"]:
        metadata = stored["message"]["data"]["response_metadata"] if "message" in stored else {}
        given = {**(stored["generation_info"] or {}), **metadata}
        if any(str(given[name]).lower() not in _FINISHED for name in _REASONS if given.get(name)):
            return False
    return True


def _messages(prompt: str) -> list[Message]:
    """A chat model's prompt, less what a hit changes in a reply that is fed back."""
    messages = []
    try:
        for serialised in orjson.loads(prompt):
            fields = {n: v for n, v in serialised["kwargs"].items() if n not in _OF_ONE_RUN}
            kind = fields.pop("type")
            messages.append({"role": _ROLES.get(kind, kind), **fields})
    except (ValueError, LookupError, TypeError, AttributeError):
        return []
    return messages


def _reply(generations: Sequence[Generation]) -> Reply:
    message = getattr(generations[0], "message", None) if generations else None
    counts = getattr(message, "usage_metadata", None) or {}
    return Reply(
        text=str(generations[0].text) if generations else "",
        tool_calls=to_jsonable_python(getattr(message, "tool_calls", [])),
        usage=usage_of(counts.get("input_tokens", 0), counts.get("output_tokens", 0)),
        raw={"generations": to_jsonable_python([_stored(one) for one in generations])},
    )


def _stored(generation: Generation) -> dict[str, Any]:
    """With no id: LangGraph would take a second message with the same one for an edit."""
    if not isinstance(generation, ChatGeneration):
        return {"text": generation.text, "generation_info": generation.generation_info}
    message = message_to_dict(generation.message.model_copy(update={"id": None}))
    return {"message": message, "generation_info": generation.generation_info}


def _generation(stored: dict[str, Any]) -> Generation:
    """Builds only LangChain's own message types, so nothing stored can run code."""
    if "message" not in stored:
        return Generation(**stored)
    message = messages_from_dict([stored["message"]])[0]
    return ChatGeneration(message=message, generation_info=stored["generation_info"])
