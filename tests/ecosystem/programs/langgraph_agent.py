import uuid

from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition


def get_weather(city: str) -> str:
    """Get the weather in a city."""
    return f"7 degrees in {city}"


model = ChatOpenAI(model="gpt-4.1").bind_tools([get_weather])

builder = StateGraph(MessagesState)
builder.add_node("chatbot", lambda state: {"messages": [model.invoke(state["messages"])]})
builder.add_node("tools", ToolNode([get_weather]))
builder.add_edge(START, "chatbot")
builder.add_conditional_edges("chatbot", tools_condition)
builder.add_edge("tools", "chatbot")
graph = builder.compile(checkpointer=InMemorySaver())

config = {"configurable": {"thread_id": str(uuid.uuid4())}}
print(graph.invoke({"messages": "How warm is Oslo?"}, config)["messages"][-1].text)
for token, _ in graph.stream({"messages": "Do I need a coat?"}, config, stream_mode="messages"):
    print(token.text, end="")
