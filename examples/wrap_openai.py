"""One line makes an OpenAI client reuse its replies. Run it twice: the second run is free.

OPENAI_API_KEY=... python examples/wrap_openai.py [MODEL]
"""

import sys

from openai import OpenAI

from continuum import Session

model = sys.argv[1] if len(sys.argv) > 1 else "gpt-4.1-mini"

with Session.open("agent.db") as session:
    client = session.wrap(OpenAI())

    history = []
    for question in ("Name a river in Peru.", "How long is it?"):
        history.append({"role": "user", "content": question})
        completion = client.chat.completions.create(model=model, messages=history, temperature=0)
        history.append(completion.choices[0].message)
        print(f"[{session.metrics().steps[-1].served_by}] {history[-1].content}")
