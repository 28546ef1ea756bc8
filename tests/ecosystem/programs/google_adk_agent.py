import asyncio

from google.adk.agents import Agent
from google.adk.agents.run_config import RunConfig, StreamingMode
from google.adk.runners import InMemoryRunner
from google.genai import types


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


agent = Agent(
    name="forecaster", model="gemini-2.5-flash", instruction="Be concise.", tools=[get_weather]
)


async def main():
    runner = InMemoryRunner(agent=agent, app_name="weather")
    session = await runner.session_service.create_session(app_name="weather", user_id="user")
    for question, config in [
        ("How warm is Oslo?", RunConfig()),
        ("Do I need a coat?", RunConfig(streaming_mode=StreamingMode.SSE)),
    ]:
        message = types.Content(role="user", parts=[types.Part(text=question)])
        async for event in runner.run_async(
            user_id="user", session_id=session.id, new_message=message, run_config=config
        ):
            if event.is_final_response():
                print(event.content.parts[0].text)


asyncio.run(main())
