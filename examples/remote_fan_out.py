"""Three questions on one document. The first warms the provider's cache, and the others read it.

ANTHROPIC_API_KEY=... python examples/remote_fan_out.py FILE [backend:name]
"""

import sys
from pathlib import Path

from continuum import Graph, Session

if len(sys.argv) < 2:
    sys.exit(__doc__)
model = sys.argv[2] if len(sys.argv) > 2 else "anthropic:claude-haiku-4-5"

graph = Graph()
doc = graph.input("doc")
for topic in ("risks", "owners", "dates"):
    prompt = graph.prompt(f"{topic}_prompt", "{doc}\n\nList the {topic}.", doc=doc, topic=topic)
    graph.output(graph.llm(topic, prompt, model=model, max_tokens=200))

with Session.open("agent.db") as session:
    for reply in session.run(graph, {"doc": Path(sys.argv[1]).read_text()}):
        step = reply.step
        print(f"[{step.served_by}] {step.tokens_saved} of {step.total_tokens} saved: {reply.text}")
