import asyncio

from agno.agent import Agent
from agno.models.anthropic import Claude
from agno.models.openai import OpenAIChat, OpenAIResponses


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


for model in (OpenAIChat(id="gpt-4.1"), OpenAIResponses(id="gpt-5"), Claude(id="claude-haiku-4-5")):
    agent = Agent(model=model, tools=[get_weather], markdown=True)
    print(agent.run("How warm is Oslo?").content)
    for event in agent.run("Do I need a coat in Oslo?", stream=True):
        print(event.content or "", end="")
    print("", asyncio.run(agent.arun("And a hat in Oslo?")).content)
