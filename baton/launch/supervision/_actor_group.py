"""One member's place on a host, and the processes that fill it now: one for each rank, which all end together."""

import contextlib
import logging
import secrets
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from baton.core import Kind, Role, Shard, StartupError, member_id
from baton.launch._ray import Ray
from baton.launch._scratch import is_full
from baton.launch.supervision._actor import Member
from baton.launch.supervision._lifeline import Lifelines, Order
from baton.launch.supervision._liveness import DIED, Liveness, blame, next_restart
from baton.launch.supervision._placing import Actors
from baton.launch.supervision._worker import Worker
from baton.protocol import Restart

_log = logging.getLogger(__name__)


class MemberSpec(NamedTuple):
    build: Callable[..., Member]  # From its Restart or None, its Shard, and a controller's listening socket.
    slots: frozenset[int]  # A node's in the plan, or the index of a controller's pair of ports.
    size: int = 1
    capacity: int = 0  # Of a node's pool, in tokens.
    listen: Callable[[], socket.socket] | None = None  # Opens a controller's HTTP port.
    stand_in: Callable[[Restart, int], None] | None = None  # Keeps a node in status while it waits, with its last pid.


class Site(NamedTuple):
    """What all the members of a host share."""

    cluster_name: str
    scratch: Path
    ray: Ray
    lifelines: Lifelines


class Former(NamedTuple):
    """What a node was when it was told to switch roles."""

    name: str
    incarnation: str


class _Incarnation(NamedTuple):
    actors: Actors
    workers: list[Worker]


class ActorGroup:
    def __init__(self, kind: Kind, index: int, spec: MemberSpec, site: Site) -> None:
        self.kind, self.index, self.spec = kind, index, spec
        self.name = member_id(kind, index)
        self.is_retiring = False
        self.former: Former | None = None  # Until a switch has ended.
        self.no_shows = 0  # The starts in a row for which Ray gave no process, though there was room on the disk.
        self._site = site
        self._current: _Incarnation | None = None  # None while it waits after a failure.
        self._predecessors: list[_Incarnation] = []  # Controllers that are finishing their requests.
        self._restart: Restart | None = None
        self._running_since_s = self._waits_until_s = 0.0
        self._waits_for_room = False
        self._last_pid = 0
        # Held here, so that connections queue in it from one incarnation of a controller to the next.
        self._listening: socket.socket | None = None
        self._start()

    @property
    def liveness(self) -> Liveness:
        """As rank 0 last answered. It is running only once all are."""
        return self._current.workers[0].liveness if self._current else Liveness("starting", 0)

    @property
    def needs_ray(self) -> bool:
        return not self._current or not all(worker.arrived for worker in self._current.workers)

    def poll(self) -> Liveness:
        for old in list(self._predecessors):
            if (ended := old.workers[0].poll()).has_ended:
                self._predecessors.remove(old)
                self._end(old, ended)
        if not self._current:
            if time.monotonic() >= self._waits_until_s or (self._waits_for_room and not is_full(self._site.scratch)):
                self._start()
            return self.liveness
        workers = self._current.workers
        ranks = [worker.poll() for worker in workers]
        if ranks[0].phase == "running":
            self._running_since_s = self._running_since_s or time.monotonic()
        if len(ranks) == 1 or not any(each.phase == "failed" for each in ranks):
            return ranks[0]
        dead = Liveness("failed", 0, DIED)
        ranks = [dead if worker.has_died() else each for worker, each in zip(workers, ranks, strict=True)]
        return self.liveness._replace(phase="failed", reason=blame(ranks))

    def retire(self) -> None:
        self.is_retiring = True
        self._stop_listening()
        if self._current:
            self._current.workers[0].order(Order.LEAVE)

    def switch(self, role: Role, index: int, spec: MemberSpec) -> None:
        """From now on it counts as a node of that role, and restarts as one."""
        assert self._current, "only a running node switches"
        self.former = Former(self.name, self.liveness.incarnation)
        self.kind, self.index, self.spec, self.name = role, index, spec, member_id(role, index)
        self._current.workers[0].order(Order.SWITCH, index)

    def is_serving(self) -> bool:
        return any(each.workers[0].listen().phase == "running" for each in self._incarnations())

    def kill(self, ended: Liveness) -> None:
        self._stop_listening()
        for each in self._incarnations():
            self._end(each, ended)

    def replace(self, ended: Liveness) -> None:
        """A controller that is still draining goes on beside its successor."""
        assert self._current, "a member that waits has not ended"
        scratch = self._site.scratch
        self._waits_for_room = ended.phase == "failed" and not self._running_since_s and is_full(scratch)
        if self._waits_for_room:
            ended = ended._replace(reason=f"its start failed, and the temporary folder {scratch.parent} is full")
        is_no_show = any(worker.is_no_show for worker in self._current.workers)
        self.no_shows = self.no_shows + 1 if is_no_show and not self._waits_for_room else 0
        if ended.has_ended:
            self._end(self._current, ended)
        else:
            self._current.workers[0].order(Order.GIVE_WAY)
            self._predecessors.append(self._current)
        ran_s = time.monotonic() - self._running_since_s if self._running_since_s else 0
        self._restart = restart = next_restart(self._restart, ended, ran_s)
        self._current, self._last_pid = None, ended.pid or self._last_pid
        _log.warning("Restarting %s, because %s", self.name, restart.cause)
        if not restart.delay_s:
            self._start()
            return
        self._waits_until_s = time.monotonic() + restart.delay_s
        self._stop_listening()  # It keeps failing, so its clients had better be refused and go elsewhere.
        if self.spec.stand_in:
            self.spec.stand_in(restart, self._last_pid)

    def _start(self) -> None:
        site, size = self._site, self.spec.size
        if self.spec.listen and not self._listening:
            with contextlib.suppress(StartupError):  # The controller then tries, and fails with the cause.
                self._listening = self.spec.listen()
        actors = Actors(f"{site.cluster_name}-{self.name}-{secrets.token_hex(4)}", site.scratch)
        ranks, workers = [], []
        for rank in range(size):
            ticket, arrival = site.lifelines.expect(partial(self._log_name, rank), self._listening)
            shard = Shard(rank, size, str(actors.folder / "meeting")) if size > 1 else Shard()
            ranks.append((ticket, partial(self.spec.build, self._restart, shard)))
            workers.append(Worker(arrival))

        def failed(error: BaseException) -> None:
            for worker in workers:
                worker.never_comes(error)

        site.ray.ask(partial(actors.start, ranks, failed))
        self._current, self._running_since_s = _Incarnation(actors, workers), 0.0

    def _log_name(self, rank: int) -> str:
        return self.name + f" rank {rank}" * (self.spec.size > 1)

    def _end(self, incarnation: _Incarnation, ended: Liveness) -> None:
        for worker in incarnation.workers:
            worker.kill(has_failed=ended.phase == "failed")
        self._site.ray.ask(incarnation.actors.end)

    def _incarnations(self) -> list[_Incarnation]:
        return [*self._predecessors, *filter(None, [self._current])]

    def _stop_listening(self) -> None:
        if self._listening:
            self._listening.close()
            self._listening = None
