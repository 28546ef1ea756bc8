"""How likely the neighbours' vote is to be wrong, and how much of that the budget allows.

Every request that reaches the backend is a trial: it shows whether the vote would have been
right. A logistic regression over a scope's trials gives each vote a risk, and votes are served
from the safest up, as far as their risks together stay within `max_error` of all requests.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import orjson

from continuum.concurrency import ForkSafe
from continuum.keys import digest

if TYPE_CHECKING:
    from continuum.store.rows.questions import QuestionRows

MIN_SIMILARITY = 0.35
NUM_VOTERS = 16
MIN_AGREEING = 2
MIN_TRIALS = 30
MAX_TRIALS = 2048
CHECK_EVERY = 20
"""One servable request in this many goes to the backend all the same."""
SCOPE_BYTES = MAX_TRIALS * 8 * 8

_TEMPERATURE = 0.08
"""A neighbour this much less similar has 1/e of the weight."""
_HORIZON = 30
"""What is left of the budget must pay for this many replies at the risk that is allowed."""
_MAX_RISK_FACTOR = 10
"""No one reply may be more than this many times `max_error` likely to be wrong."""
_NUM_RECENT_CHECKS = 20
# An intercept, a slope for each of a vote's three measures, and the log-odds of the floor. The
# prior knows which way each slope points, but next to nothing of how often votes fail.
_PRIOR_MEAN = np.array([0.0, -1.0, 0.7, -1.0, -5.5])
_PRIOR_PRECISION = np.diag(np.array([3.0, 0.4, 0.4, 0.4, 2.0]) ** -2)
_MARGIN = np.array([0, 0, 0, 0, math.log(1.25)])
"""The floor rests on few errors, and the run that happens to see fewest would serve the most."""


class Vote(NamedTuple):
    """For the nearest neighbour's answer."""

    num_agreeing: int = 0
    support: float = 0.0
    opposition: float = 0.0
    lead: float = 0.0
    """The log of how many agree before the first that does not."""


class Trial(NamedTuple):
    vote: Vote
    was_wrong: bool
    weight: float
    """How many requests it stands for: a spot check also for those that were served."""
    was_servable: bool

    def to_json(self) -> bytes:
        return orjson.dumps([*self.vote, *self[1:]])


def count_votes(similarities: Sequence[float], agreeing: Sequence[bool]) -> Vote:
    """Of neighbours, nearest first. The unknown opposes as one at `MIN_SIMILARITY` would."""
    totals = {True: 0.0, False: _weight(MIN_SIMILARITY)}
    for similarity, agrees in zip(similarities, agreeing, strict=True):
        totals[agrees] += _weight(similarity)
    lead = [*agreeing, False].index(False)
    # The offsets put a middling vote at zero, where the prior is.
    support, opposition = math.log(totals[True]) + 2, math.log(totals[False]) + 4
    return Vote(sum(agreeing), support, opposition, math.log(lead + 0.5))


def _weight(similarity: float) -> float:
    return math.exp((similarity - 1) / _TEMPERATURE)


class Calibration:
    """What a scope's trials say. Each is a row: the fields of its `Vote`, then its own."""

    def __init__(self, trials: Any) -> None:
        self.trials = trials
        voted = trials[trials[:, 0] > 0]
        num_agreeing, (errors, weights, were_servable) = voted[:, 0], voted[:, 4:].T
        self.num_trials, self._num_requests = len(voted), float(trials[:, 5].sum())
        features = np.column_stack([np.ones(len(voted)), voted[:, 1:4]])
        self._coefficients = _fit(features, errors) + _MARGIN
        risks, _ = _predict(features, self._coefficients)
        self._spent = float(risks @ (weights - 1))

        eligible = np.flatnonzero(num_agreeing >= MIN_AGREEING)
        safest_first = eligible[np.argsort(risks[eligible])]
        self._sorted_risks = risks[safest_first]
        self._expected_errors = np.cumsum(self._sorted_risks * weights[safest_first])

        # A regression over thousands of trials is slow to notice that the answers have changed.
        checks = np.flatnonzero(were_servable)[-_NUM_RECENT_CHECKS:]
        self.is_surprised = bool(errors[checks].sum() > 2 + 2 * risks[checks].sum())

    def risk(self, vote: Vote) -> float:
        return float(_predict(np.array([[1.0, *vote[1:]]]), self._coefficients)[0][0])

    def allowed_risk(self, max_error: float) -> float:
        """The plan is what the requests so far could have afforded. Votes grow stronger as
        entries are added and so outrun it, which is why what was really spent limits it too."""
        budget = max_error * self._num_requests
        count = int(np.searchsorted(self._expected_errors, budget, "right"))
        if not count or self.num_trials < MIN_TRIALS:
            return 0.0
        planned = float(self._sorted_risks[count - 1])
        affordable = max_error + max(0.0, budget - self._spent) / _HORIZON
        return min(planned, affordable, _MAX_RISK_FACTOR * max_error, 0.5)


