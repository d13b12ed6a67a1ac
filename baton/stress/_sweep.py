"""Searches for the highest rate that a cluster sustains, with enough requests meeting their latency targets."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from baton.core import StartupError
from baton.stress._workload import Row, Workload, due_times

CONFIRM = 10  # How many times as long as the workload the runs are that confirm a rate.

_PRECISION = 1.05
_MOST_DOUBLINGS = 12
_MOST_HALVINGS = 5  # Each takes twice as long as the last.
_KEPT = "attainment", "request_goodput", "completed", "failed", "p99_ttft_ms", "p99_tpot_ms", "p99_itl_ms"

Result = dict[str, Any]


class Trial(NamedTuple):
    rate: float
    workload: Workload
    due_s: list[float]


class Pacing(NamedTuple):
    """The pattern of a workload's arrivals, which can be stretched to any rate."""

    own_times: bool = False  # A trace's, in place of random ones.
    burstiness: float = 1.0
    seed: int = 0

    def due_s(self, rows: Sequence[Row], rate: float) -> list[float]:
        due_s = due_times(rows, None if self.own_times else 1, self.burstiness, 1, self.seed)
        if not (span_s := max(due_s)) or math.isinf(rate):
            raise StartupError(
                "To vary the rate, requests must be due at different times. Give more, or a finite --request-rate."
            )
        return [time_s * ((len(due_s) - 1) / span_s / rate) for time_s in due_s]


class Sweep:
    """Short runs find a rate. They start with empty queues and so flatter it, and long ones lower it until it holds.

    Runs of one length have the same arrivals, stretched. The caller runs each trial and records its result.
    """

    def __init__(
        self, workload: Workload, attainment: float, pacing: Pacing, first_rate: float, confirm: int = CONFIRM
    ) -> None:
        """A `confirm` of 1 makes no long runs."""
        self._workload = workload
        self._pacing = pacing
        self._first_rate = first_rate
        self._attainment = attainment
        self._laps = min(confirm, workload.most_laps)
        self._short: dict[float, Result] = {}
        self._long: dict[float, Result] = {}

    def trials(self) -> Iterator[Trial]:
        while rate := self._next_short():
            yield self._trial(rate, self._workload)
        first = self._bracket(self._short)[0] if self._laps > 1 else None
        while first:
            while rate := self._next_long(first):
                yield self._trial(rate, self._workload.repeated(self._laps))
            first = self._lengthen()

    def _lengthen(self) -> float | None:
        """If the long runs were over before a conversation was, return their rate, for longer ones to start from."""
        if not (met := self._bracket(self._long)[0]):
            return None
        wanted = self._workload.laps_to_settle(met, self._long[met]["mean_e2el_ms"] / 1000)
        if (laps := min(wanted, self._workload.most_laps)) <= self._laps:
            return None
        self._laps, self._short, self._long = laps, self._short | self._long, {}
        return met

    def record(self, trial: Trial, result: Result) -> None:
        (self._short if trial.workload is self._workload else self._long)[trial.rate] = result

    def result(self) -> Result | None:
        """The result at the highest rate that was sustained, or else at the lowest that was tried."""
        if not (results := self._long or self._short):
            return None
        met, missed = self._bracket(results)
        trials = [
            {"rate": rate, "sustained": self._sustained(each)} | {name: each[name] for name in _KEPT}
            for rate, each in (*self._short.items(), *self._long.items())
        ]
        sweep: Result = {"attainment": self._attainment, "max_rate": met, "confirmed": bool(self._long and met)}
        sweep |= {"missed_rate": missed or self._bracket(self._short)[1], "trials": trials}
        return results[met or min(results)] | {"sweep": sweep}

    def _next_short(self) -> float | None:
        """Double or halve until the limit lies between two rates, and then bisect."""
        met, missed = self._bracket(self._short)
        if met and missed:
            return _between(met, missed)
        if met:
            # If all came within a tenth of one request's life, the run is too short for any rate to build a queue.
            one_burst = 1000 * (len(self._workload.rows) - 1) / met < self._short[met]["median_e2el_ms"] / 10
            return None if one_burst or len(self._short) > _MOST_DOUBLINGS else 2 * met
        if missed:
            # Where no requests overlapped, or none was served, a lower rate changes nothing.
            result, due_s = self._short[missed], sorted(self._trial(missed, self._workload).due_s)
            apart = result["max_e2el_ms"] < 1000 * min(later - earlier for earlier, later in pairwise(due_s))
            return None if apart or not result["completed"] or len(self._short) > _MOST_HALVINGS else missed / 2
        return self._first_rate

    def _next_long(self, first: float) -> float | None:
        """Go down in growing steps, or at once to what an overloaded run got through, and then bisect."""
        met, missed = self._bracket(self._long)
        if not missed:
            return None if met else first
        if met:
            return _between(met, missed)
        if len(self._long) > _MOST_DOUBLINGS or not self._long[missed]["completed"]:
            return None
        served = missed / (1 + max(0.0, self._long[missed]["queue_growth"]))
        return float(min(missed / _PRECISION ** (2 ** min(4, len(self._long) - 1)), served))

    def _trial(self, rate: float, workload: Workload) -> Trial:
        return Trial(rate, workload, self._pacing.due_s(workload.rows, rate))

    def _bracket(self, results: dict[float, Result]) -> tuple[float | None, float | None]:
        met = [rate for rate, result in results.items() if self._sustained(result)]
        return max(met, default=None), min(results.keys() - met, default=None)

    def _sustained(self, result: Result) -> bool:
        return bool(result["attainment"] >= self._attainment) and not falls_behind(result)


def falls_behind(result: Result) -> bool:
    """Whether the queue grew by more than chance would make it, which is less the longer the run."""
    return bool(result["queue_growth"] > 0.5 / math.sqrt(max(1, result["completed"])))


def _between(met: float, missed: float) -> float | None:
    return math.sqrt(met * missed) if missed / met > _PRECISION + 1e-9 else None
