import asyncio

from google import genai
from google.genai import types


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


client = genai.Client()
config = types.GenerateContentConfig(tools=[get_weather])
chat = client.chats.create(model="gemini-2.5-flash", config=config)
print(chat.send_message("How warm is Oslo?").text)
for chunk in chat.send_message_stream("Do I need a coat?"):
    print(chunk.text or "", end="")
print()
print(chat.send_message("And a hat?").text)

embedded = client.models.embed_content(model="gemini-embedding-001", contents=["Oslo", "Lima"])
print([embedding.values for embedding in embedded.embeddings])


async def main():
    async for chunk in await client.aio.models.generate_content_stream(
        model="gemini-2.5-flash", contents="Tell me a joke."
    ):
        print(chunk.text or "", end="")


asyncio.run(main())
