import asyncio

from strands import Agent, tool


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


agent = Agent(tools=[get_weather])  # it streams from Bedrock, and prints as it goes
agent("How warm is Oslo?")
asyncio.run(agent.invoke_async("Do I need a coat?"))
