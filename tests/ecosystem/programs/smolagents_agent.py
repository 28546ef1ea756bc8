from smolagents import OpenAIModel, ToolCallingAgent, tool


@tool
def get_weather(city: str) -> str:
    """Get the weather in a city.

    Args:
        city: The city's name.
    """
    return f"7 degrees in {city}"


# Its log, which is turned off here, has the seconds that each step took.
options = {"tools": [get_weather], "model": OpenAIModel(model_id="gpt-4.1"), "verbosity_level": -1}
print(ToolCallingAgent(**options).run("How warm is Oslo?"))
print(ToolCallingAgent(stream_outputs=True, **options).run("Do I need a coat in Oslo?"))
