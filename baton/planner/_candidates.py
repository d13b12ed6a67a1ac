"""The shapes that are worth simulating: their nodes fit, and would meet the targets if they were idle."""

import contextlib
import math
from itertools import product
from statistics import mean

import numpy as np

from baton.core import ROLES, Role, StartupError
from baton.launch.planning import TooLittleMemory
from baton.planner._gpus import GPUS
from baton.planner._shapes import Shape, Speeds, rough_rate, sample_requests, shapes_within
from baton.planner._testbed import Testbed
from baton.planner._trial import Traffic
from baton.settings import SchedulerConfig, SchedulingSettings

_HEADROOM = 1.25  # Over an idle cluster's latency, for targets that leave room for some load.


class Candidates:
    def __init__(self, testbed: Testbed, settings: SchedulingSettings, traffic: Traffic) -> None:
        self._testbed, self._settings, self._traffic = testbed, settings, traffic
        self._samples = sample_requests(traffic.workload)
        self._mean_input = mean(each.input_len for each in self._samples)
        most_token_s = traffic.targets_ms.get("tpot", math.inf) / 1000
        self._speeds = {
            role: {
                size: Speeds.of(testbed.profile.costs.split(size), config, self._samples, most_token_s)
                for size, config in _fitting(testbed, settings, role).items()
            }
            for role in ROLES
        }
        pairs = product(self._speeds["prefill"], self._speeds["decode"])
        self._least_shapes = [Shape(0, 1, size, size) for size in self._speeds["decode"]]
        self._least_shapes += [Shape(1, 1, *sizes) for sizes in pairs]
        self._idle_shares = {shape: self._idle_share(shape) for shape in self._least_shapes}

    def promising(self, devices: int, most_splits: int) -> dict[Shape, float]:
        """With their rough rates, highest first."""
        shapes = shapes_within(devices, {role: list(self._speeds[role]) for role in ROLES})
        rates = {shape: self._rough_rate(shape) for shape in shapes if self._could_meet(shape)}
        ranked = sorted(rates, key=lambda shape: -rates[shape])
        dropped = set([shape for shape in ranked if shape.prefill][most_splits:])
        return {shape: rates[shape] for shape in ranked if shape not in dropped}

    def best_rough_rate(self, devices: int) -> float:
        return max(self.promising(devices, 1).values(), default=0)

    def check(self, devices: int) -> None:
        """Raise StartupError, with the reason and the nearest thing that works, if no shape is worth simulating."""
        if not self._least_shapes:
            raise StartupError(self._why_none_fits())
        fitting = [shape for shape in self._least_shapes if shape.devices <= devices]
        if any(map(self._could_meet, fitting)):
            return
        enough = min((shape.devices for shape in self._least_shapes if self._could_meet(shape)), default=None)
        if not fitting:
            least = min(shape.devices for shape in self._least_shapes)
            raise StartupError(
                f"A node of {self._testbed.profile.model} needs at least {least} devices for its weights and KV, and "
                f"--devices is {devices}. The nearest that works is --devices {enough or least}."
            )
        remedy = f" Or keep the targets, and give --devices {enough}." if enough else ""
        raise StartupError(f"No shape meets the targets, even when idle. {self._nearest_targets(fitting)}{remedy}")

    def _why_none_fits(self) -> str:
        testbed, spec = self._testbed, self._testbed.spec
        larger = [gpu.name for gpu in GPUS if _fitting(Testbed.calculate(gpu, spec=spec), self._settings, "decode")]
        remedy = f"It fits with --gpu {' or '.join(larger)}." if larger else "No known GPU would do."
        return (
            f"{testbed.profile.model} fits no shape. A node can use at most {max(testbed.sizes)} GPUs, which cannot "
            f"hold its weights, its steps and its KV. {remedy}"
        )

    def _nearest_targets(self, shapes: list[Shape]) -> str:
        targets, share = self._traffic.targets_ms, self._traffic.attainment
        # Each target gets its part of the requests that may miss.
        quantile = 1 - (1 - share) / len(targets)

        def reachable(shape: Shape) -> dict[str, float]:
            idle = self._idle_ms(shape)
            return {name: float(np.quantile(idle[name], quantile, method="higher")) for name in targets}

        nearest = min(map(reachable, shapes), key=lambda idle: max(idle[name] / targets[name] for name in targets))
        if math.inf in nearest.values():
            return "Too many requests are longer than a KV pool. Use larger nodes, or skip them with --max-model-len."
        missed = " and ".join(f"{name} is {ms:.0f} ms" for name, ms in nearest.items() if ms > targets[name])
        advised = (f"{name}:{math.ceil(max(targets[name], _HEADROOM * ms))}" for name, ms in nearest.items())
        return f"At best, {missed} for the slower requests. The nearest that works is --goodput {' '.join(advised)}."

    def _could_meet(self, shape: Shape) -> bool:
        return self._idle_shares[shape._replace(prefill=min(shape.prefill, 1), decode=1)] >= self._traffic.attainment

    def _idle_share(self, shape: Shape) -> float:
        idle = self._idle_ms(shape)
        return float(np.all([idle[name] <= ms for name, ms in self._traffic.targets_ms.items()], axis=0).mean())

    def _idle_ms(self, shape: Shape) -> "dict[str, np.typing.NDArray[np.float64]]":
        prefill, decode = self._speeds_of(shape)
        first_s = np.minimum(prefill.first_s, decode.first_s)
        unfit = np.where(np.isinf(decode.token_s), np.inf, 0)
        rest_s = decode.token_s * [max(1, each.output_len - 1) for each in self._samples]
        return {"ttft": 1000 * first_s + unfit, "tpot": 1000 * decode.token_s, "e2el": 1000 * (first_s + rest_s)}

    def _rough_rate(self, shape: Shape) -> float:
        costs = self._testbed.profile.costs.split(shape.prefill_size, shape.decode_size)
        link_s = costs.transfer_token_s * (self._mean_input + costs.state_tokens)
        return rough_rate(shape, *self._speeds_of(shape), link_s) / (1 + costs.crowding)

    def _speeds_of(self, shape: Shape) -> tuple[Speeds, Speeds]:
        decode = self._speeds["decode"][shape.decode_size]
        return self._speeds["prefill"][shape.prefill_size] if shape.prefill else decode, decode


def _fitting(testbed: Testbed, settings: SchedulingSettings, role: Role) -> dict[int, SchedulerConfig]:
    configs = {}
    for size in testbed.sizes:
        with contextlib.suppress(TooLittleMemory):
            configs[size] = testbed.config(settings.sized(size), role)
    return configs
