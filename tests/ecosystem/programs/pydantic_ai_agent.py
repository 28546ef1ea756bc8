import asyncio

from pydantic_ai import Agent


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


async def stream(agent):
    async with agent.run_stream("Do I need a coat in Oslo?") as result:
        async for text in result.stream_text(delta=True):
            print(text, end="")
    print()


loop = asyncio.new_event_loop()
asyncio.set_event_loop(loop)
for model in (
    "openai:gpt-5",
    "anthropic:claude-haiku-4-5",
    "google:gemini-2.5-flash",
    "bedrock:global.anthropic.claude-haiku-4-5-20251001-v1:0",
):
    agent = Agent(model, instructions="Be concise.", tools=[get_weather])
    print(agent.run_sync("How warm is Oslo?").output)
    loop.run_until_complete(stream(agent))

# Gemini's tool calls have no ids, so Pydantic AI makes some up for the next provider.
history = Agent("google:gemini-2.5-flash", tools=[get_weather]).run_sync("And now?").all_messages()
for model in ("openai:gpt-5", "anthropic:claude-haiku-4-5", "bedrock:amazon.nova-pro-v1:0"):
    print(Agent(model, tools=[get_weather]).run_sync("Thanks.", message_history=history).output)
