"""DPBudget: greedy dispatch on the load reports that ride on the nodes' replies. Pure code."""

from collections import deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import NamedTuple

from sortedcontainers import SortedKeyList

from baton.core import ROLES, Role
from baton.protocol import NodeRecord
from baton.protocol import node_pb2 as pb
from baton.settings import DispatchMethod
from controller._cache_index import CacheIndex, Holders, cached_on

# What each method wants least of. Ties go to the node that has waited longest for a dispatch.
_BY_TOKENS = attrgetter("tokens", "requests", "last_number", "record.index")
_KEYS = {
    "total_tokens": _BY_TOKENS,
    "cache_aware": _BY_TOKENS,
    "total_requests": attrgetter("requests", "last_number", "record.index"),
    "round_robin": attrgetter("last_number", "record.index"),
}


class _Charge(NamedTuple):
    number: int
    tokens: int
    prefill_tokens: int
    priority: int


class Ahead(NamedTuple):
    """The part of a node's estimate that a request would not overtake."""

    tokens: int
    requests: int
    prefill_tokens: int


@dataclass(slots=True, eq=False)
class Estimate:
    """A node's newest report, plus every dispatch that the report does not include."""

    id: str
    record: NodeRecord
    capacity: int
    tokens: int = 0  # On a prefill node, those still to be computed or sent. On a decode node, its KV.
    requests: int = 0
    prefill_tokens: int = 0
    last_number: int = 0
    prefilled_s: float = float("-inf")  # When it was last given a prompt that would renew its rates.
    recovered_s: float = float("-inf")  # When its streams will have made up for the prompts that it chose to compute.
    is_silent: bool = False  # It, or one of its ranks, may have frozen.
    report: pb.LoadReport = field(default_factory=pb.LoadReport)
    unreported: deque[_Charge] = field(default_factory=deque)

    @property
    def is_ready(self) -> bool:
        return not (self.report.draining or self.is_silent)


class DPBudget:
    """The load of every node with an open stream, as one controller knows it."""

    def __init__(self, method: DispatchMethod, *, has_priorities: bool = False) -> None:
        self.method = method
        self.has_priorities = has_priorities
        self.nodes: dict[str, Estimate] = {}
        # A node is taken out while its estimate changes, and stays out while it is not ready.
        self._best_first = {role: SortedKeyList(key=_KEYS[method]) for role in ROLES}
        self.cache = CacheIndex()

    def add(self, record: NodeRecord) -> None:
        """Start a node's estimate afresh."""
        self.remove(record.id)
        node = self.nodes[record.id] = Estimate(record.id, record, record.capacity)
        self._best_first[record.role].add(node)
        self.cache.add(record.id, record.block_size)

    def remove(self, node_id: str) -> None:
        if node := self.nodes.pop(node_id, None):
            self._best_first[node.record.role].discard(node)
            self.cache.remove(node_id)

    def suspect(self, node_id: str) -> None:
        """Take a silent node out of routing, until its next report."""
        node = self.nodes[node_id]
        node.is_silent = True
        self._best_first[node.record.role].discard(node)

    def ready(self, role: Role) -> Sequence[Estimate]:
        """The nodes that take dispatches, best first."""
        nodes: Sequence[Estimate] = self._best_first[role]
        return nodes

    def has_ready(self, role: Role, capacity: int) -> bool:
        return self.best_of(self.nodes, role, capacity) is not None

    def is_draining(self, role: Role) -> bool:
        return any(node.report.draining and node.record.role == role for node in self.nodes.values())

    def update(self, node_id: str, report: pb.LoadReport) -> None:
        node = self.nodes[node_id]
        if report.incarnation != node.record.incarnation or report.serial <= node.report.serial:
            return
        role = node.record.role
        self._best_first[role].discard(node)
        while node.unreported and node.unreported[0].number <= report.last_dispatch:
            node.unreported.popleft()
        node.report, node.is_silent = report, report.stalled
        node.requests = report.running + report.waiting + len(node.unreported)
        node.prefill_tokens = report.prefill_tokens + sum(charge.prefill_tokens for charge in node.unreported)
        if role == "prefill":
            node.tokens = node.prefill_tokens + report.unsent_tokens
        else:
            node.tokens = report.kv_tokens + sum(charge.tokens for charge in node.unreported)
        if node.is_ready:
            self._best_first[role].add(node)
        self.cache.update(node_id, report.cache_added, report.cache_evicted)
        self.cache.has_gaps |= bool(report.state_tokens)

    def ahead(self, node: Estimate, priority: int) -> Ahead | Estimate:
        if not self.has_priorities:
            return node
        report, charges = node.report, [charge for charge in node.unreported if charge.priority <= priority]
        if level := next((level for level in report.levels if level.priority > priority), None):
            requests, kv_tokens, prefill_tokens = level.requests, level.kv_tokens, level.prefill_tokens
        else:
            requests, kv_tokens, prefill_tokens = (
                report.running + report.waiting,
                report.kv_tokens,
                report.prefill_tokens,
            )
        prefill_tokens += sum([charge.prefill_tokens for charge in charges])
        # No one overtakes the running step, of which half is left on average.
        prefill_tokens += min(node.prefill_tokens - prefill_tokens, report.chunk_tokens) // 2
        if node.record.role == "prefill":
            tokens = prefill_tokens + report.unsent_tokens
        else:
            tokens = kv_tokens + sum([charge.tokens for charge in charges])
        return Ahead(tokens, requests + len(charges), prefill_tokens)

    def pick(
        self, role: Role, capacity: int, holders: Holders, excluded: Container[str] = (), priority: int = 0
    ) -> Estimate | None:
        """Choose among the ready nodes whose pool holds `capacity` tokens."""
        if self.has_priorities and self.method != "round_robin":
            # Each priority sees other loads, so no one order serves. Ties go by the whole load.
            able = (node for node in self.ready(role) if node.capacity >= capacity and node.id not in excluded)
            return min(able, key=lambda node: self._load_for(node, priority, holders), default=None)
        if self.method != "cache_aware":
            return self.best_of(self.nodes, role, capacity, excluded)
        # Taking away what a node has of the prompt ranks the nodes just as adding what it lacks does.
        groups: list[tuple[int, Container[str]]] = [(0, self.nodes), *holders]
        bests = ((cached, self.best_of(ids, role, capacity, excluded)) for cached, ids in groups)
        finalists = [(node.tokens - cached, node) for cached, node in bests if node]
        return min(finalists, key=lambda each: (each[0], _BY_TOKENS(each[1])[1:]))[1] if finalists else None

    def _load_for(self, node: Estimate, priority: int, holders: Holders) -> int:
        ahead = self.ahead(node, priority)
        if self.method == "total_requests":
            return ahead.requests
        return ahead.tokens - (cached_on(node.id, holders) if self.method == "cache_aware" else 0)

    def best_of(self, ids: Container[str], role: Role, capacity: int, excluded: Container[str] = ()) -> Estimate | None:
        for node in self.ready(role):
            if node.id in ids and node.capacity >= capacity and node.id not in excluded:
                return node
        return None

    def charge(self, node: Estimate, number: int, tokens: int, *, prefills: bool, priority: int = 0) -> None:
        """Count a dispatch until a report includes it."""
        charge = _Charge(number, tokens, tokens if prefills else 0, priority)
        self._best_first[node.record.role].remove(node)
        node.unreported.append(charge)
        node.requests += 1
        node.tokens += tokens
        node.prefill_tokens += charge.prefill_tokens
        node.last_number = number
        self._best_first[node.record.role].add(node)
