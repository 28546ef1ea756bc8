"""Chat completions and text completions."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import accumulate

import orjson

from continuum.calls import Delta, Reply, usage_of
from continuum.wire.api import Json, Refusal
from continuum.wire.served.reading import options_of
from continuum.wire.sse import DONE

COMPLETION_MAX_TOKENS = 16
MAX_TOP_LOGPROBS = 20
_ONLY_AS: Json = {"best_of": 1, "echo": False, "suffix": ""}


def logprob_options(is_wanted: bool, count: object, field: str) -> Json:
    if type(count) is not int or not 0 <= count <= MAX_TOP_LOGPROBS:
        raise Refusal(400, f"{field} must be an integer from 0 to {MAX_TOP_LOGPROBS}", field)
    if count:
        return {"logprobs": True, "top_logprobs": count}
    return {"logprobs": True} if is_wanted else {}


class ChatTranslation:
    def __init__(self, body: Json, prompt_field: str, wants_usage: bool) -> None:
        self._wants_usage, self._is_chat = wants_usage, prompt_field == "messages"
        self.prompt = prompt = body[prompt_field]
        self.options = options = options_of(body, [prompt_field])
        for name, neutral in _ONLY_AS.items():
            if options.pop(name, neutral) != neutral:
                shown = orjson.dumps(neutral).decode()
                raise Refusal(400, f"this server takes {name} only as {shown}", name)
        if options.get("n") == 1:
            del options["n"]
        asked, count = options.pop("logprobs", False), options.pop("top_logprobs", 0)
        if isinstance(asked, bool):
            options |= logprob_options(asked, count, "top_logprobs")
        else:  # a text completion's is the count
            options |= logprob_options(not self._is_chat, asked, "logprobs")
        if not self._is_chat:
            options.setdefault("max_tokens", COMPLETION_MAX_TOKENS)
            if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
                if len(prompt) > 1:
                    raise Refusal(400, "this server takes one prompt in a request", "prompt")
                self.prompt = prompt[0]
        kind = "chat.completion.chunk" if body.get("stream") else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": body["model"],
        }
        self._num_scored = self._num_scored_chars = 0
        """Of the choice that is being sent."""

    def whole(self, reply: Reply) -> Json:
        choices = []
        for index, each in enumerate(reply.choices):
            thought = {"reasoning_content": each.reasoning} if each.reasoning else {}
            choices.append(self._last(index, "message", each.message | thought, each))
        return {**self._head, "choices": choices, "usage": self._usage(reply)}

    def opening(self, index: int = 0) -> Iterator[object]:
        if self._is_chat:
            yield {**self._head, "choices": [self._choice(index, "delta", {"role": "assistant"})]}

    def events(self, delta: Delta, index: int = 0) -> Iterator[object]:
        pieces = (delta.text, delta.reasoning, delta.tool_calls)
        named = zip(("content", "reasoning_content", "tool_calls"), pieces, strict=True)
        choice = self._choice(index, "delta", {name: piece for name, piece in named if piece})
        if delta.logprobs:
            choice["logprobs"] = self._scored(delta.logprobs)
        yield {**self._head, "choices": [choice]}

    def closing(self, reply: Reply) -> Iterator[object]:
        for index, each in enumerate(reply.choices):
            if index:
                yield from self.opening(index)
                for delta in each.deltas():
                    yield from self.events(delta, index)
            empty = {} if each.text or each.tool_calls else {"content": ""}
            last = self._last(index, "delta", empty | (each.message_fields or {}), each)
            yield {**self._head, "choices": [last]}
        if self._wants_usage:
            yield {**self._head, "choices": [], "usage": self._usage(reply)}
        yield DONE

    def _choice(self, index: int, name: str, fields: Json) -> Json:
        said = {name: fields} if self._is_chat else {"text": fields.get("content") or ""}
        return {"index": index, **said, "logprobs": None, "finish_reason": None}

    def _last(self, index: int, name: str, fields: Json, reply: Reply) -> Json:
        """It has the log-probabilities that no delta has brought."""
        if (entries := reply.token_logprobs) is None:  # or a provider's, in another form
            scored = reply.as_choice(index).get("logprobs")
        else:
            scored = self._scored(entries[self._num_scored :])
        self._num_scored = self._num_scored_chars = 0
        ending = {"logprobs": scored, "finish_reason": reply.finish_reason}
        return self._choice(index, name, fields) | ending

    def _scored(self, entries: Sequence[Json]) -> Json:
        self._num_scored += len(entries)
        if self._is_chat:
            return {"content": entries, "refusal": None}
        tokens = [entry["token"] for entry in entries]
        *offsets, self._num_scored_chars = accumulate(
            map(len, tokens), initial=self._num_scored_chars
        )
        return {
            "tokens": tokens,
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [_by_token([*entry["top_logprobs"], entry]) for entry in entries],
            "text_offset": offsets,
        }

    def _usage(self, reply: Reply) -> Json:
        step = reply.step
        return reply.usage | usage_of(step.total_tokens, step.output_tokens, step.tokens_saved)


def _by_token(scored: list[Json]) -> dict[str, float]:
    """Parts of characters all read alike, and the likeliest stands for them."""
    top: dict[str, float] = {}
    for each in scored:
        top.setdefault(each["token"], each["logprob"])
    return top
