"""A LangGraph agent with a tool. Run it twice: the second run calls no model.

OPENAI_API_KEY=... python examples/langgraph_agent.py [backend:name]
"""

import sys

from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from continuum import Session
from continuum.integrations.langchain import ChatContinuum


@tool
def weather(city: str) -> str:
    """The weather in a city."""
    return "rain" if city == "Bergen" else "sun"


with Session.open("agent.db") as session:
    name = sys.argv[1] if len(sys.argv) > 1 else "openai:gpt-4.1-mini"
    model = ChatContinuum(session=session, model=name).bind_tools([weather])

    graph = StateGraph(MessagesState)
    graph.add_node("think", lambda state: {"messages": [model.invoke(state["messages"])]})
    graph.add_node("tools", ToolNode([weather]))
    graph.add_edge(START, "think")
    graph.add_conditional_edges("think", tools_condition)
    graph.add_edge("tools", "think")

    state = graph.compile().invoke({"messages": ["Do I need an umbrella in Bergen?"]})
    for message in state["messages"]:
        if message.type == "ai":
            print(f"[{message.response_metadata['continuum']['tier']}] {message.text}")
