"""Runs the real planner on a simulated cluster, as the leading controller does."""

from functools import partial

from baton.core import ROLES
from baton.settings import SchedulingSettings
from baton.simulator._cluster import SimulatedCluster
from baton.simulator._controller import SimulatedController
from controller.elasticity import PLAN_EVERY_S, STARTUP_S, Decision, Planner, Shape, View

_RELAY_S = 0.5  # From a decision, through etcd, until the hosts act on it.
_STUCK_S = 600.0  # With requests open and no token for this long, it stops, so that a deadlock still ends the run.


class SimulatedLeader:
    def __init__(
        self, cluster: SimulatedCluster, settings: SchedulingSettings, until_s: float, startup_s: float = STARTUP_S
    ) -> None:
        """It plans until `until_s`, and then for as long as requests run. A new node takes `startup_s` to serve."""
        self.decisions: list[tuple[float, Decision]] = []
        self.notes: dict[str, None] = {}  # All that the planner has had, in order.
        self._cluster = cluster
        self._settings = settings
        self._until_s = until_s
        self._startup_s = startup_s
        self._leader: tuple[SimulatedController, Planner] | None = None
        self._asked = self._staying()
        self._steps, self._stepped_s = 0, 0.0
        cluster.clock.after(0, self._tick)

    def _staying(self) -> Shape:
        return Shape(*(len(self._cluster.fleet.staying(role)) for role in ROLES))

    def _tick(self) -> None:
        cluster, now = self._cluster, self._cluster.clock.now
        able = [each for each in cluster.controllers.values() if each.alive and not each.frozen and cluster.registry_up]
        if not (self._leader and self._leader[0] in able):
            self._leader = (able[0], Planner(self._settings)) if able else None
        if self._leader:
            self._plan(*self._leader, now)
        if (steps := sum(node.core.steps for node in cluster.nodes.values())) != self._steps:
            self._steps, self._stepped_s = steps, now
        is_serving = any(each.calls for each in cluster.controllers.values()) and now - self._stepped_s < _STUCK_S
        if now < self._until_s or is_serving:
            cluster.clock.after(PLAN_EVERY_S, self._tick)

    def _plan(self, controller: SimulatedController, planner: Planner, now: float) -> None:
        follows = self._settings.follows_plan
        view = View(self._staying() if follows else self._asked, controller.core.budget.nodes.values())
        if decision := planner.plan(view, now):
            self.decisions.append((now, decision))
            self._asked = decision.shape
            if follows:
                counts = {role: decision.shape.of(role) for role in ROLES}
                self._cluster.clock.after(_RELAY_S, partial(self._cluster.fleet.scale, counts, self._startup_s))
        self.notes |= dict.fromkeys(planner.notes)
