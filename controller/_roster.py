"""Which nodes exist, and to which of them the controller has or wants a stream. Pure code.

etcd only adds nodes. One leaves when its stream dies, so an etcd that comes back empty removes no one.
"""

from collections.abc import Iterable

from baton.protocol import Fingerprint, NodeRecord

_REDIAL_S = 0.25
_HOPELESS_FAILURES = 3  # A node that has crashed more often than this in a row is not waited for.
_UNLISTED_S = 300  # How long a node is waited for that its host claims, but that etcd does not list.


class Roster:
    def __init__(self, fingerprint: Fingerprint) -> None:
        self.dialled: dict[str, NodeRecord] = {}  # Those with a stream, open or opening.
        self._heads = self._fingerprint = fingerprint
        self._listed: dict[str, NodeRecord] = {}
        self._to_dial: dict[str, float] = {}  # And from when.
        self._breaks: dict[str, str] = {}
        self._unlisted: dict[str, float] = {}  # Decode nodes with a claim and no record, and since when.

    @property
    def has_dials(self) -> bool:
        return bool(self._to_dial)

    def records(self) -> Iterable[NodeRecord]:
        return (self.dialled | self._listed).values()

    def paired(self) -> list[NodeRecord]:
        return [record for record in self._listed.values() if record.fingerprint == self._fingerprint]

    def expects_decode_node(self, now: float) -> bool:
        if any(now - since < _UNLISTED_S for since in self._unlisted.values()):
            return True
        starting = (record for record in self.paired() if record.state == "starting")
        return any(record.role == "decode" and record.failures <= _HOPELESS_FAILURES for record in starting)

    def adopt_weights(self, hosts: Iterable[Fingerprint]) -> bool:
        """Where the head has read no weights, take the oldest host's, and keep them while any host or stream has them.

        Return whether they have replaced others.
        """
        fitting = [each for each in hosts if each.without_weights() == self._heads]
        if not fitting or self._fingerprint in fitting or self.dialled:
            return False
        old, self._fingerprint = self._fingerprint, fitting[0]
        return bool(old.weights)

    def update(self, records: Iterable[NodeRecord], now: float, claimed: Iterable[str] = ()) -> list[str]:
        """Take etcd's list. Return the nodes whose stream leads to an incarnation that has been replaced."""
        self._listed = listed = {record.id: record for record in records}
        # Loading CUDA can hold the GIL before a node has registered, or for longer than its lease lasts.
        unlisted = (name for name in claimed if name.startswith("decode-") and name not in listed)
        self._unlisted = {name: self._unlisted.get(name, now) for name in unlisted}
        replaced = [name for name, old in self.dialled.items() if listed.get(name, old).incarnation != old.incarnation]
        for node_id in replaced:
            del self.dialled[node_id]
        ready = (record.id for record in self.paired() if record.state == "ready")
        self._to_dial = {node_id: now for node_id in ready if node_id not in self.dialled}
        self._breaks = {node_id: reason for node_id, reason in self._breaks.items() if node_id in self._to_dial}
        return replaced

    def take_dials(self, now: float) -> list[NodeRecord]:
        due = [self._listed[node_id] for node_id, from_s in self._to_dial.items() if from_s <= now]
        for record in due:
            del self._to_dial[record.id]
            self.dialled[record.id] = record
        return due

    def stream_opened(self, node_id: str) -> None:
        self._breaks.pop(node_id, None)

    def stream_broke(self, node_id: str, reason: str, now: float) -> None:
        del self.dialled[node_id]
        if node_id in self._listed:
            self._to_dial[node_id] = now + _REDIAL_S
            self._breaks[node_id] = reason

    def problem(self, record: NodeRecord) -> str:
        """Say why a node gets no requests, if there is more to it than a first start."""
        if record.fingerprint.generation != self._fingerprint.generation:
            return "it is not paired, because it has other settings than the controller while a change is rolled"
        if differences := self._fingerprint.differences(record.fingerprint):
            return f"it is not paired, because it differs from the controller in: {', '.join(differences)}"
        return self._breaks.get(record.id, record.problem)
