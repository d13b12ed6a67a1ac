"""The rates that three real shapes sustain, against those of the calibrated simulator.

A shared machine's speed drifts from minute to minute, so one sweep after another would compare minutes, not shapes.
Here the calibrations and every shape's runs take turns, and each figure is a typical one.
"""

import asyncio
import contextlib
import math
import os
from itertools import combinations, product
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

from baton.stress import falls_behind
from benchmarks.cluster import baton_up
from benchmarks.command import run_baton
from benchmarks.split import SHAPES, calibrate


class _Workload(NamedTuple):
    prompt: int
    answer: int
    turns: int
    targets: str

    @property
    def flags(self) -> list[str]:
        lengths = f"--random-input-len={self.prompt} --random-output-len={self.answer}"
        return f"{lengths} --num-turns={self.turns} --goodput {self.targets}".split()


_WORKLOADS = {
    "Documents": _Workload(640, 12, 1, "ttft:3000 tpot:200"),
    "Replies": _Workload(64, 32, 1, "ttft:600 tpot:50"),
    "Chats": _Workload(32, 24, 4, "ttft:500 tpot:50"),
}
_RUN_S, _LEAST_REQUESTS, _ATTAINMENT = 13, 40, 0.9
_ROUNDS, _ROUNDS_FOR_A_PROFILE = 10, 2
_FIRST_TOKENS_PER_S, _MOST_STEP, _LEAST_STEP = 1200, 1.4, 1.1
_POOL = "--num-blocks=1024"  # Six nodes are up at once.
_CLEAR = 1.2  # Shapes that differ by less may come in either order.
_PROFILES = Path("build/sustained")

_Cell = tuple[str, str]  # A workload and a shape.


class Staircase:
    """Goes up after a rate that was sustained and down after one that was not, and so settles where half are."""

    def __init__(self, workload: _Workload) -> None:
        self.workload = workload
        self.rates = [_FIRST_TOKENS_PER_S / (workload.prompt + workload.answer)]
        self._met: list[bool] = []
        self._step = _MOST_STEP

    async def climb(self, *command: str) -> None:
        # No two runs on a cluster have one seed, or the later would find its prompts in the cache.
        rate, seed = self.rates[-1], len(self.rates) * len(_WORKLOADS) + [*_WORKLOADS.values()].index(self.workload)
        count = max(_LEAST_REQUESTS, round(rate * _RUN_S))
        flags = f"--num-prompts={count}", f"--request-rate={rate}", f"--seed={seed}"
        result = await run_baton(*command, *self.workload.flags, *flags)
        self._met.append(met := result["attainment"] >= _ATTAINMENT and not falls_behind(result))
        if self._met[-2:] == [not met, met]:
            self._step = max(_LEAST_STEP, self._step**0.5)
        elif self._met[-3:] == [met] * 3:  # The last turn was by chance.
            self._step = min(_MOST_STEP, self._step**2)
        self.rates.append(rate * self._step if met else rate / self._step)

    @property
    def settled(self) -> list[float]:
        """The rates after the first few."""
        return self.rates[_ROUNDS // 3 :]


async def run() -> None:
    os.makedirs(_PROFILES, exist_ok=True)
    real = {cell: Staircase(_WORKLOADS[cell[0]]) for cell in product(_WORKLOADS, SHAPES)}
    profiles: list[Path] = []
    async with contextlib.AsyncExitStack() as stack:
        clusters = {
            name: await stack.enter_async_context(baton_up("--no-enable-log-requests", _POOL, *shape))
            for name, shape in SHAPES.items()
        }
        for number in range(_ROUNDS):
            if number % _ROUNDS_FOR_A_PROFILE == _ROUNDS_FOR_A_PROFILE // 2:
                profiles.append(_PROFILES / f"profile-{len(profiles)}.json")
                await calibrate(clusters["1+1-auto"], profiles[-1])
            for (_, shape), stairs in real.items():
                await stairs.climb("stress", f"--base-url={clusters[shape].url}", "--ignore-eos")
            print(f"After round {number + 1}:", *(f"{each.rates[-1]:.1f}" for each in real.values()), flush=True)
    simulated = {cell: await asyncio.gather(*(_simulated(cell, each) for each in profiles)) for cell in real}
    _compare({cell: each.settled for cell, each in real.items()}, simulated)


async def _simulated(cell: _Cell, profile: Path) -> float:
    """With the same seeds as the real runs had."""
    stairs = Staircase(_WORKLOADS[cell[0]])
    for _ in range(_ROUNDS):
        await stairs.climb("simulate", f"--profile={profile}", *SHAPES[cell[1]])
    return geometric_mean(stairs.settled)


def _compare(real_rates: dict[_Cell, list[float]], simulated_rates: dict[_Cell, list[float]]) -> None:
    real = {cell: geometric_mean(rates) for cell, rates in real_rates.items()}
    simulated = {cell: median(rates) for cell, rates in simulated_rates.items()}
    print("| Workload | Cluster | Simulated, requests/s | Real | Error |\n|---|---|--:|--:|--:|")
    for cell in real:
        sides = (simulated[cell], simulated_rates[cell]), (real[cell], real_rates[cell])
        figures = (f"{rate:.1f} ({min(rates):.1f} to {max(rates):.1f})" for rate, rates in sides)
        print("|", " | ".join([*cell, *figures, f"{simulated[cell] / real[cell] - 1:+.0%}"]), "|")
    for workload, (first, second) in product(_WORKLOADS, combinations(SHAPES, 2)):
        ratios = [rates[workload, second] / rates[workload, first] for rates in (real, simulated)]
        if abs(math.log(ratios[0])) > math.log(_CLEAR):
            print(f"{workload}: {second} carries {ratios[0]:.2f} times what {first} does. Simulated: {ratios[1]:.2f}")
