"""Two questions about one document: it is prefilled once, and a second run computes nothing."""

import sys

from continuum import Graph, Session

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
PLAN = (
    "The warehouse moves to its new site in March. The operations team owns the move, and the "
    "platform team owns the stock database. The lease is not signed yet, and the loading dock "
    "may be too low for the larger trucks."
)

g = Graph()
doc = g.input("doc")
for topic in ("risks", "owners"):
    prompt = g.prompt(f"{topic}_prompt", "{doc}\n\nList the {topic}.", doc=doc, topic=topic)
    g.output(g.llm(topic, prompt, model=MODEL, max_tokens=32))

with Session.open(sys.argv[1] if len(sys.argv) > 1 else "agent.db") as session:
    for reply in session.run(g, {"doc": PLAN}):
        print(reply.text, reply.step.explain(), sep="\n", end="\n\n")
    print(session.metrics())
