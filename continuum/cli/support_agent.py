"""The demo's agent: it triages a support ticket against a shop's policy, and drafts an answer."""

from __future__ import annotations

from typing import Any

from continuum import Graph, Node

POLICY = """You are the support agent of an online bicycle shop. Follow this policy.

Delivery. Orders leave the warehouse within two working days and arrive within five more. A parcel \
that has not moved for seven days counts as lost, and we send a replacement at no charge.

Returns. Unused items may be returned within 30 days of delivery for a full refund. The customer \
prints a free label from the order page. Helmets cannot be returned once their seal is broken. \
Refunds reach the original payment method within five working days of the parcel's return.

Damage. If an item arrives damaged, the customer sends a photo within 14 days. We then send a \
replacement or give a refund, whichever the customer prefers.

Warranty. Frames are covered for five years, and all other parts for two. Tyres, chains and brake \
pads wear out with use and are not covered.

Tone. Be brief and polite. Never promise what this policy does not offer."""

ORDERS = {
    "A-1042": "a rear wheel, delivered 3 days ago",
    "B-2210": "a pair of pedals, in transit with no movement for 9 days",
}
FIRST = {
    "order_id": "A-1042",
    "ticket": "My new wheel arrived with a bent rim. What can you do?",
    "question": "How long does a refund take?",
}
SECOND = {
    "order_id": "B-2210",
    "ticket": "My pedals still have not arrived and the tracking page never changes.",
    "question": "How long does it take to get a refund?",
}
THIRD = {**FIRST, "ticket": "The wheel that I got is cracked. Can I have my money back?"}


def look_up_order(order_id: str) -> str:
    return f"Order {order_id}: {ORDERS[order_id]}."


def build(model: str) -> Graph:
    g = Graph()
    order = g.tool("order", look_up_order, g.input("order_id"))
    case = g.prompt(
        "case", "{order}\nThe customer writes: {ticket}", order=order, ticket=g.input("ticket")
    )
    # Each ticket needs an answer of its own; only the FAQ may be served by meaning.
    settings: dict[str, Any] = {"model": model, "system": POLICY, "max_tokens": 32}

    def ask(name: str, template: str, **slots: object) -> Node:
        prompt = g.prompt(f"{name}_prompt", template, case=case, **slots)
        return g.llm(name, prompt, semantic=False, stop="\n", **settings)

    summary = ask("summary", "{case}\n\nState the customer's problem in one sentence.")
    remedy = ask("remedy", "{case}\n\nWhat does the policy offer in this case?")
    answer = ask(
        "answer",
        "{case}\n\nProblem: {summary}\nRemedy: {remedy}\n\nAnswer the customer in one sentence.",
        summary=summary,
        remedy=remedy,
    )
    g.output(summary, remedy, answer, g.llm("faq", g.input("question"), stop="\n", **settings))
    return g
