"""An agent that calls tools until it can answer. With a run_id, a rerun repeats no tool.

Pass a model to try another: a 135M model needs the worked example below, and larger ones do not.
"""

import json
import sys

from continuum import Graph, Node, Reply, Session

MODEL = sys.argv[1] if len(sys.argv) > 1 else "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
STOCK = {"bolts": 120, "nuts": 45, "washers": 300}
SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}, "required": ["item"]}
TOOLS = [{"type": "function", "function": {"name": "count_stock", "parameters": SCHEMA}}]


def count_stock(call: dict) -> dict:
    item = json.loads(call["function"]["arguments"]).get("item")
    print(f"  tool: count_stock({item!r})")
    return {"role": "tool", "tool_call_id": call["id"], "content": str(STOCK.get(item, "unknown"))}


def question(item: str) -> dict:
    return {"role": "user", "content": f"How many {item} are in stock?"}


def worked_example(item: str) -> list[dict]:
    function = {"name": "count_stock", "arguments": json.dumps({"item": item})}
    return [
        question(item),
        {
            "role": "assistant",
            "tool_calls": [{"id": item, "type": "function", "function": function}],
        },
        {"role": "tool", "tool_call_id": item, "content": str(STOCK[item])},
        {"role": "assistant", "content": f"There are {STOCK[item]} {item} in stock."},
    ]


def extend(history: list[dict], reply: Reply, results: list[dict]) -> list[dict]:
    return [*history, reply.message, *results]


def turn(g: Graph, history: list[dict]) -> Node:
    reply = g.llm("reply", history, model=MODEL, tools=TOOLS, max_tokens=48)
    calls = g.tool("calls", lambda reply: reply.tool_calls, reply)
    results = g.map("results", lambda call: g.tool("count_stock", count_stock, call), calls)
    return g.tool("history", extend, history, reply, results)


g = Graph()
start = [*worked_example("bolts"), *worked_example("washers"), g.input("question")]
g.output(
    g.loop(
        "agent", turn, start, until=lambda history: history[-1]["role"] != "tool", max_iterations=4
    )
)

with Session.open(":memory:") as session:
    for attempt in ("first run", "the same run_id again"):
        print(attempt)
        [history] = session.run(g, {"question": question("nuts")}, run_id="stock check")
        print(f"  answer: {history[-1]['content']}")
    print(session.metrics())
