import asyncio
import os

from anthropic import Anthropic, AnthropicBedrock, AnthropicVertex, AsyncAnthropic, beta_tool

schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"name": "get_weather", "input_schema": schema}]
token = os.environ["VERTEX_ACCESS_TOKEN"]

for client, model in [
    (Anthropic(), "claude-haiku-4-5"),
    (
        AnthropicVertex(project_id="demo", region="global", access_token=token),
        "claude-haiku-4-5@20251001",
    ),
    (AnthropicBedrock(), "global.anthropic.claude-haiku-4-5-20251001-v1:0"),
]:
    messages = [{"role": "user", "content": "How warm is Oslo?"}]
    message = client.messages.create(model=model, max_tokens=1024, messages=messages, tools=tools)
    call = message.content[-1]
    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": f"7 degrees in {call.input['city']}",
    }
    messages += [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]

    with client.messages.stream(
        model=model, max_tokens=1024, messages=messages, tools=tools
    ) as stream:
        for text in stream.text_stream:
            print(text, end="")
        print("", stream.get_final_message().id)


@beta_tool
def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


messages = [{"role": "user", "content": "Do I need a coat in Oslo?"}]
runner = Anthropic().beta.messages.tool_runner(
    model="claude-haiku-4-5", max_tokens=1024, tools=[get_weather], messages=messages
)
print(runner.until_done().content[0].text)


async def main():
    messages = [{"role": "user", "content": "Tell me a joke."}]
    message = await AsyncAnthropic().messages.create(
        model="claude-haiku-4-5", max_tokens=1024, messages=messages
    )
    print(message.content[0].text)


asyncio.run(main())
