import asyncio

import ollama


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


messages = [{"role": "user", "content": "How warm is Oslo?"}]
response = ollama.chat(model="qwen3", messages=messages, tools=[get_weather])
messages.append(response.message)
for call in response.message.tool_calls:
    result = get_weather(**call.function.arguments)
    messages.append({"role": "tool", "tool_name": call.function.name, "content": result})

for chunk in ollama.chat(model="qwen3", messages=messages, tools=[get_weather], stream=True):
    print(chunk.message.content, end="")
print()
print(ollama.embed(model="embeddinggemma", input=["Oslo", "Lima"]).embeddings)


async def main():
    print((await ollama.AsyncClient().generate(model="qwen3", prompt="Tell me a joke.")).response)


asyncio.run(main())
