import asyncio

from agents import Agent, Runner, function_tool
from openai.types.responses import ResponseTextDeltaEvent


@function_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


agent = Agent(name="Assistant", instructions="You are a helpful assistant.", tools=[get_weather])


async def main():
    print((await Runner.run(agent, "How warm is Oslo?")).final_output)

    async for event in Runner.run_streamed(agent, "Do I need a coat in Oslo?").stream_events():
        if event.type == "raw_response_event" and isinstance(event.data, ResponseTextDeltaEvent):
            print(event.data.delta, end="")


asyncio.run(main())
