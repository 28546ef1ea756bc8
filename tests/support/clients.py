"""Each provider's real SDK. A case asks in one form, and gives all that the SDK made of it."""

import json
import warnings

import anthropic
import boto3
import botocore.config
import httpx2
import ollama
import openai
import pytest

from tests.support import scripted_bedrock, scripted_gemini, scripted_ollama
from tests.support.providers import KEY, Handler
from tests.support.sessions import user

ARN = "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-v1:0"


class Case:
    """With a `session` the client is wrapped, and without one `root` is the proxy's."""

    handler, upstream, base = Handler, "openai", ""
    can_wrap = shares_forms = True

    def __init__(self, root, key=KEY, session=None):
        self.root, self.key, self.session = root, key, session
        self.client = self.connect()

    def wrapped(self, kind, **settings):
        client = kind(max_retries=0, **settings)
        return self.session.wrap(client) if self.session else client


class Chat(Case):
    base = "/v1"

    def connect(self):
        return self.wrapped(openai.OpenAI, base_url=f"{self.root}/v1", api_key=self.key)

    def ask(self, streams, **options):
        route, request = self.client.chat.completions, {"model": "m", "messages": user("hi")}
        if streams:
            usage = {"include_usage": True}
            with route.stream(**request, **options, stream_options=usage) as stream:
                whole = stream.get_final_completion()
        else:
            whole = route.create(**request, **options)
        said = whole.choices[0].message
        calls = [(call.id, call.function.arguments) for call in said.tool_calls or ()]
        return (
            whole.id,
            said.content,
            calls,
            whole.choices[0].finish_reason,
            whole.usage.total_tokens,
        )


class Azure(Chat):
    upstream, base = "azure", ""

    def connect(self):
        settings = {"azure_endpoint": self.root, "api_version": "2024-10-21", "api_key": self.key}
        return self.wrapped(openai.AzureOpenAI, **settings)


class VertexChat(Chat):
    upstream, base = "vertex", ""

    def connect(self):
        url = f"{self.root}/v1/projects/p/locations/l/endpoints/openapi"
        return self.wrapped(openai.OpenAI, base_url=url, api_key=self.key)


class Completions(Chat):
    def ask(self, streams, **options):
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            made = self.client.completions.create(model="m", prompt="hi", stream=streams, **options)
        chunks = list(made) if streams else [made]
        return chunks[0].id, "".join(chunk.choices[0].text for chunk in chunks)


class Responses(Chat):
    def ask(self, streams, **options):
        route, request = self.client.responses, {"model": "m", "input": "hi", "extra_body": options}
        if streams:
            with route.stream(**request) as stream:
                whole = stream.get_final_response()
        else:
            whole = route.create(**request)
        return whole.id, whole.output_text, [item.id for item in whole.output], whole.usage


class AzureResponses(Azure, Responses):
    ask = Responses.ask


class Messages(Case):
    upstream, model = "anthropic", "m"

    def connect(self):
        return self.wrapped(anthropic.Anthropic, base_url=self.root, api_key=self.key)

    def ask(self, streams, **options):
        route = self.client.messages
        request = {"model": self.model, "messages": user("hi"), "max_tokens": 9}
        if streams:
            with route.stream(**request, extra_body=options) as stream:
                whole = stream.get_final_message()
        else:
            whole = route.create(**request, extra_body=options)
        return whole.model_dump(exclude_none=True, warnings=False)


class VertexMessages(Messages):
    handler, upstream, model = scripted_gemini.Vertex, "vertex", "claude@1"

    def connect(self):
        settings = {"region": "l", "project_id": "p", "access_token": self.key}
        return self.wrapped(anthropic.AnthropicVertex, base_url=f"{self.root}/v1", **settings)


class BedrockMessages(Messages):
    handler, upstream, model = scripted_bedrock.Bedrock, "bedrock", ARN

    def connect(self):
        keys = {"aws_access_key": self.access_key(), "aws_secret_key": KEY}
        settings = {"base_url": self.root, "aws_region": "us-east-1", **keys}
        return self.wrapped(anthropic.AnthropicBedrock, **settings)

    def access_key(self):
        return scripted_bedrock.ACCESS_KEY if self.key == KEY else self.key


