import asyncio

from autogen_agentchat.agents import AssistantAgent
from autogen_agentchat.messages import ModelClientStreamingChunkEvent
from autogen_ext.models.openai import OpenAIChatCompletionClient


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


async def main():
    client = OpenAIChatCompletionClient(model="gpt-4.1")
    options = {"model_client": client, "tools": [get_weather], "reflect_on_tool_use": True}
    result = await AssistantAgent("forecaster", **options).run(task="How warm is Oslo?")
    print(result.messages[-1].content)

    agent = AssistantAgent("adviser", model_client_stream=True, **options)
    async for event in agent.run_stream(task="Do I need a coat in Oslo?"):
        if isinstance(event, ModelClientStreamingChunkEvent):
            print(event.content, end="")
    await client.close()


asyncio.run(main())
