"""When to change the cluster's shape, and to what. Pure code.

The caller passes a view to `plan` every PLAN_EVERY_S, and has the hosts meet each decision. A decision is a whole shape
and not a step, so nodes that are slow to come, or never come, are neither asked for again nor waited for.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Collection
from typing import NamedTuple

from baton.core import ROLES
from baton.settings import SchedulingSettings
from controller._budget import Estimate
from controller.elasticity._demand import Demand, Meter
from controller.elasticity._sizing import Shape, Sizing

PLAN_EVERY_S = 1.0
STARTUP_S = 60.0  # What a new node is taken to need, until one has been timed.

_SWITCH_WINDOW_S, _SCALE_WINDOW_S = 2.0, 30.0
_TREND_WINDOWS_S = 60.0, 110.0  # A steep rise shows sooner in the first, and a gentle one only in the second.
_SWITCH_REST_S = 3.0  # By then a host has begun the last switch, and the measurement is all of the time since.
_WORTH_SWITCHING = 0.6  # Under this load, any shape will do.
_CLEARLY = 1.1  # A smaller difference is within the error of a measurement.
_BY_FAR = 1.4
_REGRET_S = 600.0  # Growing again within this time shows that shrinking was a mistake.
_WARILY = 1.35  # In place of _CLEARLY, before that mistake is risked again.
_CALM_S = 60.0  # Nodes go only after this long without need of them, or after their start-up time if that is longer.
_MOST_STARTUP_S = 600.0
_MOST_NODES = 1024


class View(NamedTuple):
    asked: Shape  # Of the hosts.
    nodes: Collection[Estimate]
    has_room: Callable[[Shape], bool] = lambda shape: True
    hold: str = ""  # Why nothing may change now.


class Decision(NamedTuple):
    shape: Shape
    reason: str


class Planner:
    def __init__(self, settings: SchedulingSettings) -> None:
        self.notes: list[str] = []  # What holds it back now.
        self.unplaced: Shape | None = None  # What it would ask for, if the hosts had room.
        self._switches = settings.role_switching
        self._follows = settings.follows_plan
        self._scales = bool(settings.autoscale) or not settings.role_switching
        self._least, self._most = settings.node_bounds or (1, _MOST_NODES)
        self._meter = Meter()
        self._sizing = Sizing(settings)
        self._startup_s = STARTUP_S
        self._grown_s: float | None = None  # When it asked for the nodes that have yet to come.
        self._grown_to = 0
        self._decided_s = self._shrunk_s = -math.inf
        self._too_few = 0  # A size that it shrank to and soon had to leave. It goes back only with more to spare.
        self._lopsided_s: float | None = None  # Since when another split of the same nodes has been better.
        self._needs: deque[tuple[float, int]] = deque()  # Since a smaller cluster would have done: when, and its size.

    def plan(self, view: View, now: float) -> Decision | None:
        self._meter.add(view.nodes, now)
        ready = Counter(node.record.role for node in view.nodes if node.is_ready)
        if view.hold:  # Nodes may then come and go for other reasons, which say nothing of a start-up's time.
            self._grown_s = None
        if self._grown_s is not None and ready.total() >= max(view.asked.total, self._grown_to):
            self._startup_s, self._grown_s = min(now - self._grown_s, _MOST_STARTUP_S), None
        demand = self._meter.demand(_SCALE_WINDOW_S, in_time=True)
        self.notes, self.unplaced = [*filter(None, [view.hold]), *self._sizing.unreachable(demand)], None
        # More nodes than were asked for have yet to leave, or else etcd has lost their host's record.
        if view.hold or not view.asked.decode or (self._follows and ready.total() > view.asked.total):
            self._needs.clear()
            self._lopsided_s = None
            return None
        # A host that must give up a node takes a drained one first, and a new role would put that back in service.
        draining = Counter(node.record.role for node in view.nodes if node.report.draining)
        drained = Shape(*(min(draining[role], max(0, view.asked.of(role) - ready[role])) for role in ROLES))
        self.notes += [f"A {role} node is drained, so that role loses no nodes." for role in ROLES if drained.of(role)]
        floor = Shape(*(view.asked.of(role) if drained.of(role) else int(role == "decode") for role in ROLES))
        decision = self._scale(view, demand, drained, floor, now) if self._scales else None
        is_leaving = draining.total() > drained.total  # A node is still on its way out of a role.
        if decision is None and not is_leaving:
            absent = Shape(*(max(0, view.asked.of(role) - ready[role]) for role in ROLES))
            if self._grown_s is not None and now - self._grown_s < 2 * self._startup_s:
                # A node that is starting would be the one to change its role, and would start again.
                floor = Shape(*(view.asked.of(role) if absent.of(role) else floor.of(role) for role in ROLES))
            decision = self._rebalance(view, demand, absent if self._switches else drained, floor, now)
        if decision:
            self._decided_s, self._lopsided_s = now, None
        return decision

    def _scale(self, view: View, demand: Demand, drained: Shape, floor: Shape, now: float) -> Decision | None:
        asked = view.asked
        # Nodes that are asked for now must suit the traffic when they come. The measurement is itself a little old.
        ahead_s = self._startup_s + _SCALE_WINDOW_S
        trends = [each for each in map(self._meter.growth, _TREND_WINDOWS_S) if each]
        growth = max(trends, default=0)
        demand = demand.times(1 + min(1, max(0, growth) * ahead_s))
        anything = Shape(self._most, self._most)
        least = floor if self._switches else asked
        need = self._fewest(demand, drained, least, anything)
        if need > self._most:
            self.notes.append(f"The load needs more than the {self._most} nodes that --autoscale allows.")
        if self._meter.age_s < _SCALE_WINDOW_S / 2:
            need = 0
        # At most twice as many at once, since an overloaded cluster's figures are its least certain.
        if (total := max(self._least, min(need, self._most, 2 * asked.total))) > asked.total:
            self._needs.clear()
            return self._grow(view, demand, drained, total, now)
        most = anything if self._switches else asked
        spare = 1 if growth < 0 else _CLEARLY  # Traffic that is falling makes its own room.
        total = max(self._least, min(self._fewest(demand.times(spare), drained, floor, most), self._most))
        if total <= self._too_few:
            warily = self._fewest(demand.times(_WARILY), drained, floor, most)
            total = max(total, min(warily, self._too_few + 1))
        if total >= asked.total:
            self._needs.clear()
            return None
        self._needs.append((now, total))
        if now - self._needs[0][0] < max(_CALM_S, self._startup_s):
            return None
        total = max(total for _, total in self._needs)
        self._needs.popleft()
        shapes = filter(view.has_room, self._ranked(demand, drained, total, floor, most))
        if shape := next(shapes, None):
            self._grown_s, self._shrunk_s = None, now
            self._too_few = self._too_few if total > self._too_few else 0
            while self._needs and max(each for _, each in self._needs) >= total:  # The rest count toward the next.
                self._needs.popleft()
            cause = f"--autoscale allows {self._most}" if asked.total > self._most else "fewer nodes will do"
            return self._decide("Shrinking", asked, shape, drained, demand, cause)
        return None

    def _grow(self, view: View, demand: Demand, drained: Shape, total: int, now: float) -> Decision | None:
        """No role loses a node here, since those that would make up for it are still to start."""
        asked, most = view.asked, Shape(total, total)
        best = next(iter(self._ranked(demand, drained, total, asked, most)), None)
        if best and not view.has_room(best):
            self.unplaced = best
            self.notes.append(f"The hosts have no room for {best}. Add a host with `baton join`.")
        # With no room for them all, one more is still a gain, and the next call tries another.
        for count in dict.fromkeys([total, asked.total + 1]):
            if shape := next(filter(view.has_room, self._ranked(demand, drained, count, asked, most)[:2]), None):
                self._grown_s, self._grown_to = now, shape.total
                if now - self._shrunk_s < _REGRET_S:
                    self._too_few, self._shrunk_s = asked.total, -math.inf
                cause = f"--autoscale asks for {self._least}" if asked.total < self._least else "more nodes are needed"
                return self._decide("Growing", asked, shape, drained, demand, cause)
        return None

    def _rebalance(self, view: View, usual: Demand, absent: Shape, floor: Shape, now: float) -> Decision | None:
        """Without --role-switching, this may take a node's whole start-up, so it waits as long as shrinking does."""
        asked, sizing, serving = view.asked, self._sizing, _less(view.asked, absent)
        demand = self._meter.demand(_SWITCH_WINDOW_S, in_time=False) if self._switches else usual
        # A queue is its own evidence. Every second of waiting for more would take several to catch up on.
        if self._switches and sizing.is_backed_up(demand, serving.prefill):
            demand = self._meter.demand(PLAN_EVERY_S / 2, in_time=False, least_prompts=1)
        better = []
        if now - self._decided_s >= _SWITCH_REST_S and not sizing.fits(demand.times(1 / _WORTH_SWITCHING), serving):
            splits = self._splits(asked.total, Shape(*map(max, floor, absent)), Shape(asked.total, asked.total))
            splits = [_less(each, absent) for each in splits]
            splits = [each for each in splits if _may_follow(sizing, demand, serving, each)]
            better = sizing.carrying(_CLEARLY, demand, serving, splits)
        if better:  # A few seconds of traffic are believed only if they are far from suiting the shape.
            by_far = sizing.carrying(_BY_FAR, demand, serving, better)
            better = by_far or sizing.carrying(_CLEARLY, usual, serving, better)
        if not better:
            self._lopsided_s = None
            return None
        self._lopsided_s = now if self._lopsided_s is None else self._lopsided_s
        if not self._switches and now - self._lopsided_s < max(_CALM_S, self._startup_s):
            return None
        better.sort(key=lambda shape: sizing.load(demand, shape))
        shapes = [Shape(each.prefill + absent.prefill, each.decode + absent.decode) for each in better]
        if shape := next(filter(view.has_room, shapes), None):
            return self._decide("Switching", asked, shape, absent, demand, "another split suits the traffic")
        self.notes.append(f"{shapes[0]} would suit the traffic, but the hosts cannot run that.")
        return None

    def _fewest(self, demand: Demand, absent: Shape, least: Shape, most: Shape) -> int:
        least = Shape(max(least.prefill - absent.prefill, self._least_prefill), max(least.decode - absent.decode, 1))
        return absent.total + self._sizing.fewest(demand, least, _less(most, absent))

    @property
    def _least_prefill(self) -> int:
        """Whoever has forbidden local prefills does not want them brought back by a shape."""
        return int(not self._sizing.prefills_locally and self._most > 1)

    def _splits(self, total: int, least: Shape, most: Shape) -> list[Shape]:
        counts = range(max(least.prefill, self._least_prefill), min(most.prefill, total) + 1)
        return [Shape(each, total - each) for each in counts if least.decode <= total - each <= most.decode]

    def _ranked(self, demand: Demand, absent: Shape, total: int, least: Shape, most: Shape) -> list[Shape]:
        """The best first. Where the load is too light to tell, that has a prefill node for every two others."""
        return sorted(
            self._splits(total, least, most),
            key=lambda shape: (self._sizing.load(demand, _less(shape, absent)), abs(3 * shape.prefill - total)),
        )

    def _decide(self, verb: str, old: Shape, new: Shape, absent: Shape, demand: Demand, cause: str) -> Decision:
        reason = f"{verb} from {old} to {new}, since {cause}: "
        if not (demand.prompts or demand.decode_work):
            return Decision(new, reason + "there is no traffic.")
        before, after = (self._sizing.load(demand, _less(shape, absent)) for shape in (old, new))
        loads = f"That is {before:.0%} of what the old shape carries within the targets, and {after:.0%} for the new."
        return Decision(new, f"{reason}{self._sizing.describe(demand)}. {loads}")


def _may_follow(sizing: Sizing, demand: Demand, old: Shape, new: Shape) -> bool:
    if new == old:
        return False
    if new.decode < old.decode:  # Many running streams would miss their target, for the sake of a few new prompts.
        return sizing.holds_streams(demand, new.decode)
    # With no prefill node at all, the first long prompts would slow every stream. So it takes a clear overload.
    return bool(new.prefill) or not sizing.fits(demand.times(1 / _CLEARLY**2), old)


def _less(shape: Shape, absent: Shape) -> Shape:
    return Shape(max(0, shape.prefill - absent.prefill), max(0, shape.decode - absent.decode))
