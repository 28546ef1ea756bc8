import asyncio
import json

from openai import AsyncOpenAI, AzureOpenAI, OpenAI

schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "function": {"name": "get_weather", "parameters": schema}}]

for client in (OpenAI(), AzureOpenAI(api_version="2024-10-21")):
    messages = [{"role": "user", "content": "How warm is Oslo?"}]
    completion = client.chat.completions.create(model="gpt-4.1", messages=messages, tools=tools)
    messages.append(completion.choices[0].message)
    for call in completion.choices[0].message.tool_calls:
        result = f"7 degrees in {json.loads(call.function.arguments)['city']}"
        messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    print(completion.id, completion.usage.total_tokens)

    for chunk in client.chat.completions.create(
        model="gpt-4.1", messages=messages, tools=tools, stream=True
    ):
        print(chunk.choices[0].delta.content or "", end="")
    print()

    embedded = client.embeddings.create(model="text-embedding-3-small", input=["Oslo", "Lima"])
    print([item.embedding for item in embedded.data])


async def main():
    messages = [{"role": "user", "content": "Tell me a joke."}]
    async with AsyncOpenAI().chat.completions.stream(model="gpt-4.1", messages=messages) as stream:
        print((await stream.get_final_completion()).choices[0].message.content)


asyncio.run(main())
