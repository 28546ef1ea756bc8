"""A help desk with three habits that defeat a prefix cache, and the remedy for each.

Its prompt has the time, its search gives articles in any order, and its chats outgrow their limit.
Run it twice: the second run computes nothing.

python examples/retrieval_agent.py [MODEL]
"""

import random
import re
import sys
from datetime import UTC, datetime

from continuum import Session, Unordered

MODEL = sys.argv[1] if len(sys.argv) > 1 else "hf:HuggingFaceTB/SmolLM2-135M-Instruct"
ARTICLES = [
    "Delivery: a parcel leaves our warehouse within two days, and arrives within five.",
    "Tracking: the link to track a parcel is in the email that confirms the order.",
    "Returns: an item can be returned within 30 days, if it is unused and in its box.",
    "Refunds: a refund reaches your card a week after the returned item arrives.",
    "Payment: we take any card, and charge it when the order leaves our warehouse.",
    "Damage: if an item arrives broken, send a photo and we replace it for free.",
]
CHATS = {
    "long": [
        "When does my parcel arrive?",
        "Where is the link to track the order?",
        "When do you charge my card for the order?",
        "What if an item arrives broken?",
        "Can an unused item be returned?",
        "When does the refund reach my card?",
        "Does the returned item need its box?",
        "Do you replace a broken item for free?",
    ],
    "short": ["How do I track my parcel?"],
}


def search(question: str) -> list[str]:
    """The two best articles, as from two shards: in the order in which they answer."""
    asked = set(re.findall(r"\w{4,}", question.lower()))
    ranked = sorted(ARTICLES, key=lambda text: -len(asked & set(re.findall(r"\w+", text.lower()))))
    return random.sample(ranked[:2], 2)


with Session.open("agent.db", model=MODEL, mask=["timestamps"]) as session:
    system = f"You are a shop's help desk. The time is {datetime.now(UTC):%Y-%m-%d %H:%M:%S}."
    for name, questions in CHATS.items():
        history = [{"role": "system", "content": system}]
        for question in questions:
            found = Unordered(search(question))
            history.append({"role": "user", "content": [found, f"\n\n{question}"]})
            reply = session.chat(session.trim(history, max_tokens=400), max_tokens=20)
            history.append(reply.message)
            step = reply.step
            saved = f"{step.tokens_saved:3} of {step.total_tokens:3} tokens saved"
            print(f"{name:5} {step.tier:9} {saved}, order {step.order[-1]}: {reply.text[:40]!r}")
    print(session.metrics())
