"""A help desk that reuses an answer for a rewording, and not for a look-alike.

python examples/semantic_faq.py [--model backend:name]
"""

import argparse
import tempfile
from pathlib import Path

from continuum import Session

SYSTEM = {"role": "system", "content": "You are a bank's help desk. Answer in one sentence."}
QUESTIONS = [
    "How do I lock my card?",
    "How can I lock my card, please?",
    "How do I unlock my card?",
    "Can I send 500 dollars from checking to savings?",
    "Can I transfer $500 from checking to savings?",
    "Can I send 500 dollars from savings to checking?",
    "Can I send 5000 dollars from checking to savings?",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="hf:HuggingFaceTB/SmolLM2-135M-Instruct")
    model = parser.parse_args().model
    with (
        tempfile.TemporaryDirectory() as folder,
        Session.open(Path(folder) / "faq.db", semantic=True) as session,
    ):
        for question in QUESTIONS:
            messages = [SYSTEM, {"role": "user", "content": question}]
            reply = session.chat(messages, model=model, max_tokens=32)
            print(f"[{reply.step.served_by}] {question}")
            print(f"  {reply.step.lookups[-1]}")
            print(f"  {reply.text!r}")


if __name__ == "__main__":
    main()
