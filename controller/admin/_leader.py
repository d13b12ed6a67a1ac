"""Elects one controller to run the planner, and passes its decisions to the hosts as an operator's `scale` would.

The leader is whichever controller's lease holds the planner's record. It plans only just after renewing that
lease, so the shape stays while etcd is away.
"""

import asyncio
import logging
import time
from functools import partial

import aetcd
from msgspec import structs

from baton.cluster import Trouble
from baton.core import ROLES, BatonError
from baton.protocol import HostRecord, PlannerDecision, PlannerRecord
from controller.admin._spread import spread
from controller.elasticity import PLAN_EVERY_S, Decision, Planner, Shape, View
from controller.server import Controller

OPERATORS_HOLD_S = 600

_KEPT_DECISIONS = 10
_REPEAT_NOTE_S = 600

_log = logging.getLogger("baton.planner")
_log.setLevel(logging.INFO)  # Members otherwise log only warnings.


class Leader:
    def __init__(self, controller: Controller) -> None:
        identity = controller.identity
        self.trouble = Trouble(identity.registry.etcd, identity.id, "stand for leader")
        self._controller = controller
        self._registry = identity.registry
        self._settings = identity.settings
        self._term: tuple[int, Planner, PlannerRecord] | None = None  # While it leads, with its lease.
        self._noted_s: dict[str, float] = {}

    async def run(self) -> None:
        await self._registry.hold_lease(self._tend, self.trouble)

    async def _tend(self, client: aetcd.Client, lease_id: int) -> None:
        entry = await client.get(self._registry.key(PlannerRecord, "leader"))
        if entry and self._term and entry.lease == self._term[0] == lease_id:
            await self._lead(client, entry, *self._term)
        else:
            self._term = None
            if not entry and self._controller.healthy and self._controller.hosts:
                await self._stand(client, lease_id)
        await asyncio.sleep(PLAN_EVERY_S)

    async def _stand(self, client: aetcd.Client, lease_id: int) -> None:
        """Carry on from the last leader's record, so that neither the metric nor the history starts again."""
        name, asked = self._controller.identity.id, _asked(self._controller.hosts)
        last = self._controller.planned or PlannerRecord(leader=name, prefill=asked.prefill, decode=asked.decode)
        record = structs.replace(last, leader=name, notes=())
        (key, value), steps = self._registry.encode(record), client.transactions
        if (await client.transaction([steps.create(key) == 0], [steps.put(key, value, lease_id)], []))[0]:
            self._term = lease_id, Planner(self._settings), record
            _log.info("%s now runs the planner", name)

    async def _lead(
        self, client: aetcd.Client, entry: aetcd.KeyValue, lease_id: int, planner: Planner, record: PlannerRecord
    ) -> None:
        view = self._view(record)
        decision = planner.plan(view, time.monotonic())
        if decision and self._settings.follows_plan:
            decision = await self._carry_out(decision, view.asked)
        decisions = record.decisions
        if decision:
            _log.info("%s", decision.reason, extra={"fields": decision.shape._asdict()})
            decisions = (*decisions, PlannerDecision(time.time(), *decision.shape, decision.reason))[-_KEPT_DECISIONS:]
        self._log_notes(planner.notes)
        wanted = planner.unplaced or (decision.shape if decision else view.asked)
        record = structs.replace(record, **wanted._asdict(), notes=tuple(planner.notes), decisions=decisions)
        self._term = lease_id, planner, record
        (key, value), steps = self._registry.encode(record), client.transactions
        if value != entry.value:
            await client.transaction([steps.mod(key) == entry.mod_revision], [steps.put(key, value, lease_id)], [])

    def _view(self, record: PlannerRecord) -> View:
        core, hosts = self._controller.core, self._controller.hosts
        nodes, hold = core.budget.nodes.values(), ""
        if 2 * len(nodes) < sum(each.state == "ready" for each in core.roster.paired()):
            hold = "The leader cannot reach most nodes, and so does not know their load. The shape stays."
        if self._controller.rollout.is_rolling:  # A controller then sees only the load of its own generation.
            hold = "A change is being rolled, and the shape stays until every host has it."
        if not self._settings.follows_plan:
            return View(Shape(record.prefill, record.decode), nodes, hold=hold)
        if until_s := _held_until_s(hosts):
            hold = f"An operator has set the counts, so they stay until {_clock(until_s)}."
        return View(_asked(hosts), nodes, partial(_has_room, hosts), hold)

    async def _carry_out(self, decision: Decision, asked: Shape) -> Decision | None:
        """Return it as it should be told, or None if the hosts' records have changed since it was made."""
        told: Decision | None = None

        def change(hosts: list[HostRecord]) -> list[HostRecord]:
            nonlocal told
            told = None
            if _asked(hosts) != asked or _held_until_s(hosts) or not _has_room(hosts, decision.shape):
                return hosts
            told = decision
            if scaled_at_s := max(host.scaled_at_s for host in hosts):
                undoes = f" This replaces the counts that an operator set at {_clock(scaled_at_s)}."
                told = decision._replace(reason=decision.reason + undoes)
            return [structs.replace(host, scaled_at_s=0.0) for host in _spread(hosts, decision.shape)]

        await self._registry.rewrite_hosts(change)
        return told

    def _log_notes(self, notes: list[str]) -> None:
        now = time.monotonic()
        self._noted_s = {note: at_s for note, at_s in self._noted_s.items() if now - at_s < _REPEAT_NOTE_S}
        for note in notes:
            if note not in self._noted_s:
                self._noted_s[note] = now
                _log.warning("%s", note)


def _asked(hosts: list[HostRecord]) -> Shape:
    return Shape(*(sum(host.count(role) for host in hosts) for role in ROLES))


def _spread(hosts: list[HostRecord], shape: Shape) -> list[HostRecord]:
    return spread(hosts, {role: shape.of(role) for role in ROLES})


def _has_room(hosts: list[HostRecord], shape: Shape) -> bool:
    try:
        _spread(hosts, shape)
    except BatonError:
        return False
    return True


def _held_until_s(hosts: list[HostRecord]) -> float:
    """0 once no operator's counts hold."""
    until_s = max((host.scaled_at_s for host in hosts), default=0) + OPERATORS_HOLD_S
    return until_s if until_s > time.time() else 0


def _clock(time_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(time_s))
