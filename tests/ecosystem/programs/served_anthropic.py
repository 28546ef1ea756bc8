from anthropic import Anthropic, beta_tool


@beta_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    print("tool:", city)
    return f"It is 7 degrees in {city}."


for city, stream in (("Oslo", False), ("Lima", True)):
    runner = Anthropic().beta.messages.tool_runner(
        model="smol",
        max_tokens=80,
        tools=[get_weather],
        messages=[{"role": "user", "content": f"What is the weather in {city}?"}],
        stream=stream,
        extra_body={"temperature": 0},
    )
    print("answer:", runner.until_done().content[0].text)
