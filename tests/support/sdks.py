"""The real SDKs, pointed at a scripted provider."""

import asyncio

import anthropic
import openai

from tests.support.providers import KEY
from tests.support.sessions import user


class Api:
    """One of the three APIs, asked in each of the four ways."""

    def __init__(self, name, provider):
        self.name, self.provider = name, provider

    def client(self, is_async=False, **settings):
        settings = {"api_key": KEY, "max_retries": 0, **settings}
        if self.name == "messages":
            kind = anthropic.AsyncAnthropic if is_async else anthropic.Anthropic
            return kind(**{"base_url": self.provider.root, **settings})
        kind = openai.AsyncOpenAI if is_async else openai.OpenAI
        return kind(**{"base_url": self.provider.url, **settings})

    def route(self, client):
        return client.chat.completions if self.name == "chat" else getattr(client, self.name)

    def arguments(self, history="hi", temperature=0, body=(), **more):
        history = user(history) if isinstance(history, str) else history
        body = dict(body) if temperature is None else {"temperature": temperature, **dict(body)}
        given = {"input" if self.name == "responses" else "messages": history}
        given |= {"max_tokens": 99} if self.name == "messages" else {}
        return {"model": "m", **given, "extra_body": body, **more}

    def ask(self, client, *arguments, **options):
        return self.route(client).create(**self.arguments(*arguments, **options))

    def _final(self, stream):
        kind = {"chat": "completion", "responses": "response", "messages": "message"}[self.name]
        return getattr(stream, f"get_final_{kind}")()

    def stream(self, client, *arguments, **options):
        """What the SDK's own helper makes of the stream."""
        with self.route(client).stream(**self.arguments(*arguments, **options)) as stream:
            return self._final(stream)

    async def astream(self, client, *arguments, **options):
        async with self.route(client).stream(**self.arguments(*arguments, **options)) as stream:
            return await self._final(stream)

    def text(self, result):
        if self.name == "chat":
            return result.choices[0].message.content
        return result.output_text if self.name == "responses" else result.content[0].text

    def as_history(self, result):
        if self.name == "messages":
            return [{"role": "assistant", "content": result.content}]
        return [result.choices[0].message] if self.name == "chat" else result.output

    def ways(self, session, *arguments, **options):
        plain, usage = session.wrap(self.client()), {}
        if self.name == "chat":
            usage = {"stream_options": {"include_usage": True}}

        async def asynchronously(ask, **more):
            async with session.wrap(self.client(is_async=True)) as client:
                return await ask(client, *arguments, **options, **more)

        return {
            "plain": lambda: self.ask(plain, *arguments, **options),
            "streamed": lambda: self.stream(plain, *arguments, **options, **usage),
            "async": lambda: asyncio.run(asynchronously(self.ask)),
            "async streamed": lambda: asyncio.run(asynchronously(self.astream, **usage)),
        }
