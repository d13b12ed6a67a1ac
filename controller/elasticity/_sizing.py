"""The nodes that a demand needs, if it is to meet the latency targets. Pure code."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from baton.core import Role
from baton.settings import SchedulingSettings
from controller.elasticity._demand import Demand

_MOST_USE = 0.85  # Of a node's time, or its pool. The rest is for bursts, and for uneven dispatch.
_TAIL = 3.0  # A wait exceeds this many times its mean for one request in twenty.
_SPREAD = 2.0  # Standard deviations of a random load that are allowed for.
_USUAL_SLOWING = 2.0  # With no target that can be met, a step may take this many times its fixed cost.
_LEAST_SLOWING = 1.15  # A target that allows less would need a node for every stream or two.
_MOST_LOAD = 64.0


class Shape(NamedTuple):
    prefill: int
    decode: int

    @property
    def total(self) -> int:
        return self.prefill + self.decode

    def of(self, role: Role) -> int:
        return self.prefill if role == "prefill" else self.decode

    def __str__(self) -> str:
        return f"{self.prefill} prefill + {self.decode} decode"


class Sizing:
    def __init__(self, settings: SchedulingSettings) -> None:
        self._ttft_s = settings.targets_s.get("ttft", math.inf)
        self._tpot_s = settings.targets_s.get("tpot")
        self.prefills_locally = settings.local_prefill == "auto"

    def decode_nodes(self, demand: Demand, prefill: int) -> float:
        """The decode nodes that are needed beside so many `prefill` nodes. It is infinite if no number would do."""
        ranks, step_s = demand.decode_ranks, self._allowed_step_s(demand)
        local = 1.0  # The share of the prompts that decode nodes compute.
        if prefill:
            handed_s = _handed_s(demand)
            carried = _carried(prefill, handed_s, self._ttft_s)
            if demand.prompts * handed_s <= carried:
                local = 0.0
            elif self._overflows_in_time(demand):
                local = 1 - carried / (demand.prompts * handed_s)
            else:
                return math.inf
        streams, prompts, prompt_s = (
            demand.decode_work / ranks,
            local * demand.prompt_work / ranks,
            demand.prompt_s / ranks,
        )
        # A step takes its fixed cost divided by the share of the node's time that the work leaves.
        headroom = 1 - (demand.step_s / ranks / step_s if step_s else 0)
        for_pools = streams + prompts + demand.pools / _MOST_USE
        for_pace = (streams + prompts) / (_MOST_USE * headroom)
        if not prompts:
            return max(for_pools, for_pace)
        # By chance, some streams meet more than their share of prompts, and a short answer cannot make up for it.
        if answer_s := demand.answer_steps * step_s:
            bursts = _SPREAD * math.sqrt(prompts * prompt_s / answer_s)
            root = (bursts + math.sqrt(bursts**2 + 4 * headroom * (streams + prompts))) / (2 * headroom)
            for_pace = max(for_pace, root**2)
        # Beside streams, a prompt gets only a chunk of each step.
        chunked_s = prompt_s + demand.prompt_tokens / demand.chunk_tokens * demand.step_s / ranks * bool(streams)
        for_prompts = _carriers(local * demand.prompts * chunked_s, chunked_s, self._ttft_s)
        return max(for_pools, for_pace, for_prompts)

    def fits(self, demand: Demand, shape: Shape) -> bool:
        return self.decode_nodes(demand, shape.prefill) <= shape.decode

    def holds_streams(self, demand: Demand, decode: int) -> bool:
        """Whether so many decode nodes would keep the running streams to their target, with no prompts to compute."""
        if demand.pools_held > decode or not decode:
            return False
        return (demand.step_s + demand.streams_s / decode) / demand.decode_ranks <= self._allowed_step_s(demand)

    def is_backed_up(self, demand: Demand, prefill: int) -> bool:
        """Whether more prompts wait than chance brings, and enough to use up much of the time for a first token."""
        queue_s, nodes = demand.queue_s / demand.prefill_ranks, max(1, prefill)
        return queue_s / nodes > max(_TAIL * _handed_s(demand), self._ttft_s / 3)

    def load(self, demand: Demand, shape: Shape) -> float:
        """The demand, as a share of the most of its kind that the shape carries within the targets."""
        low, high = 1 / _MOST_LOAD, _MOST_LOAD
        for _ in range(12):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self.fits(demand.times(1 / middle), shape) else (middle, high)
        return high

    def carrying(self, gain: float, demand: Demand, old: Shape, shapes: list[Shape]) -> list[Shape]:
        """Those that carry `gain` times as much of such traffic as the `old` shape does."""
        more = demand.times(gain / self.load(demand, old))
        return [shape for shape in shapes if self.fits(more, shape)]

    def fewest(self, demand: Demand, least: Shape, most: Shape) -> int:
        """The nodes in all of the smallest shape from `least` to `most` that carries the demand, or else of `most`."""
        fewest = most.total
        for prefill in range(least.prefill, most.prefill + 1):
            if prefill + least.decode >= fewest:
                break
            if (decode := self.decode_nodes(demand, prefill)) <= most.decode:
                fewest = min(fewest, prefill + max(least.decode, math.ceil(decode)))
        return fewest

    def unreachable(self, demand: Demand) -> Iterator[str]:
        """Say which targets no number of nodes would meet."""
        if self._tpot_s and self._allowed_step_s(demand) != self._tpot_s * demand.step_tokens:
            yield "The tpot target is too near the time of a step with one stream, so no nodes are added for its sake."
        if demand.prompt_s / max(demand.prefill_ranks, demand.decode_ranks) >= self._ttft_s:
            yield "The mean prompt takes longer than the ttft target on an idle node, so no shape meets that target."

    def describe(self, demand: Demand) -> str:
        prompts, streams = demand.prompt_work / demand.prefill_ranks, demand.decode_work / demand.decode_ranks
        return (
            f"{demand.prompts:.3g} requests a second bring {prompts:.2f} nodes' worth of prefill and {streams:.2f} of "
            f"decode, and fill {demand.pools:.2f} KV pools"
        )

    def _allowed_step_s(self, demand: Demand) -> float:
        fixed_s = demand.step_s / demand.decode_ranks
        target_s = (self._tpot_s or 0) * demand.step_tokens
        return target_s if target_s >= _LEAST_SLOWING * fixed_s else _USUAL_SLOWING * fixed_s

    def _overflows_in_time(self, demand: Demand) -> bool:
        """Routing leaves a prompt to a busy decode node only once the prefill queues are several prompts long."""
        return self.prefills_locally and _TAIL * _handed_s(demand) <= self._ttft_s


def _handed_s(demand: Demand) -> float:
    """KV leaves while it is computed, so the slower of the two sets a prefill node's pace."""
    return max(demand.prompt_s / demand.prefill_ranks, demand.link_s)


def _carriers(work: float, service_s: float, target_s: float) -> float:
    """The nodes that take so much work in each second, if few requests are to wait past the target.

    With the square root's margin, few wait at all. So a target that cannot be met asks for no more than that.
    """
    return max(work / _MOST_USE, work + min(_SPREAD * math.sqrt(work), _spare(service_s, target_s)))


def _carried(nodes: int, service_s: float, target_s: float) -> float:
    """The inverse of `_carriers`."""
    unqueued = (math.sqrt(nodes + _SPREAD**2 / 4) - _SPREAD / 2) ** 2
    return min(_MOST_USE * nodes, max(unqueued, nodes - _spare(service_s, target_s)))


def _spare(service_s: float, target_s: float) -> float:
    """A request that has to queue waits, on average, for one service divided by the nodes that are spare."""
    return _TAIL * service_s / (target_s - service_s) if target_s > service_s else math.inf
