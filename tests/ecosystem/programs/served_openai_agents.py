import asyncio

from agents import Agent, ModelSettings, Runner, function_tool


@function_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print("tool:", city)
    return f"It is 7 degrees in {city}."


agent = Agent(
    name="Assistant",
    model="smol",
    tools=[get_weather],
    model_settings=ModelSettings(temperature=0, max_tokens=80),
)


async def main():
    print("answer:", (await Runner.run(agent, "What is the weather in Oslo?")).final_output)

    result = Runner.run_streamed(agent, "What is the weather in Lima?")
    async for _ in result.stream_events():
        pass
    print("answer:", result.final_output)


asyncio.run(main())
