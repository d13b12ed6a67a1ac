"""DPBudget: greedy dispatch on the load reports that ride on the nodes' replies. Pure code."""

from collections import deque
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from baton.core._member import NodeRecord, Role
from baton.core._settings import DispatchMethod
from baton.v1 import _node_pb2 as pb
from controller._cache_index import CacheIndex

_KEYS = {
    "total_tokens": attrgetter("tokens", "requests", "last_number"),
    "total_requests": attrgetter("requests", "last_number"),
    "round_robin": attrgetter("last_number"),
}


class _Charge(NamedTuple):
    number: int
    tokens: int
    prefill_tokens: int


@dataclass(slots=True, eq=False)
class Estimate:
    """A node's newest report, plus every dispatch that the report does not include."""

    id: str
    record: NodeRecord
    capacity: int
    tokens: int = 0
    requests: int = 0
    prefill_tokens: int = 0
    last_number: int = 0  # Ties go to the node that has waited longest for a dispatch.
    report: pb.LoadReport = field(default_factory=pb.LoadReport)
    unreported: deque[_Charge] = field(default_factory=deque)


class DPBudget:
    """The load of every node with an open stream, as one controller knows it."""

    def __init__(self, method: DispatchMethod) -> None:
        self.method = method
        self.nodes: dict[str, Estimate] = {}
        self._by_role: dict[Role, dict[str, Estimate]] = {"prefill": {}, "decode": {}}
        self._caches = {role: CacheIndex() for role in self._by_role}

    def add(self, record: NodeRecord) -> None:
        """Start a node's estimate afresh."""
        self.remove(record.id)
        self.nodes[record.id] = self._by_role[record.role][record.id] = Estimate(record.id, record, record.capacity)
        self._caches[record.role].add(record.id, record.block_size)

    def remove(self, node_id: str) -> None:
        if node := self.nodes.pop(node_id, None):
            self._by_role[node.record.role].pop(node_id, None)
            self._caches[node.record.role].remove(node_id)

    def ready(self, role: Role) -> Mapping[str, Estimate]:
        """The nodes that take dispatches, which leaves out those that drain."""
        return self._by_role[role]

    def is_draining(self, role: Role) -> bool:
        return any(node.report.draining and node.record.role == role for node in self.nodes.values())

    def update(self, node_id: str, report: pb.LoadReport) -> None:
        node = self.nodes[node_id]
        if report.incarnation != node.record.incarnation or report.serial <= node.report.serial:
            return
        while node.unreported and node.unreported[0].number <= report.last_dispatch:
            node.unreported.popleft()
        node.report = report
        if report.draining:
            self._by_role[node.record.role].pop(node_id, None)
        node.requests = report.running + report.waiting + len(node.unreported)
        node.prefill_tokens = report.prefill_tokens + sum(charge.prefill_tokens for charge in node.unreported)
        if node.record.role == "prefill":
            node.tokens = node.prefill_tokens
        else:
            node.tokens = report.kv_tokens + sum(charge.tokens for charge in node.unreported)
        self._caches[node.record.role].update(node_id, report.cache_added, report.cache_evicted)

    def pick(
        self, role: Role, capacity: int, prompt: list[int], cache_salt: str = "", excluded: Container[str] = ()
    ) -> Estimate | None:
        """Choose among the ready nodes whose pool holds `capacity` tokens."""
        nodes = [each for each in self.ready(role).values() if each.capacity >= capacity and each.id not in excluded]
        if self.method != "cache_aware":
            return min(nodes, key=_KEYS[self.method], default=None)
        # Taking away what a node has of the prompt ranks the nodes just as adding what it lacks does.
        cached = self._caches[role].cached_tokens(prompt, cache_salt)
        tokens = [node.tokens - cached.get(node.id, 0) for node in nodes]
        fewest = min(tokens, default=0)
        best = [node for node, count in zip(nodes, tokens, strict=True) if count == fewest]
        return min(best, key=_KEYS["total_requests"], default=None)

    def charge(self, node: Estimate, number: int, tokens: int, *, prefills: bool) -> None:
        """Count a dispatch until a report includes it."""
        charge = _Charge(number, tokens, tokens if prefills else 0)
        node.unreported.append(charge)
        node.requests += 1
        node.tokens += tokens
        node.prefill_tokens += charge.prefill_tokens
        node.last_number = number
