import pytest


def triage(client, ticket):
    """The code under test, which knows nothing of Continuum."""
    instruction = "Answer with one word, billing or technical: which team takes this ticket?"
    completion = client.chat.completions.create(
        model="gpt-4.1-mini",
        messages=[{"role": "system", "content": instruction}, {"role": "user", "content": ticket}],
    )
    return completion.choices[0].message.content.strip(" .").lower()


@pytest.mark.parametrize(
    ("ticket", "team"),
    [("I was charged twice.", "billing"), ("The app crashes on start.", "technical")],
)
def test_a_ticket_goes_to_its_team(client, ticket, team):
    assert triage(client, ticket) == team
