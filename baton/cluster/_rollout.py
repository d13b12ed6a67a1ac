"""Decides whose turn it is when hosts change one at a time, and which controllers should get requests. Pure code.

A generation is one set of the head's settings, model and version. Members work only with their own generation, so one
serves while it has both a controller and a decode node. Every host reads the same records, and so picks the same host.
"""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction

from baton.protocol import Claim, HostRecord, NodeRecord, Record, RolloutRecord, Turn


class Rollout:
    def __init__(self, records: Iterable[Record]) -> None:
        records = list(records)
        self.hosts = [each for each in records if isinstance(each, RolloutRecord)]
        self.head = next((host for host in reversed(self.hosts) if host.is_head), None)
        self.target = self.head.generation if self.head else None
        self.pending = [host for host in self.hosts if self.head and (host.wants or host.generation != self.target)]
        self._host_of = {each.id: each.host for each in records if isinstance(each, Claim)}
        # The hosts that should run a decode node, and those where one is ready.
        self._decode_hosts = {each.id for each in records if isinstance(each, HostRecord) and each.decode}
        self._decoding = {
            self._host_of.get(each.id)
            for each in records
            if isinstance(each, NodeRecord) and (each.role, each.state) == ("decode", "ready")
        }
        turn = next((each for each in records if isinstance(each, Turn)), None)
        self.open_turn = turn if turn and not self.is_over(turn) else None
        # Nothing is pending while the head or the last host is away.
        self.is_rolling = bool(self.pending or self.open_turn) or len({host.generation for host in self.hosts}) > 1

    def host_of(self, member: str) -> str | None:
        return self._host_of.get(member)

    def is_over(self, turn: Turn) -> bool:
        """A host comes back with another id, and a pod with another address too. So any like host that has started
        since will do: it shows just as well that the head's settings can start."""
        return all(host.id != turn.host for host in self.hosts) and any(
            host.state == "serving"
            and not host.is_head
            and host.id not in turn.others
            and (host.address == turn.address or host.id in self._decode_hosts or not turn.decodes)
            for host in self.hosts
        )

    def turn_for(self, host: RolloutRecord) -> Turn:
        others = tuple(each.id for each in self.hosts if each != host)
        return Turn(host=host.id, address=host.address, decodes=host.id in self._decode_hosts, others=others)

    def next_host(self) -> RolloutRecord | None:
        """It may go once there is no `obstacle`."""
        can_serve = any(host.generation == self.target and host.id in self._decoding for host in self.hosts)
        everyone, left = Counter(map(self._kind, self.hosts)), Counter(map(self._kind, self.pending))

        def order(host: RolloutRecord) -> tuple[object, ...]:
            others, kind = [each for each in self.hosts if each != host], self._kind(host)
            return (
                self._strands_a_controller(host, others),
                not self._serving(others),  # With one decode host, there is at last no way round a pause.
                can_serve or host.id not in self._decode_hosts,
                host.has_controllers and not can_serve,
                # Each kind keeps pace with the others, so that both generations have about the cluster's shape.
                Fraction(everyone[kind] - left[kind] + 1, everyone[kind]),
                host.has_controllers,
                host.id,
            )

        return min(self.pending, key=order, default=None)

    def obstacle(self) -> str:
        """Say why no host may begin its turn now."""
        if self.target is None:
            return "The head is away"
        if (turn := self.open_turn) and self._is_stalled():
            return f"{turn.address} has left to change, and is not back. If it cannot start, its log says why"
        for host in self.hosts:
            if host.problem:
                return f"{host.address} cannot change: {host.problem}"
        if turn:
            return f"It is the turn of {turn.address}"
        for host in self.hosts:
            if host.state != "serving":
                return f"{host.address} is {host.state}"
            if host in self.pending:
                if not (host.wants and self.target.startswith(host.wants)):
                    return f"{host.address} is preparing"
            elif host.id in self._decode_hosts - self._decoding:
                return f"{host.address} has no decode node that is ready"
        return ""

    def summary(self) -> str:
        if not (host := self.next_host()):
            return f"Rolling a change. {self.obstacle()}." if self.is_rolling else ""
        now = self.obstacle() or f"{host.address} is next"
        return f"Rolling a change, with {len(self.pending)} of {len(self.hosts)} hosts to go. {now.rstrip('.')}."

    def is_open(self, controller: str) -> bool:
        """One that is about to leave or has no decode node closes, but only if clients are better off elsewhere."""
        if not (own := self._host(controller)):
            return True
        staying = [host for host in self.hosts if host.state != "leaving"]
        if own.state == "leaving":
            return not any(host.has_controllers and host.state == "serving" for host in staying)
        serving = self._serving(staying)
        return not serving or own.generation in serving

    def decode_hosts_to_come(self, controller: str) -> list[str]:
        """Name the hosts that are about to bring a decode node to this controller's generation.

        The names change with each turn, since a controller waits only so long for any one.
        """
        own = self._host(controller)
        if not own or own.generation != self.target or self._is_stalled() or any(each.problem for each in self.hosts):
            return []
        coming = (host for host in self.hosts if host in self.pending or host.state == "starting")
        turn = self.open_turn.host if self.open_turn else ""
        return [f"{host.id}-{turn}" for host in coming if host.id in self._decode_hosts]

    def would_strand_a_controller(self, scaled: Iterable[HostRecord]) -> bool:
        """Whether these counts take the last decode node from a generation that has a controller."""

        def generations(decode_hosts: set[str]) -> set[str]:
            return {host.generation for host in self.hosts if host.id in decode_hosts}

        lost = generations(self._decode_hosts) - generations({host.id for host in scaled if host.decode})
        return self.is_rolling and any(host.has_controllers and host.generation in lost for host in self.hosts)

    def _host(self, member: str) -> RolloutRecord | None:
        return next((host for host in self.hosts if host.id == self._host_of.get(member)), None)

    def _is_stalled(self) -> bool:
        """Also for the moments in which a host's command starts again."""
        turn = self.open_turn
        return bool(turn and not any(host.id == turn.host or host.state == "starting" for host in self.hosts))

    def _serving(self, hosts: list[RolloutRecord]) -> set[str]:
        """The generations that these hosts serve."""
        with_controllers = {host.generation for host in hosts if host.has_controllers and host.state != "starting"}
        return with_controllers & {host.generation for host in hosts if host.id in self._decoding}

    def _strands_a_controller(self, host: RolloutRecord, others: list[RolloutRecord]) -> bool:
        """That controller's requests would wait for a decode node that never comes."""
        peers = [each for each in others if each.generation == host.generation]
        is_last = host.id in self._decode_hosts and not any(each.id in self._decoding for each in peers)
        return is_last and host.generation != self.target and any(each.has_controllers for each in peers)

    def _kind(self, host: RolloutRecord) -> str:
        return "controller" if host.has_controllers else "decode" if host.id in self._decode_hosts else "prefill"