def _sigmoid(log_odds: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(log_odds / 2)


def _predict(features: Any, coefficients: Any) -> tuple[Any, Any]:
    """Each vote's risk, and how that changes with each coefficient.

    The floor is the backend's own inconsistency. Without it a large enough majority would seem
    free of risk, and once such votes are served, too few of them are tried to show otherwise.
    """
    own, floor = _sigmoid(features @ coefficients[:-1]), _sigmoid(coefficients[-1])
    right = (1 - own) * (1 - floor)
    slopes = np.column_stack([features * (right * own)[:, None], right * floor])
    return np.clip(1 - right, 1e-9, 1 - 1e-9), slopes


def _fit(features: Any, errors: Any) -> Any:
    """The posterior's mode, by damped Fisher scoring."""
    coefficients = _PRIOR_MEAN
    for _ in range(30):
        risks, slopes = _predict(features, coefficients)
        scaled = slopes.T / (risks * (1 - risks))
        precision = scaled @ slopes + _PRIOR_PRECISION
        ascent = scaled @ (errors - risks) - _PRIOR_PRECISION @ (coefficients - _PRIOR_MEAN)
        step = np.linalg.solve(precision, ascent)
        largest = np.abs(step).max()
        coefficients = coefficients + step / (1 + largest)
        if largest < 0.01:
            break
    return coefficients


class Calibrations(ForkSafe):
    """Those of the recently used scopes. Trials lie in the rows, so all processes share them."""

    def __init__(self, rows: QuestionRows, memory_bytes: int) -> None:
        super().__init__(lock_rank=2)
        self._rows, self._max_scopes = rows, memory_bytes // (2 * SCOPE_BYTES)
        self._scopes: OrderedDict[bytes, tuple[int, Calibration]] = OrderedDict()
        self._until_check: dict[bytes, int] = {}

    def of(self, scope: bytes) -> Calibration:
        with self.lock:
            last_id, calibration = self._scopes.pop(scope, (0, None))
            rows = self._rows.newest(scope, last_id, MAX_TRIALS)
            if rows or calibration is None:
                new = [orjson.loads(row.evidence) for row in rows.values() if row.evidence]
                trials = np.array(new, float).reshape(-1, 7)
                if calibration:
                    trials = np.concatenate([calibration.trials, trials])[-MAX_TRIALS:]
                calibration = Calibration(trials)
            self._scopes[scope] = max(rows, default=last_id), calibration
            if len(self._scopes) > max(1, self._max_scopes):
                self._until_check.pop(self._scopes.popitem(last=False)[0], None)
            return calibration

    def is_check_due(self, scope: bytes, text: str) -> bool:
        """Counts a servable request. The count starts anywhere, or short runs would check none,
        and its gaps vary, or traffic that repeats in a cycle could slip between them."""
        drawn = int.from_bytes(digest(text)[:4])
        with self.lock:
            left = self._until_check.get(scope, drawn % CHECK_EVERY)
            if scope in self._scopes:
                self._until_check[scope] = (left or CHECK_EVERY - 5 + drawn % 11) - 1
        return left == 0 and not self._rows.store.readonly  # unstored, it would teach nothing

    def clear(self) -> None:
        with self.lock:
            self._until_check.clear()
            self._scopes.clear()
