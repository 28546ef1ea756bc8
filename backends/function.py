"""Any Python function as a backend."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from continuum.ambient import handled
from continuum.calls import Reply, Request, usage_of
from continuum.errors import BackendError, ContinuumError, InvalidRequest, describe
from continuum.keys import digest
from continuum.protocols import Backend, Context, Events, Facts, Finished


class FunctionBackend(Backend):
    """Replies with `fn(request)`. Change `version` whenever the function's answers change.

    A function has no tokenizer, so its tokens are words, unless its `Reply` gives a `usage`.
    """

    has_listed_prices = False
    """Whatever its model is called, it costs nothing unless a price is given."""

    def __init__(self, fn: Callable[[Request], str | Reply], version: str = "1") -> None:
        if not callable(fn):
            raise InvalidRequest(f"fn must be callable, not {fn!r:.80}")
        self._fn, self.version = fn, version

    def identify(self, model: str, facts: Facts, offline: bool) -> str:
        return _identity(str(self.version), model)

    def submit(self, request: Request, context: Context) -> Events:
        prompt_words = _count_words(request)
        try:
            result = handled(self._fn, request)
        except ContinuumError:
            raise
        except Exception as error:
            raise BackendError(f"the backend's function raised {describe(error)}") from error
        reply = Reply(result) if isinstance(result, str) else result
        if not isinstance(reply, Reply) or not isinstance(reply.text, str | None):
            raise BackendError(
                f"the backend's function must return text or a Reply, not {result!r:.80}"
            )
        text = reply.text or ""
        counted = usage_of(prompt_words, len(text.split()))
        if reply.usage:
            counted = {name: counted[name] for name in ("prompt_tokens", "completion_tokens")}
        yield Finished(replace(reply, text=text, usage={**counted, **reply.usage}))


@lru_cache(maxsize=256)
def _identity(version: str, model: str) -> str:
    return digest("function", version, model).hex()


def _count_words(request: Request) -> int:
    if isinstance(request.prompt, list):
        return len(request.prompt)
    contents = (message.get("content") or [] for message in request.messages)
    texts = (
        c if isinstance(c, str) else " ".join(p.get("text") or "" for p in c) for c in contents
    )
    return sum(len(text.split()) for text in texts)
