"""Chooses how many nodes of each role a host starts with. Pure code."""

import contextlib
from fractions import Fraction
from functools import partial
from typing import NamedTuple

from baton.launch.planning._machine import Machine
from baton.launch.planning._plan import check_devices, make_plan
from baton.launch.planning._pools import TooLittleMemory
from baton.launch.planning._transport import choose_transport
from baton.launch.planning.slots import Plan
from baton.models import ModelSpec
from baton.settings import Settings

_PREFILL_SHARE = Fraction(1, 4)  # Of the GPUs. Of four simulated nodes, 1 + 3 carried the most chat traffic.


class ShapedPlan(NamedTuple):
    settings: Settings  # With a number for each role.
    plan: Plan
    note: str = ""  # For the log: why the shape is not the one given, or which would be better.


class _Shape(NamedTuple):
    prefill: int
    decode: int
    reason: str

    def __str__(self) -> str:
        return f"{self.prefill} prefill + {self.decode} decode"


def plan_host(
    settings: Settings, spec: ModelSpec, machine: Machine, *, on_loopback: bool = False, draft: ModelSpec | None = None
) -> ShapedPlan:
    """Keep a --prefill that was given as a number, and the default where it fits. Otherwise take what suits."""
    planned = partial(make_plan, spec=spec, machine=machine, on_loopback=on_loopback, draft=draft)

    def suited() -> tuple[_Shape, Settings, Plan]:
        best = _best_shape(settings, machine, on_loopback)
        unsplit = _Shape(0, settings.decode, "there is too little memory for more nodes")
        with contextlib.suppress(TooLittleMemory):
            return best, (shaped := _shaped(settings, best)), planned(shaped)
        return unsplit, (shaped := _shaped(settings, unsplit)), planned(shaped)

    if settings.prefill == "auto":
        shape, shaped, plan = suited()
        return ShapedPlan(shaped, plan, f"--prefill auto takes {shape}, since {shape.reason}.")
    if "prefill" in settings.model_fields_set or not settings.decode:
        return ShapedPlan(settings, planned(settings))
    default = _Shape(settings.prefill, settings.decode, "")
    try:
        planned(settings, trims_budget=False)  # What fits only with small steps would leave next to no pool.
    except TooLittleMemory:
        with contextlib.suppress(TooLittleMemory):
            shape, shaped, plan = suited()
            return ShapedPlan(shaped, plan, f"The default of {default} does not fit, so this host runs {shape}.")
        return ShapedPlan(settings, planned(settings))
    best, note = _best_shape(settings, machine, on_loopback), ""
    idles_a_gpu = _shaped(settings, best).ranks < min(settings.ranks, len(machine.gpu_bytes))
    if (best.prefill, best.decode) != (default.prefill, default.decode) and not idles_a_gpu:
        note = f"{best} would suit this host better than {default}, since {best.reason}. --prefill auto takes it."
    return ShapedPlan(settings, planned(settings), note)


def _shaped(settings: Settings, shape: _Shape) -> Settings:
    return settings.model_copy(update={"prefill": shape.prefill, "decode": shape.decode})


def _best_shape(settings: Settings, machine: Machine, on_loopback: bool) -> _Shape:
    """By the devices and the link alone. A --decode that was given is kept."""
    on_gpu, _ = check_devices(_shaped(settings, _Shape(0, settings.decode, "")), machine)
    if not on_gpu:
        return _Shape(1, settings.decode, "on CPUs a prefill node keeps prompts from stalling streams")
    gpus, prefill_size, decode_size = len(machine.gpu_bytes), settings.size("prefill"), settings.size("decode")

    def decode_beside(prefill: int) -> int:
        fitting = max(1, (gpus - prefill * prefill_size) // decode_size)
        return settings.decode if "decode" in settings.model_fields_set else fitting

    def used(prefill: int) -> int:
        return prefill * prefill_size + decode_beside(prefill) * decode_size

    splits = [prefill for prefill in range(1, gpus + 1) if used(prefill) <= gpus]
    if not splits:
        return _Shape(0, decode_beside(0), "no GPU is left for a prefill node, and nodes that share one take turns")
    if choose_transport(settings, machine, on_gpu=True, on_loopback=on_loopback) == "grpc":
        return _Shape(0, decode_beside(0), "gRPC moves KV more slowly than a GPU makes it, which NIXL would not")
    # Prefill gets no more GPUs than decode, unless its one node is larger.
    splits = [count for count in splits if count == 1 or 2 * count * prefill_size <= used(count)]
    prefill = min(
        [0, *splits],
        key=lambda count: (-used(count), abs(Fraction(count * prefill_size, used(count) or 1) - _PREFILL_SHARE)),
    )
    return _Shape(prefill, decode_beside(prefill), "over NIXL, prefill should have about a quarter of the GPUs")
