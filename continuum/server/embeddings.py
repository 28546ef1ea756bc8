"""Answers from a sentence-transformers model. Each input is a step, and is stored by itself."""

from __future__ import annotations

import base64
import math
import struct
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import orjson

from continuum.batches import batched
from continuum.calls import Reply, usage_of
from continuum.concurrency import Cancellation
from continuum.keys import digest
from continuum.pipeline.call import Foreign
from continuum.pipeline.lookup import Hit, Miss
from continuum.pipeline.streams import in_thread
from continuum.protocols import Finished
from continuum.server.answers import JSON, Answer
from continuum.session import Session
from continuum.tiers.memo import PendingReplies
from continuum.tiers.semantic.embeddings import SentenceTransformerEmbeddings
from continuum.tiers.semantic.models import shared_model
from continuum.wire.api import Json, Refusal
from continuum.wrap.exchange import reuse_headers

MAX_INPUTS = 2048
_BATCH = 32


class Embedder:
    def __init__(self, name: str) -> None:
        """Loads the model, so that a wrong name fails now, and no request downloads."""
        name = name.removeprefix("hf:")
        self._name, self._embedder = name, SentenceTransformerEmbeddings(name)
        self._model = shared_model("SentenceTransformer", name, None)
        weights, self._size = self._embedder.identity, len(self._embedder.embed(["text"])[0])
        with self._model.using() as model:
            prompt = model.prompts.get(model.default_prompt_name)
            vocabulary = sorted(model.tokenizer.get_vocab().items())
            # A module prints its settings, such as how it pools.
            settings = [*map(repr, model), model.max_seq_length, prompt, vocabulary]
        self._identity = digest(weights, ascii(settings)).hex()

    async def serve(self, session: Session, body: Json) -> Answer:
        texts, size = _texts(body["input"]), body.get("dimensions")
        size = self._size if size is None else size
        if type(size) is not int or not 1 <= size <= self._size:
            raise Refusal(400, f"dimensions must be from 1 to {self._size}", "dimensions")
        if (encoding := body.get("encoding_format") or "float") not in ("float", "base64"):
            raise Refusal(400, "encoding_format must be float or base64", "encoding_format")
        cancellation = Cancellation()

        def answer() -> Answer:
            replies = self._replies(session, texts, cancellation)
            vectors = (_encoded(replies[text], size, encoding) for text in texts)
            data = [
                {"object": "embedding", "index": n, "embedding": v} for n, v in enumerate(vectors)
            ]
            total = sum(replies[text].step.total_tokens for text in texts)
            usage = {"prompt_tokens": total, "total_tokens": total}
            whole = {"object": "list", "data": data, "model": body["model"], "usage": usage}
            steps = [reply.step for reply in replies.values()]
            last = next((step for step in steps if not step.memo_hit), steps[0])
            headers = reuse_headers(last.tier, sum(step.tokens_saved for step in steps), last.id)
            return Answer(200, [JSON, *headers], orjson.dumps(whole))

        return await in_thread(answer, cancellation)

    def _replies(
        self, session: Session, texts: list[str], cancellation: Cancellation
    ) -> dict[str, Reply]:
        replies: dict[str, Reply] = {}
        asked = partial(Foreign, f"sentence-transformers:{self._name}", "embedding", site="")
        for batch in batched(dict.fromkeys(texts), _BATCH):
            cancellation.check()
            misses: dict[str, Miss] = {}
            with ExitStack() as held:
                for text in batch:  # who holds one miss must not wait for another
                    foreign = asked(text, {}, self._identity, waits=not misses)
                    if isinstance(found := session.lookup(foreign, cancellation), Hit):
                        replies[text] = found.reply
                    else:
                        misses[text] = held.enter_context(found)
                if misses:
                    replies |= self._compute(misses)
        return replies

    def _compute(self, misses: dict[str, Miss]) -> dict[str, Reply]:
        made = dict(zip(misses, self._embed([*misses]), strict=True))
        (first, *others), pending, replies = misses, PendingReplies(), {}
        try:
            for text in others:
                misses[text].write_with(pending)
                replies[text] = misses[text].commit(made[text])
        finally:
            pending.write()
        return replies | {first: misses[first].commit(made[first])}  # last: equal requests wait

    def _embed(self, texts: list[str]) -> list[Finished]:
        began = time.perf_counter()
        vectors = self._embedder.embed(texts).astype("<f4")
        seconds = (time.perf_counter() - began) / len(texts)
        with self._model.using() as model:
            # transformers' tokenizers would warn of a text that is longer than the window.
            quiet = {"verbose": False} if callable(model.tokenizer) else {}
            counts = [len(model.tokenizer.encode(text, **quiet)) for text in texts]
        stored = ({"embedding": base64.b64encode(each.tobytes()).decode()} for each in vectors)
        return [  # a reply with `tokens` is a local one, which has no listed price
            Finished(Reply(usage=usage_of(count, 0), tokens=[], raw=raw), seconds=seconds)
            for count, raw in zip(counts, stored, strict=True)
        ]


def _texts(given: Any) -> list[str]:
    texts = given if isinstance(given, list) else [given]
    if not 1 <= len(texts) <= MAX_INPUTS:
        raise Refusal(400, f"input must have from 1 to {MAX_INPUTS} texts", "input")
    if any(isinstance(text, int | list) for text in texts):
        message = (
            "input must be text, since token ids are another model's; in LangChain, give "
            "check_embedding_ctx_length=False"
        )
        raise Refusal(400, message, "input")
    if not all(isinstance(text, str) and text for text in texts):
        raise Refusal(400, "input must be text or a list of texts, and none empty", "input")
    return texts


def _encoded(reply: Reply, size: int, encoding: str) -> str | list[float]:
    """A shorter vector is the start of the whole one, scaled to length 1."""
    assert reply.raw
    data, layout = base64.b64decode(reply.raw["embedding"]), struct.Struct(f"<{size}f")
    if layout.size < len(data):
        start = layout.unpack_from(data)
        length = math.hypot(*start) or 1
        data = layout.pack(*(value / length for value in start))
    return base64.b64encode(data).decode() if encoding == "base64" else [*layout.unpack(data)]
