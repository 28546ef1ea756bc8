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

if TYPE_CHECKING:
    from continuum.store.questions import QuestionRows

MIN_SIMILARITY = 0.35
NUM_VOTERS = 16
MIN_AGREEING = 2
MIN_TRIALS = 30
MAX_TRIALS = 2048
CHECK_RATE = 0.05
"""The share of servable requests that goes to the backend all the same."""
SCOPE_BYTES = MAX_TRIALS * 8 * 8

_TEMPERATURE = 0.08
"""A neighbour this much less similar has 1/e of the weight."""
_BUDGET_SHARE = 0.85
"""The rest is left for chance, so that a run of a few thousand requests keeps the budget too."""
_DOUBT = 0.5
"""Standard deviations added to the log-odds of an error."""
_MAX_RISK_FACTOR = 10
"""No one reply may be more than this many times `max_error` likely to be wrong."""
_NUM_RECENT_CHECKS = 20
# The prior knows which way each feature points, but next to nothing of how often votes fail.
_PRIOR_MEAN = np.array([0.0, -1.0, 0.7, -1.0])
_PRIOR_PRECISION = np.diag(np.array([3.0, 0.4, 0.4, 0.4]) ** -2)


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
        self.num_trials, self._num_requests = len(voted), trials[:, 5].sum()
        features = np.column_stack([np.ones(len(voted)), voted[:, 1:4]])
        self._coefficients, self._covariance = _fit(features, voted[:, 4])
        risks = self._risks(features)

        eligible = np.flatnonzero(voted[:, 0] >= MIN_AGREEING)
        safest_first = eligible[np.argsort(risks[eligible])]
        self._sorted_risks = risks[safest_first]
        self._expected_errors = np.cumsum(self._sorted_risks * voted[safest_first, 5])

        # A regression over thousands of trials is slow to notice that the answers have changed.
        checks = np.flatnonzero(voted[:, 6])[-_NUM_RECENT_CHECKS:]
        self.is_surprised = bool(voted[checks, 4].sum() > 2 + 2 * risks[checks].sum())

    def _risks(self, features: Any) -> Any:
        deviations = np.sqrt(np.einsum("ni,ij,nj->n", features, self._covariance, features))
        return _sigmoid(features @ self._coefficients + _DOUBT * deviations)

    def risk(self, vote: Vote) -> float:
        return float(self._risks(np.array([[1.0, *vote[1:]]]))[0])

    def allowed_risk(self, max_error: float) -> float:
        budget = _BUDGET_SHARE * max_error * self._num_requests
        count = int(np.searchsorted(self._expected_errors, budget, "right"))
        if not count or self.num_trials < MIN_TRIALS:
            return 0.0
        return min(float(self._sorted_risks[count - 1]), _MAX_RISK_FACTOR * max_error, 0.5)


def _sigmoid(log_odds: Any) -> Any:
    return 0.5 + 0.5 * np.tanh(log_odds / 2)


def _fit(features: Any, errors: Any) -> tuple[Any, Any]:
    """The posterior's mode and covariance, by damped Newton steps."""
    coefficients = _PRIOR_MEAN
    for _ in range(50):
        risks = _sigmoid(features @ coefficients)
        precision = (features.T * (risks * (1 - risks))) @ features + _PRIOR_PRECISION
        slope = features.T @ (errors - risks) - _PRIOR_PRECISION @ (coefficients - _PRIOR_MEAN)
        step = np.linalg.solve(precision, slope)
        coefficients = coefficients + step / max(1.0, largest := np.abs(step).max())
        if largest < 1e-3:
            break
    return coefficients, np.linalg.inv(precision)


class Calibrations(ForkSafe):
    """Those of the recently used scopes. Trials lie in the rows, so all processes share them."""

    def __init__(self, rows: QuestionRows, memory_bytes: int) -> None:
        super().__init__(lock_rank=2)
        self._rows, self._max_scopes = rows, memory_bytes // (2 * SCOPE_BYTES)
        self._scopes: OrderedDict[bytes, tuple[int, Calibration]] = OrderedDict()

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
                self._scopes.popitem(last=False)
            return calibration

    def clear(self) -> None:
        with self.lock:
            self._scopes.clear()
