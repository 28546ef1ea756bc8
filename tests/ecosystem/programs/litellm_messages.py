import asyncio

import litellm

messages = [{"role": "user", "content": "Tell me a joke."}]
asked = {"model": "anthropic/claude-haiku-4-5", "messages": messages, "max_tokens": 1024}
print(asyncio.run(litellm.anthropic.messages.acreate(**asked))["content"][0]["text"])
