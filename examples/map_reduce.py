"""Summarises each paragraph of a document, then the summaries. An edit redoes only its part."""

from continuum import Graph, Node, Session

MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
DOCUMENT = """The harbour handled four million tonnes this year, most of it timber and grain.

Dredging of the east channel was finished in June, two months late, because of spring storms.

Next year the port will replace both of its diesel cranes with electric ones."""

g = Graph()


def summarise(paragraph: str) -> Node:
    prompt = g.prompt("prompt", "Say this in five words: {text}", text=paragraph)
    return g.llm("summary", prompt, max_tokens=16)


paragraphs = g.tool("paragraphs", lambda text: text.split("\n\n"), g.input("document"), pure=True)
summaries = g.map("summaries", summarise, paragraphs)
g.output(
    g.llm(
        "overall", g.prompt("all", "Sum up these notes:\n\n{notes}", notes=summaries), max_tokens=32
    )
)

with Session.open(":memory:", model=MODEL) as session:
    for document in (DOCUMENT, DOCUMENT.replace("electric", "hydrogen")):
        session.reset_metrics()
        [overall] = session.run(g, {"document": document})
        for step in session.metrics().steps:
            print(f"{step.node_name:22} {step.tier:10} {step.tokens_saved} tokens saved")
        print(overall.text, end="\n\n")
