"""A test suite that replays recorded replies, with no real API key and no network.

OPENAI_API_KEY=... pytest examples/replay_suite --continuum=record    # then commit recordings/
OPENAI_API_KEY=dummy pytest examples/replay_suite --continuum=replay
"""

import pytest
from openai import OpenAI


def triage(ticket):
    """The code under test, which knows nothing of Continuum."""
    instruction = "Answer with one word, billing or technical: which team takes this ticket?"
    completion = OpenAI().chat.completions.create(
        model="gpt-4.1-mini",
        messages=[{"role": "system", "content": instruction}, {"role": "user", "content": ticket}],
    )
    return completion.choices[0].message.content.strip(" .").lower()


@pytest.mark.parametrize(
    ("ticket", "team"),
    [("I was charged twice.", "billing"), ("The app crashes on start.", "technical")],
)
def test_a_ticket_goes_to_its_team(ticket, team):
    assert triage(ticket) == team
