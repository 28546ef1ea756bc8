import asyncio
import json

import litellm

schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
function = {
    "name": "get_weather",
    "description": "Get the weather in a city.",
    "parameters": schema,
}
tools = [{"type": "function", "function": function}]
models = [
    "openai/gpt-4.1",
    "anthropic/claude-haiku-4-5",
    "gemini/gemini-2.5-flash",
    "ollama_chat/qwen3",
    "bedrock/global.anthropic.claude-haiku-4-5-20251001-v1:0",
]

for model in models:
    messages = [{"role": "user", "content": "How warm is Oslo?"}]
    message = litellm.completion(model=model, messages=messages, tools=tools).choices[0].message
    messages.append(message)
    for call in message.tool_calls:
        result = f"7 degrees in {json.loads(call.function.arguments)['city']}"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})

    for chunk in litellm.completion(model=model, messages=messages, tools=tools, stream=True):
        print(chunk.choices[0].delta.content or "", end="")
    print()

print(litellm.embedding(model="text-embedding-3-small", input=["Oslo"]).data[0]["embedding"])


async def main():
    for model in models:
        response = await litellm.acompletion(
            model=model, messages=[{"role": "user", "content": "Tell me a joke."}]
        )
        print(response.choices[0].message.content)
        async for chunk in await litellm.acompletion(
            model=model, messages=[{"role": "user", "content": "Write a poem."}], stream=True
        ):
            print(chunk.choices[0].delta.content or "", end="")
        print()


asyncio.run(main())
