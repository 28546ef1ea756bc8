import asyncio

from ag2 import Agent, tool
from ag2.config import OpenAIConfig


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


async def main():
    for streaming in (False, True):
        config = OpenAIConfig(model="gpt-4.1", streaming=streaming)
        agent = Agent("assistant", prompt="Be concise.", config=config, tools=[get_weather])
        reply = await agent.ask("How warm is Oslo?")
        print(reply.body, (await reply.ask("Do I need a coat?")).body)


asyncio.run(main())
