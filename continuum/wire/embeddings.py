"""The APIs of embeddings. A request is cut into its inputs, and its reply into their vectors."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import orjson

from continuum.calls import Reply, usage_of
from continuum.wire.api import Api, Asked, Json, Refusal
from continuum.wire.bedrock import Bedrock, values_named
from continuum.wire.gemini import GEMINI
from continuum.wire.ollama import OLLAMA_CHAT
from continuum.wire.sse import Events


class Embeddings(Api):
    """What is stored for an input is the response to a request for it alone."""

    kind, framing = "embedding", Events
    reply_field: str
    counts: tuple[tuple[str, ...], ...] = ()
    """The paths of a response's totals, the tokens first. They are shared out by length."""
    is_batched = True

    def read_request(self, url: str, headers: Iterable[tuple[str, str]], body: Json) -> Asked:
        """With the list of its inputs as the content."""
        asked = super().read_request(url, headers, body | {self.prompt_field: ""})
        if not (inputs := self.inputs(body[self.prompt_field])):
            raise ValueError("there is nothing to embed")
        return asked._replace(content=inputs)

    def inputs(self, given: Any) -> list[Any]:
        is_list = self.is_batched and isinstance(given, list)
        is_tokens = is_list and given and type(given[0]) is int
        return given if is_list and not is_tokens else [given]

    def streams(self, url: str, body: Json) -> bool:
        return False

    def rests_on_state(self, body: Json) -> bool:
        """Or on its other inputs, as under late chunking."""
        linked = ("fileUri", "file_uri", "gcsUri", "s3Location", "url", "image_url")
        links = values_named(body.get(self.prompt_field), *linked)
        return bool(body.get("late_chunking")) or any("data:" not in str(x)[:16] for x in links)

    def split(self, response: Json, inputs: Sequence[Any]) -> list[Json]:
        """Raises one of `MALFORMED` unless there is a vector for each input."""
        field = self.reply_field
        vectors = self.vectors(response) if self.is_batched else [response[field]]
        if len(vectors) != len(inputs) or not all(vectors):
            raise ValueError("the response lacks a vector")
        parts = [self._with(response, [vector]) for vector in vectors]
        ends = list(accumulate(len(orjson.dumps(one)) for one in inputs))
        for path in self.counts:
            if (total := _at(response, path)) is not None:
                bounds = pairwise([0, *(total * end // ends[-1] for end in ends)])
                for part, (start, end) in zip(parts, bounds, strict=True):
                    _put(part, path, end - start)
        return parts

    def join(self, parts: Sequence[Json]) -> Json:
        if not self.is_batched:
            return parts[0]
        whole = self._with(parts[0], [part[self.reply_field][0] for part in parts])
        for path in self.counts:
            if _at(whole, path) is not None:
                _put(whole, path, sum(_at(part, path) or 0 for part in parts))
        return whole

    def vectors(self, response: Json) -> list[Any]:
        return list(response[self.reply_field])

    def _with(self, response: Json, vectors: list[Any]) -> Json:
        rest = copy.deepcopy(response | {self.reply_field: None})
        return rest | {self.reply_field: self.numbered(vectors) if self.is_batched else vectors[0]}

    def numbered(self, vectors: list[Any]) -> list[Any]:
        return vectors

    def read_reply(self, response: Json) -> Reply:
        return Reply(usage=usage_of(self.num_tokens(response), 0), raw=response)

    def num_tokens(self, response: Json) -> int:
        return next(filter(None, (_at(response, path) for path in self.counts)), 0)

    def render_stream(self, response: Json, body: Json) -> Iterable[object]:
        raise AssertionError("embeddings are not streamed")


def _at(value: Any, path: tuple[str, ...]) -> int | None:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if type(value) is int else None


def _put(value: Any, path: tuple[str, ...], count: int) -> None:
    for name in path[:-1]:
        value = value[name]
    value[path[-1]] = count


class OpenAIEmbeddings(Embeddings):
    """Azure's too. The encoding is in the key: base64 has fewer digits than some servers' JSON."""

    provider, route = "openai", "/embeddings"
    prompt_field, reply_field = "input", "data"
    counts = (("usage", "prompt_tokens"), ("usage", "total_tokens"))

    def vectors(self, response: Json) -> list[Any]:
        items = sorted(response["data"], key=lambda item: item.get("index") or 0)
        return [item if item["embedding"] else None for item in items]

    def numbered(self, vectors: list[Any]) -> list[Any]:
        return [item | {"index": index} for index, item in enumerate(vectors)]


class _Google(Embeddings):
    provider, unkeyed = "gemini", GEMINI.unkeyed
    counts: tuple[tuple[str, ...], ...] = (("usageMetadata", "promptTokenCount"),)

    def render_error(self, refusal: Refusal) -> Json:
        return GEMINI.render_error(refusal)


class GeminiBatch(_Google):
    route, prompt_field, reply_field = "/{model}:batchEmbedContents", "requests", "embeddings"


class GeminiSingle(_Google):
    route, prompt_field, reply_field = "/{model}:embedContent", "content", "embedding"
    is_batched = False


class VertexEmbeddings(_Google):
    route, prompt_field, reply_field = "/{model}:predict", "instances", "predictions"
    field_pattern = "[^/]*embedding[^/]*"
    counts = (("metadata", "billableCharacterCount"),)

    def num_tokens(self, response: Json) -> int:
        return sum(map(int, values_named(response["predictions"], "token_count")))


class OllamaEmbed(Embeddings):
    provider, route, unkeyed = "ollama", "/api/embed", OLLAMA_CHAT.unkeyed
    prompt_field, reply_field = "input", "embeddings"
    counts = (("prompt_eval_count",),)

    def render_error(self, refusal: Refusal) -> Json:
        return OLLAMA_CHAT.render_error(refusal)


class OllamaSingle(OllamaEmbed):
    route, prompt_field, reply_field, is_batched = "/api/embeddings", "prompt", "embedding", False


class BedrockEmbeddings(Embeddings):
    """Each model has a body of its own, and a signed one cannot be cut, so it is one input."""

    provider, route, unkeyed = "bedrock", "/model/{model}/invoke", Bedrock.unkeyed
    field_pattern, prompt_field, is_batched = ".*embed.*", "<body>", False
    counts = (("inputTextTokenCount",),)

    def read_request(self, url: str, headers: Iterable[tuple[str, str]], body: Json) -> Asked:
        return super().read_request(url, headers, {self.prompt_field: body})

    def rests_on_state(self, body: Json) -> bool:
        return super().rests_on_state({self.prompt_field: body})

    def split(self, response: Json, inputs: Sequence[Any]) -> list[Json]:
        if not any(value for name, value in response.items() if re.match("embedding", name)):
            raise ValueError("the response lacks a vector")
        return [response]

    def hit_headers(self, reply: Reply) -> dict[str, str]:
        return {"x-amzn-bedrock-input-token-count": str(reply.usage["prompt_tokens"])}

    def render_error(self, refusal: Refusal) -> Json:
        return {"message": str(refusal)}


EMBEDDINGS: list[Api] = [
    *(OllamaEmbed(), OllamaSingle(), OpenAIEmbeddings()),
    *(GeminiBatch(), GeminiSingle(), VertexEmbeddings(), BedrockEmbeddings()),
]
