import asyncio

from haystack.components.agents import Agent
from haystack.components.generators.chat import OpenAIChatGenerator
from haystack.dataclasses import ChatMessage
from haystack.tools import tool


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


def show(chunk):
    print(chunk.content, end="")


agent = Agent(chat_generator=OpenAIChatGenerator(), tools=[get_weather])
print(agent.run(messages=[ChatMessage.from_user("How warm is Oslo?")])["last_message"].text)
agent.run(messages=[ChatMessage.from_user("Do I need a coat in Oslo?")], streaming_callback=show)

result = asyncio.run(agent.run_async(messages=[ChatMessage.from_user("And a hat in Oslo?")]))
print("", result["last_message"].text)
