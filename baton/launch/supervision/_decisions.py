"""Decides how a host's members come to match its wanted counts, and replaces those that end. Pure code."""

from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Literal

from baton.core import KINDS, ROLES, Kind, Role, StartupError, member_id, other_role
from baton.launch.planning.slots import Placement, Plan
from baton.launch.supervision._liveness import Liveness

_CLAIM_TIMEOUT_S = 60


@dataclass(frozen=True)
class MemberState:
    kind: Kind
    index: int
    slots: frozenset[int]  # A node's in the plan, or the index of a controller's pair of ports.
    liveness: Liveness
    is_retiring: bool = False
    holds_id: bool = True  # Another host can have taken it while this one was cut off from etcd.
    is_switching: bool = False  # It is still emptying, to become what `kind` and `index` say.


@dataclass(frozen=True)
class HostState:
    plan: Plan
    wanted: Mapping[Kind, int]
    members: Sequence[MemberState]
    is_head: bool
    told_to_switch: Container[str] = ()  # The incarnations of the nodes that an operator has named.

    def staying(self, kind: Kind) -> list[MemberState]:
        return [member for member in self.members if member.kind == kind and not member.is_retiring]

    def missing(self, kind: Kind) -> int:
        return max(0, self.wanted[kind] - len(self.staying(kind)))


@dataclass(frozen=True)
class Retire:
    """Tell a member to drain. It keeps its slots and its id until it is removed."""

    member: MemberState
    why: Literal["surplus", "id taken"]


@dataclass(frozen=True)
class Remove:
    member: MemberState


@dataclass(frozen=True)
class Replace:
    """Start a member again, with the same id and slots."""

    member: MemberState


@dataclass(frozen=True)
class Switch:
    """Give a node the other role, and an id of that role, in the same processes."""

    member: MemberState
    role: Role
    placement: Placement


@dataclass(frozen=True)
class AddNode:
    role: Role
    placement: Placement


@dataclass(frozen=True)
class AddController:
    position: int
    least_index: int


# The caller does them in order. A switch or an addition first claims an id in etcd. If it gets none, the caller drops
# the rest, which are all of those two kinds, and the next call asks for them again.
Action = Retire | Remove | Replace | Switch | AddNode | AddController


def reconcile(host: HostState) -> list[Action]:
    switches = _switches(host)
    host = _without(host, switches)
    retirements = list(_retirements(host))
    retired = {each.member for each in retirements}
    actions: list[Action] = [*retirements]
    remaining = []
    for member in host.members:
        is_retiring = member.is_retiring or member in retired
        if is_retiring and member.liveness.phase != "running":
            actions.append(Remove(member))
            continue
        # A controller that drains takes no connections, so its successor does not wait for it.
        gives_way = member.kind == "controller" and member.liveness.is_leaving and not is_retiring
        if member.liveness.has_ended or gives_way:
            actions.append(Replace(member))
        remaining.append(replace(member, is_retiring=is_retiring))
    # One that is still in its last switch is told once that has ended.
    due = [each for each in switches if not each.member.is_switching]
    return [*actions, *due, *additions(replace(host, members=remaining))]


def additions(host: HostState) -> Iterator[AddNode | AddController]:
    """Nodes come first, so that a controller starts knowing their pools. One that finds no room holds up no other."""
    slots = {slot for member in host.members if member.kind != "controller" for slot in member.slots}
    for role in ROLES:
        for _ in range(host.missing(role)):
            if (placement := host.plan.place(role, slots)) is None:
                break
            slots |= placement.slots
            yield AddNode(role, placement)
    positions = {slot for member in host.members if member.kind == "controller" for slot in member.slots}
    for position in sorted(set(range(host.wanted["controller"])) - positions)[: host.missing("controller")]:
        # controller-0 is the head's, and tells a second head that the cluster's name is in use.
        yield AddController(position, least_index=0 if host.is_head else 1)


def check_first_start(host: HostState, waited_s: float) -> bool:
    """Return whether every member runs. One that fails its first start would fail the next too, so that raises."""
    if any(host.missing(kind) for kind in KINDS):
        if waited_s > _CLAIM_TIMEOUT_S:
            raise StartupError(f"etcd has taken no record of this host for {_CLAIM_TIMEOUT_S} s. Check that it runs.")
        return False
    for member in host.members:
        if member.liveness.has_ended:
            reason = member.liveness.reason
            advice = ". The usual cause is too little memory: use fewer nodes." if reason.endswith(" died") else ""
            raise StartupError(f"{member_id(member.kind, member.index)} did not start: {reason}{advice}")
    return all(member.liveness.phase == "running" for member in host.members)


def _retirements(host: HostState) -> Iterator[Retire]:
    for kind in KINDS:
        yield from (Retire(member, "id taken") for member in host.staying(kind) if not member.holds_id)
        yield from (Retire(member, "surplus") for member in _surplus(host, kind))


def _surplus(host: HostState, kind: Kind) -> list[MemberState]:
    """Those that serve no one go first, and then the newest."""

    def use(member: MemberState) -> tuple[bool, bool, int]:
        # An operator may have named one whose switch has just ended, by an incarnation that it has yet to report.
        return member.is_switching, member.liveness.phase != "running" or member.liveness.is_draining, member.index

    by_use = sorted((member for member in host.staying(kind) if member.holds_id), key=use)
    return by_use[host.wanted[kind] :]


def _switches(host: HostState) -> list[Switch]:
    """Those that an operator has named, and then surplus nodes, for as long as the other role lacks some."""

    def possible(role: Role, members: list[MemberState]) -> Iterator[Switch]:
        for member in members:
            runs = member.liveness.phase == "running" and not member.liveness.is_leaving and member.holds_id
            if runs and (placement := host.plan.switched(role, member.slots)):
                yield Switch(member, other_role(role), placement)

    switches: list[Switch] = []
    for role in ROLES:
        named = [each for each in host.staying(role) if each.liveness.incarnation in host.told_to_switch]
        switches += possible(role, [each for each in named if not each.is_switching])
    rest = _without(host, switches)
    for role in ROLES:
        switches += islice(possible(role, _surplus(rest, role)), rest.missing(other_role(role)))
    return switches


def _without(host: HostState, switches: list[Switch]) -> HostState:
    """What is left to decide. Nodes that switch keep their slots, and each meets one of its new role's count."""
    leaving = {each.member for each in switches}
    members = [replace(each, is_retiring=True) if each in leaving else each for each in host.members]
    gained = Counter[Kind](each.role for each in switches)
    return replace(host, members=members, wanted={kind: max(0, host.wanted[kind] - gained[kind]) for kind in KINDS})
