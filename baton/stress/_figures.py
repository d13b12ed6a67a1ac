"""Sums up a run's timings, under the names that `vllm bench serve` uses."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

RESULT_VERSION = 1
LATENCIES = {"ttft": "First token", "tpot": "Time per token", "itl": "Gap", "e2el": "End to end"}
GOODPUT_TARGETS = ("ttft", "tpot", "e2el")


@dataclass(slots=True)
class Timing:
    due_s: float  # Latency counts from here, so waiting for a free client counts too.
    input_tokens: int
    token_times_s: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    error: str | None = None

    def latencies_ms(self) -> dict[str, list[float]]:
        times = self.token_times_s
        gaps = [1000 * (later - earlier) for earlier, later in pairwise(times)]
        return {
            "ttft": [1000 * (times[0] - self.due_s)],
            "tpot": [sum(gaps) / len(gaps)] if gaps else [],
            "itl": gaps,
            "e2el": [1000 * (times[-1] - self.due_s)],
        }


def summarise(timings: Sequence[Timing], goodput_ms: Mapping[str, float]) -> dict[str, Any]:
    """Failed requests are counted by cause, and stay out of every other figure."""
    done = [timing for timing in timings if timing.error is None]
    start_s = min(timing.due_s for timing in timings)
    duration_s = max((timing.token_times_s[-1] for timing in done), default=start_s) - start_s
    per_s = 1 / duration_s if duration_s else 0.0
    output_tokens = sum(len(timing.token_times_s) for timing in done)
    result: dict[str, Any] = {
        "version": RESULT_VERSION,
        "duration": duration_s,
        "completed": len(done),
        "failed": len(timings) - len(done),
        "failures": dict(Counter(timing.error for timing in timings if timing.error is not None)),
        "total_input_tokens": sum(timing.input_tokens for timing in done),
        "total_cached_tokens": sum(timing.cached_tokens for timing in done),
        "total_output_tokens": output_tokens,
        "request_throughput": len(done) * per_s,
        "output_throughput": output_tokens * per_s,
    }
    samples: dict[str, list[float]] = {name: [] for name in LATENCIES}
    good = 0
    for timing in done:
        own = timing.latencies_ms()
        good += all(value <= limit for name, limit in goodput_ms.items() for value in own[name])
        for name, values in own.items():
            samples[name] += values
    if goodput_ms:
        result["request_goodput"] = good * per_s
    for name, values in samples.items():
        figures = [np.mean(values), *np.percentile(values, [50, 90, 99])] if values else [0.0] * 4
        for label, figure in zip(("mean", "median", "p90", "p99"), figures, strict=True):
            result[f"{label}_{name}_ms"] = float(figure)
    return result
