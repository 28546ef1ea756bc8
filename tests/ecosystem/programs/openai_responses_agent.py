import asyncio
import json

from openai import AsyncOpenAI, OpenAI

client = OpenAI()
schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
tools = [{"type": "function", "name": "get_weather", "parameters": schema}]

response = client.responses.create(model="gpt-5", input="How warm is Oslo?", tools=tools)
call = response.output[-1]
result = f"7 degrees in {json.loads(call.arguments)['city']}"
outputs = [{"type": "function_call_output", "call_id": call.call_id, "output": result}]

with client.responses.stream(
    model="gpt-5", input=outputs, tools=tools, previous_response_id=response.id
) as stream:
    for event in stream:
        if event.type == "response.output_text.delta":
            print(event.delta, end="")
    print("", stream.get_final_response().id)


async def main():
    response = await AsyncOpenAI().responses.create(model="gpt-5", input="Tell me a joke.")
    print(response.output_text)


asyncio.run(main())