class Converse(BedrockMessages):
    can_wrap = False

    def connect(self):
        return boto3.client(
            "bedrock-runtime",
            endpoint_url=self.root,
            region_name="us-east-1",
            aws_access_key_id=self.access_key(),
            aws_secret_access_key=KEY,
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )

    def ask(self, streams, seed=None, **options):
        request = {"modelId": ARN, "messages": user([{"text": "hi"}]), "inferenceConfig": options}
        request |= {"additionalModelRequestFields": {"seed": seed}} if seed else {}
        if not streams:
            whole = self.client.converse(**request)
            del whole["ResponseMetadata"]
            return whole
        whole, blocks = {}, {}
        for event in self.client.converse_stream(**request)["stream"]:
            ((kind, news),) = event.items()
            if (index := news.pop("contentBlockIndex", None)) is None:
                whole |= news
            elif kind != "contentBlockStop":
                add(blocks.setdefault(index, {}), news.get("start") or news["delta"])
        for block in blocks.values():
            if "toolUse" in block:
                block["toolUse"]["input"] = json.loads(block["toolUse"]["input"])
            elif "text" in block.get("reasoningContent", ()):
                block["reasoningContent"] = {"reasoningText": block["reasoningContent"]}
        message = {"role": whole.pop("role"), "content": list(blocks.values())}
        return whole | {"output": {"message": message}}


def add(whole, piece):
    for name, value in piece.items():
        if isinstance(value, dict):
            add(whole.setdefault(name, {}), value)
        elif name in ("text", "input", "content", "thinking", "response", "tool_calls"):
            whole[name] = whole.get(name, value[:0]) + value
        else:
            whole[name] = value


class Llama(Converse):
    shares_forms = False

    def ask(self, streams, **options):
        request = {"modelId": "meta.llama3-v1:0", "body": json.dumps({"prompt": "hi", **options})}
        if not streams:
            return json.load(self.client.invoke_model(**request)["body"])
        events = self.client.invoke_model_with_response_stream(**request)["body"]
        return [json.loads(event["chunk"]["bytes"]) for event in events]


class OllamaChat(Case):
    handler, upstream = scripted_ollama.Ollama, "ollama"

    def connect(self):
        client = ollama.Client(self.root, headers={"authorization": f"Bearer {self.key}"})
        return self.session.wrap(client) if self.session else client

    def call(self, **request):
        return self.client.chat("m", user("hi"), **request)

    def ask(self, streams, **options):
        made, whole = self.call(stream=streams, options=options), {}
        for piece in made if streams else [made]:
            add(whole, piece.model_dump(exclude_none=True))
        return whole


class OllamaGenerate(OllamaChat):
    def call(self, **request):
        return self.client.generate("m", "hi", **request)


class GeminiRest(Case):
    """As its documentation's curl commands do, with the key in the query."""

    handler, upstream = scripted_gemini.Gemini, "gemini"

    def connect(self):
        return self.session.http_client() if self.session else httpx2.Client()

    def ask(self, streams, **options):
        verb = "streamGenerateContent?alt=sse&" if streams else "generateContent?"
        body = {"contents": [{"parts": [{"text": "hi"}]}], "generationConfig": options}
        response = self.client.post(f"{self.root}/v1beta/models/m:{verb}key={self.key}", json=body)
        lines = response.raise_for_status().text.split("data: ")[streams:]
        return self.joined(map(json.loads, lines))

    def joined(self, chunks):
        whole, said = {}, {}
        for chunk in chunks:
            for candidate in chunk.pop("candidates", ()):
                for part in candidate.pop("content")["parts"]:
                    kind = "thinking" if part.get("thought") else "text"
                    add(said, {kind: part["text"]} if "text" in part else {"tool_calls": [part]})
                whole |= candidate
            whole |= chunk
        return whole, said


class Gemini(GeminiRest):
    def connect(self, **settings):
        genai = pytest.importorskip("google.genai")
        client = genai.Client(api_key=self.key, http_options={"base_url": self.root}, **settings)
        return self.session.wrap(client) if self.session else client

    def ask(self, streams, **options):
        models, request = self.client.models, {"model": "m", "contents": "hi", "config": options}
        made = (models.generate_content_stream if streams else models.generate_content)(**request)
        return self.joined(
            chunk.model_dump(exclude_none=True, exclude={"sdk_http_response"})
            for chunk in (made if streams else [made])
        )


class VertexGemini(Gemini):
    upstream = "vertex"

    def connect(self):
        return super().connect(vertexai=True)


CASES = [
    *(Chat, Completions, Responses, Azure, AzureResponses, VertexChat),
    *(Messages, VertexMessages, BedrockMessages, Converse, Llama),
    *(GeminiRest, Gemini, VertexGemini, OllamaChat, OllamaGenerate),
]
