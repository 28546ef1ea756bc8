"""The two ways to choose among a question's neighbours: verify one, or let them vote."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from continuum.calls import Reason
from continuum.stored import StoredReply
from continuum.tiers.question import Outcome, answer_of
from continuum.tiers.semantic.consensus import (
    CHECK_EVERY,
    MIN_AGREEING,
    MIN_TRIALS,
    NUM_VOTERS,
    Calibration,
    Trial,
    Vote,
    count_votes,
)
from continuum.tiers.semantic.search import Neighbour
from continuum.tiers.semantic.verifier import Verifier

MAX_VERIFIED = 4

Usable = Callable[[StoredReply], Reason | None]


class Ballot(NamedTuple):
    """A vote that was not served, waiting for the backend to show whether it was right."""

    answer: str | None = None
    vote: Vote = Vote()
    weight: float = 1.0
    was_servable: bool = False

    def settled_by(self, answer: str | None) -> Trial:
        was_wrong = answer is None or answer != self.answer
        return Trial(self.vote, was_wrong, self.weight, self.was_servable)


def by_verifier(
    text: str, neighbours: Sequence[Neighbour], is_usable: Usable, verifier: Verifier
) -> Outcome:
    """A miss gives the reason of the nearest candidate."""
    misses: list[Outcome] = []
    for similarity, question in neighbours:
        entry = question.entry
        if barred := is_usable(entry) if entry.reply else Reason.NOT_APPLICABLE:
            misses.append(Outcome(barred, f"the reply of step {entry.step_id}", None, similarity))
            continue
        verdict = verifier(question.text, text)
        if verdict and not isinstance(verdict, str):
            return Outcome(Reason.HIT, _source(entry, similarity), entry, similarity)
        detail = f"against step {entry.step_id}, {verdict or 'the verifier refused'}"
        misses.append(Outcome(Reason.VETO, detail, None, similarity))
        if sum(miss.reason is Reason.VETO for miss in misses) == MAX_VERIFIED:
            break
    return misses[0]


def by_vote(
    neighbours: Sequence[Neighbour],
    is_usable: Usable,
    calibration: Calibration,
    max_error: float,
    is_check_due: Callable[[], bool],
) -> tuple[Outcome, Ballot]:
    # A reply that `accept` refuses still tells what the backend would say, so it may vote.
    entries = [(n.similarity, n.question.entry) for n in neighbours[:NUM_VOTERS]]
    judged = [(s, e, is_usable(e) if e.reply else Reason.NOT_APPLICABLE) for s, e in entries]
    voters = [voter for voter in judged if voter[2] is not Reason.EXPIRED]
    if not voters:
        return Outcome(Reason.EXPIRED), Ballot()
    similarity, entry, barred = voters[0]
    answer = answer_of(entry)
    if answer is None:
        return Outcome(Reason.NO_CONSENSUS, "the nearest called a tool", None, similarity), Ballot()
    vote = count_votes([s for s, _, _ in voters], [answer_of(e) == answer for _, e, _ in voters])
    ballot, risk = Ballot(answer, vote), calibration.risk(vote)
    tally = f"{vote.num_agreeing} of {len(voters)} neighbours agree"
    allowed = calibration.allowed_risk(max_error)

    if calibration.num_trials < MIN_TRIALS:
        why = f"still calibrating, with {calibration.num_trials} of {MIN_TRIALS} trials"
    elif vote.num_agreeing < MIN_AGREEING:
        why = "no other neighbour agrees with the nearest"
    elif risk > allowed:
        why = f"{tally}, at a risk of {risk:.1%} where the budget allows {allowed:.1%}"
    elif barred:
        return Outcome(barred, f"the reply of step {entry.step_id}", None, similarity), ballot
    elif calibration.is_surprised:
        why, ballot = "too many recent checks were wrong", ballot._replace(was_servable=True)
    elif is_check_due():
        ballot = ballot._replace(weight=CHECK_EVERY, was_servable=True)
        return Outcome(Reason.POLICY, f"a spot check; {tally}", None, similarity), ballot
    else:
        detail = f"{_source(entry, similarity)}; {tally}, at a risk of {risk:.1%}"
        return Outcome(Reason.HIT, detail, entry, similarity), ballot
    return Outcome(Reason.NO_CONSENSUS, why, None, similarity), ballot


def _source(entry: StoredReply, similarity: float) -> str:
    return f"the reply of step {entry.step_id}, at similarity {similarity:.2f}"
