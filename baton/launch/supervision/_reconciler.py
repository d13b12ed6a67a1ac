"""Looks at a host's Ray actors and its records in etcd, and carries out what `_decisions` makes of them."""

import logging
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import assert_never

from baton.cluster import listen
from baton.core import ROLES, Kind, RestartNeeded, Role, StartupError, member_id
from baton.launch._member_factory import MemberFactory
from baton.launch._ray import Ray
from baton.launch.etcd import HostRegistration
from baton.launch.planning import Placement
from baton.launch.supervision._actor_group import ActorGroup, MemberSpec, Site
from baton.launch.supervision._decisions import (
    Action,
    AddController,
    AddNode,
    HostState,
    MemberState,
    Remove,
    Replace,
    Retire,
    Switch,
    additions,
    check_first_start,
    reconcile,
)
from baton.launch.supervision._lifeline import Lifelines, open_host_memory
from baton.launch.supervision._liveness import Liveness
from baton.protocol import Restart

_STOP_MARGIN_S = 5
_PATIENT_POLLS = 20  # For a sick Ray to start a member all the same.
_MOST_NO_SHOWS = 3
_RETIREMENTS = {
    "surplus": (logging.INFO, "Removing %s, once it has drained"),
    "id taken": (logging.WARNING, "Another host has taken the id %s, so this one's drains and takes another"),
}

_log = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self, factory: MemberFactory, registration: HostRegistration, ray_cluster: Ray, scratch: Path, *, is_head: bool
    ) -> None:
        is_foreign = factory.settings.ray_address and sys.platform == "linux"  # Only Linux has sockets with no file.
        self._site = Site(
            factory.settings.cluster_name, scratch, ray_cluster, Lifelines(None if is_foreign else scratch)
        )
        if not is_foreign:
            ray_cluster.needs(Path(self._site.lifelines.address))
        self._factory = replace(factory, host_memory=partial(open_host_memory, self._site.lifelines.memory_ticket))
        self._registration = registration
        self._ray = ray_cluster
        self._is_head = is_head
        self._groups: list[ActorGroup] = []
        self._ailment: str | None = None
        self._stuck_polls = 0
        self._has_started = False
        self._began_s = time.monotonic()

    def node_ids(self) -> list[str]:
        return [group.name for group in self._groups if group.kind != "controller" and not group.is_retiring]

    def have_started(self) -> bool:
        """Go on with the first start. Raise StartupError if it has failed."""
        try:
            self._check_ray()
        except RestartNeeded as error:
            raise StartupError(str(error)) from None
        self._act(additions, self._observe(lambda group: group.liveness))
        self._has_started = check_first_start(self._observe(ActorGroup.poll), time.monotonic() - self._began_s)
        return self._has_started

    def poll(self) -> None:
        """Raise RestartNeeded if only a new Ray would help."""
        self._check_ray()
        self._act(reconcile, self._observe(self._poll))

    def drain(self) -> None:
        """Let the controllers finish their requests, and then the nodes what other hosts' controllers gave them."""
        for of_controllers in True, False:
            groups = [group for group in self._groups if (group.kind == "controller") == of_controllers]
            for group in groups:
                group.retire()
            deadline = time.monotonic() + self._factory.settings.shutdown_timeout + _STOP_MARGIN_S
            while any(group.is_serving() for group in groups) and time.monotonic() < deadline:
                time.sleep(0.05)

    def end_members(self) -> None:
        for group in self._groups:
            group.kill(group.liveness)

    def _check_ray(self) -> None:
        """Members that run need no Ray, so they are not given up until one is missing that it cannot start."""
        self._ray.check_raylet()
        if (ailment := self._ray.ailment()) != self._ailment:
            self._ailment = ailment
            advice = "Serving goes on. If a member has to be started, this whole host will start afresh"
            _log.warning("%s", f"{ailment}. {advice}" if ailment else "Ray is well again")
        lacking = [group for group in self._groups if group.needs_ray]
        self._stuck_polls = self._stuck_polls + 1 if ailment and lacking else 0
        for group in lacking:
            if self._stuck_polls > _PATIENT_POLLS:
                raise RestartNeeded(f"{ailment}, so {group.name} cannot be started.")
            if group.no_shows >= _MOST_NO_SHOWS:
                raise RestartNeeded(f"Ray has failed {group.no_shows} times in a row to start {group.name}.")

    def _poll(self, group: ActorGroup) -> Liveness:
        liveness = group.poll()
        if group.former and group.former.incarnation != liveness.incarnation:
            self._end_switch(group)
        return liveness

    def _end_switch(self, group: ActorGroup) -> None:
        if group.former:
            self._registration.release(group.former.name)
            group.former = None

    def _observe(self, liveness: Callable[[ActorGroup], Liveness]) -> HostState:
        holds, record = self._registration.holds, self._registration.record
        members = [
            MemberState(
                group.kind,
                group.index,
                group.spec.slots,
                liveness(group),
                group.is_retiring,
                holds(group.name),
                bool(group.former),
            )
            for group in self._groups
        ]
        wanted: dict[Kind, int] = {role: record.count(role) for role in ROLES}
        wanted["controller"] = self._factory.settings.controllers
        return HostState(self._factory.plan, wanted, members, self._is_head, record.switching)

    def _act(self, decide: Callable[[HostState], Iterable[Action]], host: HostState) -> None:
        groups = dict(zip(host.members, self._groups, strict=True))
        for action in decide(host):
            match action:
                case Retire(member, why):
                    _log.log(*_RETIREMENTS[why], groups[member].name)
                    groups[member].retire()
                case Remove(member):
                    groups[member].kill(member.liveness)
                    self._end_switch(groups[member])
                    self._registration.release(groups[member].name)
                    self._groups.remove(groups[member])
                case Replace(member):
                    groups[member].replace(member.liveness)
                case Switch(member, role, placement):
                    if (index := self._registration.claim(role)) is None:
                        return
                    when = "which ends its drain" if member.liveness.is_draining else "once it is empty"
                    _log.info("Switching %s to %s, %s", groups[member].name, member_id(role, index), when)
                    groups[member].switch(role, index, self._node_spec(role, index, placement))
                case AddNode(role, placement):
                    if (index := self._registration.claim(role)) is None:
                        return
                    self._add(role, index, self._node_spec(role, index, placement))
                case AddController(position, least_index):
                    if (index := self._registration.claim("controller", least_index)) is None:
                        return
                    self._add("controller", index, self._controller_spec(index, position))
                case _:
                    assert_never(action)

    def _add(self, kind: Kind, index: int, spec: MemberSpec) -> None:
        group = ActorGroup(kind, index, spec, self._site)
        self._groups.append(group)
        if self._has_started:
            _log.info("Adding %s", group.name)

    def _node_spec(self, role: Role, index: int, placement: Placement) -> MemberSpec:
        def stand_in(restart: Restart, pid: int) -> None:
            self._registration.stand_in(self._factory.stand_in(role, placement, index, restart, pid))

        build = partial(self._factory.build_rank, role, placement, index)
        return MemberSpec(build, placement.slots, len(placement.ranks), placement.config.capacity, stand_in=stand_in)

    def _controller_spec(self, index: int, position: int) -> MemberSpec:
        pools = [(group.kind, group.index, group.spec.capacity) for group in self._groups if group.kind != "controller"]
        build, settings = partial(self._factory.build_controller, index, position, pools), self._factory.settings
        port, _ = settings.ports(position)
        return MemberSpec(build, frozenset([position]), listen=partial(listen, settings.host, port, "--port"))
