"""Role switching and autoscaling against fixed shapes, in the simulator. One seed gives one result on any machine."""

import gc
import math
import os
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from baton.core import BatonError
from baton.models import ModelSpec
from baton.planner import Testbed, find_gpu
from baton.settings import SchedulingSettings
from baton.simulator import Replay, SimulatedLeader
from baton.stress import Row, summarise
from baton.stress.datasets import Reader
from benchmarks.split import TRACE

_NODES, _PHASE_S = 4, 60
_SWING, _LEAST_RATE, _PERIOD_S = 4, 3.6, 2400  # The trace then lasts for one period.
_DRIFT_ROWS = 500  # About 90 s of the trace.
_SAMPLE_S = 120
_STARTUP_S = 60
_ATTAINMENT = 0.95

Traffic = list[tuple[float, Row]]


class _Bench(NamedTuple):
    gpu: str
    targets: str
    config: str = ""  # Under TRACE_DATA. Without one, the model is the assumed one of 8B.
    ranks: int = 1


class _Phase(NamedTuple):
    rate: float
    prompt: int  # These two are means, from which a request differs by up to half.
    answer: int


class _Result(NamedTuple):
    good: int
    share: float
    node_hours: float
    hours: float


_FAST, _SLOW = _Bench("A100-80GB", "ttft:2000,tpot:15"), _Bench("L40S", "ttft:2000,tpot:50")
_LARGE = _Bench("A100-80GB", "ttft:2500,tpot:50", "configs/meta-llama--Meta-Llama-3.1-70B_config.json", ranks=4)
# An answer lasts about 5 s on the fast one. On the slow one it lasts 20 s, and so reaches far into the next phase.
_PHASES = {
    _FAST: (_Phase(7.5, 4000, 50), _Phase(15, 200, 400)),
    _SLOW: (_Phase(9, 4000, 50), _Phase(22, 200, 500)),
}


def switching(*, slow: bool = False) -> None:
    bench, rng = _SLOW if slow else _FAST, random.Random(0)
    prompts, answers = (list(_draw(rng, phase)) for phase in _PHASES[bench])
    print(f"Requests that meet {bench.targets}, on {_NODES} of the {bench.gpu}. A fixed shape starts each phase empty.")
    most = 2 * _best_fixed(bench, prompts, "long prompts") + _best_fixed(bench, answers, "long answers")
    whole = [(_PHASE_S * at + due_s, row) for at, each in enumerate([prompts, answers, prompts]) for due_s, row in each]
    good = _run(bench, whole, _NODES // 2, _NODES // 2, role_switching=True).good
    print(f"Switching: {good} of {len(whole)}, which is {good / most:.1%} of the best fixed shapes' {most}")


def _best_fixed(bench: _Bench, traffic: Traffic, name: str) -> int:
    """The even split first. Once a shape has served every request, no other can do better."""
    best = 0
    for prefill in sorted(range(_NODES), key=lambda each: (not each, abs(2 * each - _NODES))):
        good = _run(bench, traffic, prefill, _NODES - prefill).good
        print(f"With {name}, {prefill} + {_NODES - prefill}: {good} of {len(traffic)}")
        if (best := max(best, good)) == len(traffic):
            break
    return best


def autoscaling() -> None:
    if "TRACE_DATA" not in os.environ:
        print(f"Skipped: TRACE_DATA names no folder with {TRACE} and {_LARGE.config}")
        return
    traffic = list(_swung(Reader().read(Path(os.environ["TRACE_DATA"], TRACE))))
    print(f"{len(traffic)} requests in {traffic[-1][0]:.0f} s, for {_LARGE.targets}. A node starts in {_STARTUP_S} s.")
    samples = [[each for each in traffic if 0 <= each[0] - at < _SAMPLE_S] for at in range(0, int(traffic[-1][0]), 30)]
    first = _smallest(samples[0], "the start", 2)
    sized = _smallest(max(samples, key=len), "the peak", 2 * sum(first))
    result = _run(_LARGE, traffic, *first, autoscale="1:16", role_switching=True)
    print(
        f"Autoscaling meets the targets for {result.share:.1%}, on {result.node_hours:.2f} node-hours: "
        f"{result.node_hours / (sum(sized) * result.hours):.1%} of those of {sum(sized)} nodes"
    )


def _draw(rng: random.Random, phase: _Phase) -> Iterator[tuple[float, Row]]:
    (rate, prompt, answer), due_s = phase, 0.0
    while (due_s := due_s + rng.expovariate(rate)) < _PHASE_S:
        yield due_s, Row(round(prompt * rng.uniform(0.5, 1.5)), round(answer * rng.uniform(0.5, 1.5)))


def _swung(rows: Sequence[Row]) -> Iterator[tuple[float, Row]]:
    """Play the whole trace at a rate that doubles twice and halves twice. Its bursts stay, and its own drift goes."""
    times_s, due_s = [row.time_s or 0 for row in rows], 0.0
    for index in range(1, len(rows)):
        first, last = max(0, index - _DRIFT_ROWS), min(len(rows) - 1, index + _DRIFT_ROWS)
        own_rate = (last - first) / (times_s[last] - times_s[first])
        height = (1 - math.cos(2 * math.pi * due_s / _PERIOD_S)) / 2
        due_s += (times_s[index] - times_s[index - 1]) * own_rate / (_LEAST_RATE * _SWING**height)
        yield due_s, rows[index]


def _smallest(traffic: Traffic, name: str, least: int) -> tuple[int, int]:
    """The first fixed shape that serves it, of those that are near an even split."""
    traffic = [(due_s - traffic[0][0], row) for due_s, row in traffic]
    for total in range(least, 64):
        for prefill in sorted(range(total), key=lambda each: abs(each - 0.55 * total))[:3]:
            share = _run(_LARGE, traffic, prefill, total - prefill).share
            print(f"At {name}, with {len(traffic)} requests, {prefill} + {total - prefill} serves {share:.1%}")
            if share >= _ATTAINMENT:
                return prefill, total - prefill
            if share < _ATTAINMENT / 4:  # No other split would close such a gap.
                break
    raise BatonError(f"No shape serves {name}.")


def _run(bench: _Bench, traffic: Traffic, prefill: int, decode: int, **flags: Any) -> _Result:
    spec = ModelSpec.read_config(Path(os.environ["TRACE_DATA"], bench.config)) if bench.config else None
    settings = SchedulingSettings(
        tensor_parallel_size=bench.ranks, prefill=prefill, decode=decode, latency_targets=bench.targets, **flags
    )
    cluster = Testbed.calculate(find_gpu(bench.gpu), spec=spec).cluster(settings, seed=0)
    replay = Replay(cluster, [row for _, row in traffic], [due_s for due_s, _ in traffic])
    leader = SimulatedLeader(cluster, settings, traffic[-1][0], _STARTUP_S) if flags else None
    gc.disable()  # It would spend much of the run on passes over the rows.
    replay.run()
    gc.enable()
    for time_s, decision in leader.decisions if leader else ():
        print(f"At {time_s:.0f} s: {decision.reason}")
    targets_ms = {name: 1000 * limit_s for name, limit_s in settings.targets_s.items()}
    share = summarise(replay.timings, targets_ms)["attainment"]
    return _Result(round(share * len(traffic)), share, cluster.fleet.node_seconds / 3600, cluster.clock.now / 3600)
