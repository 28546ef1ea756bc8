from crewai import Agent, Crew, Task
from crewai.tools import tool


@tool("get_weather")
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


forecaster = Agent(
    role="Forecaster", goal="Report the weather", backstory="You read the sky.", tools=[get_weather]
)
writer = Agent(role="Writer", goal="Give advice", backstory="You write briefly.")
forecast = Task(description="How warm is {city}?", expected_output="One line", agent=forecaster)
advice = Task(description="Say what to wear.", expected_output="One line", agent=writer)
print(Crew(agents=[forecaster, writer], tasks=[forecast, advice]).kickoff(inputs={"city": "Oslo"}))

poem = Task(description="Write a poem.", expected_output="Four lines", agent=writer)
streaming = Crew(agents=[writer], tasks=[poem], stream=True).kickoff()
for chunk in streaming:
    print(chunk.content, end="")
print("", streaming.result.raw)
