"""Ordered streams between simulated processes, with the ways in which real ones fail."""

import random
from abc import abstractmethod
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from baton.simulator._clock import Clock, Process

KEEPALIVE_S = 10.0  # How long a real stream takes to notice a silent peer.

_END_OF_STREAM = object()


class Host(Process):
    @abstractmethod
    def received(self, end: "End", message: Any) -> None: ...

    @abstractmethod
    def broke(self, end: "End") -> None:
        """The stream has ended, and not because this host closed it."""

    def interrupt(self, seconds: float) -> None:
        """Take this long from its running step, if it has steps."""


@dataclass(eq=False)
class End:
    """One host's end of a stream."""

    host: Host
    peer: "End" = field(init=False)
    label: Any = None  # What the host knows the stream by.
    last_arrival_s: float = float("-inf")
    held: deque[object] = field(default_factory=deque)  # What a partition keeps from arriving.


class _Silence(NamedTuple):
    hosts: frozenset[str]  # One frozen host, or the two sides of a partition.
    until_s: float

    def covers(self, end: End) -> bool:
        return self.hosts <= {end.host.name, end.peer.host.name}


class Network:
    def __init__(self, clock: Clock, rng: random.Random, latency_s: float, jitter_s: float) -> None:
        self.open_ends: dict[End, None] = {}
        self._clock = clock
        self._rng = rng
        self._latency_s = latency_s
        self._jitter_s = jitter_s
        self._silences: list[_Silence] = []

    def delay_s(self) -> float:
        # Cubed, so that most messages are prompt and a few are overtaken by many on other streams.
        return self._latency_s + self._jitter_s * self._rng.random() ** 3

    def connect(self, client: Host, server: Host, label: Any) -> End:
        near, far = End(client, label=label), End(server)
        near.peer, far.peer = far, near
        self.open_ends |= {near: None, far: None}
        if not server.alive:
            self.close(far)
        for silence in self._silences:
            self._watch(near, silence)
        return near

    def send(self, end: End, message: object) -> None:
        if end in self.open_ends:
            target = end.peer
            target.last_arrival_s = max(target.last_arrival_s, self._clock.now + self.delay_s())
            self._clock.at(target.last_arrival_s, partial(self._arrive, target, message))

    def close(self, end: End) -> None:
        self.send(end, _END_OF_STREAM)
        self.open_ends.pop(end, None)

    def reset(self, end: End) -> None:
        """Break a stream. Each side notices in its own time, and what is on its way may be lost."""
        for each in end, end.peer:
            each.host.after(self.delay_s(), partial(self._deliver, each, _END_OF_STREAM))

    def drop_host(self, host: Host) -> None:
        for end in [end for end in self.open_ends if end.host is host]:
            self.close(end)

    def silence(self, hosts: set[str], duration_s: float) -> None:
        """Hold back the messages of one host, or between two. Streams that stay silent for too long are reset."""
        silence = _Silence(frozenset(hosts), self._clock.now + duration_s)
        self._silences.append(silence)
        for end in self.open_ends:
            self._watch(end, silence)
        self._clock.at(silence.until_s, partial(self._heal, silence))

    def _watch(self, end: End, silence: _Silence) -> None:
        if silence.covers(end) and self._clock.now + KEEPALIVE_S < silence.until_s:
            self._clock.after(KEEPALIVE_S, partial(self.reset, end))

    def _heal(self, silence: _Silence) -> None:
        self._silences.remove(silence)
        for end in list(self.open_ends):
            self._release(end)

    def _arrive(self, end: End, message: object) -> None:
        end.held.append(message)
        self._release(end)

    def _release(self, end: End) -> None:
        while end.held and not any(silence.covers(end) for silence in self._silences):
            end.host.post(partial(self._deliver, end, end.held.popleft()))

    def _deliver(self, end: End, message: object) -> None:
        if end not in self.open_ends:
            return
        if message is _END_OF_STREAM:
            del self.open_ends[end]
            end.host.broke(end)
        else:
            end.host.received(end, message)
