"""An agent that wastes money in known ways."""

from continuum import Session
from tests.support.billing import CLAUDE, GPT, billing
from tests.support.conversations import words
from tests.support.sdks import Api
from tests.support.sessions import user

POLICY, HANDBOOK = words("policy", 60_000), words("handbook", 40_000)


def by_length(seen):
    """Four bytes are a token, and nothing is cached."""
    if "messages" in seen.path:
        return billing(seen, {"input_tokens": len(seen.content) // 4, "output_tokens": 300})
    return billing(seen, {"prompt_tokens": len(seen.content) // 4, "completion_tokens": 300})


def answer(claude, ticket):
    asked = {"system": POLICY, "messages": user(f"Ticket {ticket}"), "max_tokens": 999}
    claude.messages.create(model=CLAUDE, **asked, extra_body={"temperature": 0})


def triage(gpt, ticket):
    system = {"role": "system", "content": f"It is 09:{ticket:02}. {HANDBOOK}"}
    gpt.chat.completions.create(model=GPT, messages=[system, *user("Route it")], temperature=0)


def summarise(gpt):
    gpt.chat.completions.create(model=GPT, messages=user(POLICY))


def work(db, provider, runs=(range(6), range(6), range(3, 9))):
    provider.rule = by_length
    for tickets in runs:
        with Session.open(db) as session:
            gpt, claude = (session.wrap(Api(n, provider).client()) for n in ("chat", "messages"))
            for ticket in tickets:
                triage(gpt, ticket)
                answer(claude, ticket)
            summarise(gpt)
