"""Fits the costs of steps and messages to the times that were observed. Pure code."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations
from statistics import median
from typing import Any, NamedTuple

import numpy as np

from baton.core import Slice
from baton.simulator._costs import Costs

_UNKNOWNS = "step_s", "token_s", "prefill_pair_s", "decode_context_s", "sample_s", "latency_s"
# At one size, all-reduces cannot be told from arithmetic, so the fit counts them as that.
_FREE = replace(Costs(all_reduce_s=0, all_reduce_token_s=0, kv_heads=0), **dict.fromkeys(_UNKNOWNS, 0))
_POOR_FIT, _UNSTEADY = 0.2, 1.3


class Observation(NamedTuple):
    what: str
    steps: list[list[Slice]]
    messages: int
    seconds: float
    size: int = 1  # The ranks of the node that took the step.

    def predict_s(self, costs: Costs) -> float:
        return sum(map(costs.split(self.size).of_step, self.steps)) + self.messages * costs.latency_s


def fit(observations: Sequence[Observation]) -> Costs:
    """Least squares of the relative errors, with no cost below zero. Six unknowns allow trying every subset."""
    names = _UNKNOWNS
    units = [_with(_FREE, {name: 1.0}) for name in names]
    matrix = np.array([[each.predict_s(unit) / each.seconds for unit in units] for each in observations])
    scales = np.maximum(matrix.max(axis=0), 1e-12)
    candidates = []
    for size in range(1, len(names) + 1):
        for subset in map(list, combinations(range(len(names)), size)):
            values = np.linalg.lstsq(matrix[:, subset] / scales[subset], np.ones(len(matrix)))[0] / scales[subset]
            if (values >= 0).all():
                error = float(np.square(matrix[:, subset] @ values - 1).sum())
                candidates.append((error, {names[index]: float(at) for index, at in zip(subset, values, strict=True)}))
    return _with(_FREE, min(candidates, key=lambda each: each[0])[1])


def typical(observations: Sequence[Observation]) -> list[Observation]:
    """Of each kind, the one with the median time."""
    return [own[len(own) // 2] for own in _by_kind(observations)]


def doubts(observations: Sequence[Observation], costs: Costs) -> list[str]:
    found = []
    if (error := max(abs(each.predict_s(costs) / each.seconds - 1) for each in typical(observations))) > _POOR_FIT:
        found.append(f"Its fit is off by up to {error:.0%}. Was the machine otherwise quiet?")
    # Leaving out the fastest and the slowest round, as the median does.
    spreads = [own[-2].seconds / own[1].seconds for own in _by_kind(observations) if len(own) > 3]
    if (spread := median(spreads or [1])) > _UNSTEADY:
        found.append(f"Its measurements varied by {spread - 1:.0%} between rounds. Calibrate on a quiet machine.")
    return found


def _by_kind(observations: Sequence[Observation]) -> list[list[Observation]]:
    """Each kind's, fastest first."""
    kinds = defaultdict(list)
    for each in observations:
        kinds[each.what].append(each)
    return [sorted(own, key=lambda each: each.seconds) for own in kinds.values()]


def _with(costs: Costs, values: dict[str, Any]) -> Costs:
    return replace(costs, **values)
