import asyncio

from llama_index.core import Document, VectorStoreIndex
from llama_index.core.agent.workflow import AgentStream, FunctionAgent
from llama_index.llms.openai import OpenAI


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


index = VectorStoreIndex.from_documents(
    [Document(text="Oslo is in Norway."), Document(text="Lima is in Peru.")]
)
print(index.as_query_engine().query("Where is Oslo?"))


async def main():
    agent = FunctionAgent(
        tools=[get_weather], llm=OpenAI(model="gpt-4.1"), system_prompt="Be concise."
    )
    handler = agent.run("How warm is Oslo?")
    async for event in handler.stream_events():
        if isinstance(event, AgentStream):
            print(event.delta, end="")
    print("", await handler)


asyncio.run(main())
