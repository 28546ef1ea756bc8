import asyncio

from langchain.agents import create_agent
from langchain.chat_models import init_chat_model
from langchain_openai import AzureChatOpenAI


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


models = [
    "openai:gpt-4.1",
    "anthropic:claude-haiku-4-5",
    "google_genai:gemini-2.5-flash",
    "bedrock_converse:global.anthropic.claude-haiku-4-5-20251001-v1:0",
    "ollama:qwen3",
]

for model in models:
    agent = create_agent(model, tools=[get_weather], system_prompt="You are a helpful assistant.")
    result = agent.invoke({"messages": [{"role": "user", "content": "How warm is Oslo?"}]})
    print(result["messages"][-1].text)
    for chunk in init_chat_model(model).stream("Tell me a joke."):
        print(chunk.text, end="")
    print()

azure = AzureChatOpenAI(azure_deployment="chat", api_version="2024-10-21")
print(azure.invoke("Tell me a joke.").text)


async def main():
    for model in models:
        agent = create_agent(model, tools=[get_weather])
        question = {"messages": [{"role": "user", "content": "Do I need a coat in Oslo?"}]}
        async for token, _ in agent.astream(question, stream_mode="messages"):
            print(token.text, end="")
        print()


asyncio.run(main())
