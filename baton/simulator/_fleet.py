"""Does for simulated nodes what the hosts' reconcilers do: starts, replaces, switches and removes them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol

import msgspec

from baton.core import ROLES, BatonError, Role, member_id, other_role
from baton.protocol import NodeRecord
from baton.simulator._clock import Clock
from baton.simulator._node import SimulatedNode

_DRAIN_POLL_S = 0.05


class Site(Protocol):
    """The cluster, as its fleet sees it."""

    clock: Clock
    nodes: dict[str, SimulatedNode]

    def new_record(self, role: Role, index: int) -> NodeRecord: ...

    def register(self, record: NodeRecord) -> None: ...

    def unregister(self, node_id: str) -> None: ...

    def start_node(self, record: NodeRecord, former: SimulatedNode | None = None) -> None: ...


@dataclass(eq=False)
class _Place:
    """One node's room on a host, over its restarts and its switches."""

    role: Role
    index: int
    taken_s: float
    node: SimulatedNode | None = None  # While one runs. During a switch, it still has its former id.
    is_leaving: bool = False

    @property
    def id(self) -> str:
        return member_id(self.role, self.index)

    @property
    def is_switching(self) -> bool:
        return self.node is not None and self.node.name != self.id


class Fleet:
    def __init__(self, site: Site, restart_s: float, switch_refusal: str) -> None:
        self.shutdown_timeout_s = 30.0
        self.switches = 0
        self.departed: list[SimulatedNode] = []  # Those that were removed, and those that switched, as they were.
        self._site = site
        self._clock = site.clock
        self._restart_s = restart_s
        self._switch_refusal = switch_refusal
        self._places: list[_Place] = []
        self._freed_node_s = 0.0

    @property
    def node_seconds(self) -> float:
        """Since time 0. A node counts while it loads, and while it drains."""
        return self._freed_node_s + sum(self._clock.now - place.taken_s for place in self._places)

    @property
    def size(self) -> int:
        """The nodes that take up room now, leaving ones included."""
        return len(self._places)

    def staying(self, role: Role) -> list[str]:
        """The ids that a role will have once every start, switch and removal has ended."""
        return [place.id for place in self._staying(role)]

    def claimed(self) -> set[str]:
        return {place.id for place in self._places} | {place.node.name for place in self._places if place.node}

    def add(self, role: Role, load_s: float) -> str:
        place = _Place(role, self._free_index(role), max(0.0, self._clock.now))
        self._places.append(place)
        self._load(place, load_s)
        return place.id

    def remove(self, node_id: str) -> None:
        """It first moves its sequences away."""
        self._retire(self._find(node_id))

    def switch(self, node_id: str) -> str:
        """Return the id that the node will have once it has emptied, or raise BatonError."""
        place = self._find(node_id)
        if refusal := self._why_not_switch(place):
            raise BatonError(f"{node_id} cannot switch: {refusal}.")
        if place.role == "decode" and len(self._staying("decode")) == 1:
            raise BatonError(f"{node_id} cannot switch: it is the last decode node.")
        return self._switch(place)

    def scale(self, wanted: Mapping[Role, int], load_s: float) -> None:
        """Switch nodes, and only then remove or add some. A role that is left out keeps its count."""
        counts = {role: wanted.get(role, len(self._staying(role))) for role in ROLES}
        for role in ROLES:
            other = other_role(role)
            by_use = sorted(
                self._staying(role), key=lambda each: (not each.node or each.node.core.draining, each.index)
            )
            for place in by_use[counts[role] :]:
                if len(self._staying(other)) < counts[other] and not self._why_not_switch(place):
                    self._switch(place)
                else:
                    self._retire(place)
        for role in ROLES:
            for _ in range(counts[role] - len(self._staying(role))):
                self.add(role, load_s)

    def died(self, node: SimulatedNode) -> None:
        """One that was switching comes back in its new role."""
        place = next(each for each in self._places if each.node is node)
        if place.is_leaving:
            self._free(place)
            return
        was_switching, place.node = place.is_switching, None
        if was_switching:
            self._depart(node)
        self._clock.after(self._restart_s / 2, partial(self._load, place, self._restart_s / 2))

    def _staying(self, role: Role) -> list[_Place]:
        return [place for place in self._places if place.role == role and not place.is_leaving]

    def _find(self, node_id: str) -> _Place:
        for place in self._places:
            if place.id == node_id and not place.is_leaving:
                return place
        raise BatonError(f"There is no node {node_id}, or it is leaving.")

    def _free_index(self, role: Role) -> int:
        claimed = self.claimed()
        return next(index for index in count() if member_id(role, index) not in claimed)

    def _why_not_switch(self, place: _Place) -> str:
        return self._switch_refusal or ("it is still starting" if not place.node or place.is_switching else "")

    def _load(self, place: _Place, load_s: float) -> None:
        if place in self._places:
            self._site.register(record := self._site.new_record(place.role, place.index))
            self._clock.after(load_s, partial(self._start, place, record))

    def _start(self, place: _Place, record: NodeRecord, former: SimulatedNode | None = None) -> None:
        if place in self._places:
            self._site.start_node(msgspec.structs.replace(record, state="ready"), former)
            place.node = self._site.nodes[record.id]

    def _retire(self, place: _Place) -> None:
        place.is_leaving = True
        if place.node:
            self._once_empty(place.node, partial(self._free, place))
        else:
            self._free(place)

    def _switch(self, place: _Place) -> str:
        assert place.node, "only a running node switches"
        place.role, place.index = (role := other_role(place.role)), self._free_index(role)
        self._once_empty(place.node, partial(self._finish_switch, place, place.node))
        return place.id

    def _finish_switch(self, place: _Place, node: SimulatedNode) -> None:
        if not place.is_leaving:
            self.switches += 1
            self._depart(node)
            pool = {"block_size": node.record.block_size, "num_blocks": node.record.num_blocks}
            self._start(place, msgspec.structs.replace(self._site.new_record(place.role, place.index), **pool), node)

    def _once_empty(self, node: SimulatedNode, then: Callable[[], None]) -> None:
        """At the timeout it hangs up, and the controllers retry what is left."""
        deadline_s = self._clock.now + self.shutdown_timeout_s

        def look() -> None:
            if self._clock.now >= deadline_s:
                node.hang_up()
            if node.core.is_idle:
                then()
            else:
                node.after(_DRAIN_POLL_S, look)

        node.post(partial(node.core.drain, moves=True))
        node.after(_DRAIN_POLL_S, look)

    def _free(self, place: _Place) -> None:
        self._places.remove(place)
        self._freed_node_s += self._clock.now - place.taken_s
        if node := place.node or self._site.nodes.get(place.id):
            self._depart(node)
        self._site.unregister(place.id)

    def _depart(self, node: SimulatedNode) -> None:
        node.stop()
        self.departed.append(self._site.nodes.pop(node.name))
        self._site.unregister(node.name)
