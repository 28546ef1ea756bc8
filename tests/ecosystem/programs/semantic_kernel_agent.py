import asyncio

from semantic_kernel.agents import ChatCompletionAgent
from semantic_kernel.connectors.ai.open_ai import OpenAIChatCompletion
from semantic_kernel.functions import kernel_function


class Sky:
    @kernel_function(description="Get the weather in a city.")
    def get_weather(self, city: str) -> str:
        return f"7 degrees in {city}"


async def main():
    service = OpenAIChatCompletion(ai_model_id="gpt-4.1")
    agent = ChatCompletionAgent(
        service=service, name="Assistant", instructions="Be concise.", plugins=[Sky()]
    )
    print(await agent.get_response(messages="How warm is Oslo?"))
    async for chunk in agent.invoke_stream(messages="Do I need a coat in Oslo?"):
        print(chunk.content, end="")


asyncio.run(main())
