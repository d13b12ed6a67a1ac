"""A running controller: joins its core to etcd's watch, the nodes' streams, and those who wait for tokens."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from baton.cluster import Network, Registry, Rollout, Trouble, newest_catalogue
from baton.core import ROLES, Request, RequestError, Role, member_id
from baton.models import AdapterStore
from baton.protocol import (
    Adapter,
    Catalogue,
    Claim,
    ControllerRecord,
    Fingerprint,
    HostRecord,
    NodeRecord,
    PlannerRecord,
    Record,
    Restart,
    head_pb2,
)
from baton.protocol import node_pb2 as pb
from baton.settings import Settings
from baton.tasks import Tasks
from controller._core import ControllerCore
from controller._lapses import Lapses
from controller._link_advice import LinkWarnings
from controller._node_stream import Link
from controller._work import CloseStream, Failed, Finished, OpenStream, Output, SendCommand
from controller.output_queue import OutputQueue
from controller.telemetry import Caller, Observer, Outcome, Timeline, cause_of

_TICK_S = 0.05
_IDLE_TICK_S = 0.25  # Under a heartbeat, or the nodes' silence would be counted too slowly.
# Writing to this many streams takes milliseconds, so their readers wait one more. If the next step's tokens are here
# by then, the controller is behind, and catches up by sending both in one write.
_MANY_READERS = 64
_GATHER_S = 0.001
_MAX_UNREAD_ENTRIES = 4 << 20  # Of all slow readers together.
_UNREAD_CHECK_S = 1.0

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ControllerIdentity:
    settings: Settings  # With this controller's own ports.
    fingerprint: Fingerprint
    registry: Registry
    expected: dict[Role, int]  # The nodes that must be ready before the controller is first healthy.
    network: Network = field(default_factory=Network)
    index: int = 0
    join_config: head_pb2.Terms | None = None  # For hosts that join.
    restart: Restart | None = None
    adapters: AdapterStore | None = None  # Its host's, under --enable-lora.

    @property
    def id(self) -> str:
        return member_id("controller", self.index)


class Controller:
    def __init__(self, identity: ControllerIdentity, model_name: str) -> None:
        settings = identity.settings
        self.identity = identity
        self.model_name = model_name
        self.incarnation = secrets.token_hex(8)
        self.core = ControllerCore(self.incarnation, settings, identity.fingerprint, settings.request_timeout)
        self.observer = Observer(settings, model_name)
        self.tasks = Tasks()
        self.expected = dict(identity.expected)
        self.hosts: list[HostRecord] = []
        self.controllers: list[ControllerRecord] = []
        self.planned: PlannerRecord | None = None  # The last that was seen, so it outlasts a change of leader.
        self.knows_members = False
        self.catalogue = Catalogue(id=identity.fingerprint.adapters)
        self.adapters: dict[str, Adapter] = {}  # By name. It is replaced and never changed, so any thread may read it.
        self.rollout = Rollout([])
        self.is_open = True  # While a change is rolled, clients may be better off with another controller.
        self._watch_trouble = Trouble(identity.registry.etcd, identity.id, "watch the members")
        self.troubles = [self._watch_trouble]  # Of the tasks of this process that use etcd.
        self.lapses = Lapses()
        self._came_up = identity.restart is not None  # Every node expected has been ready at once.
        self._links: dict[str, Link] = {}
        self._link_warnings = LinkWarnings()
        self._queues: dict[int, OutputQueue] = {}
        self._unwoken: list[OutputQueue] = []
        self._waking: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self.tasks.spawn(self.identity.registry.watch(self._records_changed, self._watch_trouble))
        self.tasks.spawn(self._tick())
        self.tasks.spawn(self._bound_unread())

    @property
    def healthy(self) -> bool:
        """A silent node still counts, so that a busy moment does not take every controller out of a load balancer."""
        nodes = self.core.budget.nodes.values()
        can_decode = any(node.record.role == "decode" and not node.report.draining for node in nodes)
        return self._came_up and self.is_open and can_decode

    def etcd_problems(self) -> list[str]:
        own = [trouble.problem for trouble in self.troubles if trouble.problem]
        return [*own, *self.lapses.problems(self.identity.id, self.core.budget.nodes, time.monotonic())]

    def in_progress(self) -> dict[int, Timeline]:
        """This leaves out requests that have ended, but that a slow client is still reading."""
        return {request_id: self.observer.timelines[request_id] for request_id in self.core.requests}

    @contextlib.contextmanager
    def submit(
        self, request: Request, choices: int, prefill_index: int | None, caller: Caller, queue: OutputQueue
    ) -> Iterator[None]:
        """Run a request, whose outputs go to `queue`. Leaving the block cancels whatever is left of it."""
        request_id = self.core.submit(request, choices, time.monotonic(), prefill_index)
        queue.prompts[request_id], self._queues[request_id] = len(queue.prompts), queue
        outputs = self.core.requests[request_id].outputs.values()
        self.observer.timelines[request_id] = Timeline(caller, len(request.prompt), list(outputs))
        outcome: Outcome = "abort"
        cause = "The client hung up."
        try:
            self._flush()
            yield
        except RequestError as error:
            outcome, cause = "abort" if error.code == "aborted" else "error", cause_of(error)
            raise
        except Exception:
            outcome, cause = "error", "Baton has a fault. Its traceback follows."
            raise
        finally:
            self.core.cancel(request_id)
            self._flush()
            del self._queues[request_id]
            if request_id in self.observer.timelines:  # One that has finished was counted then.
                self.observer.ended(request_id, outcome, cause, time.monotonic())

    def stop_choice(self, request_id: int, choice: int) -> None:
        self.core.stop_choice(request_id, choice)
        self._flush()

    def fail(self, request_ids: Iterable[int], error: RequestError) -> None:
        for request_id in list(request_ids):
            self.core.fail(request_id, error)
        self._flush()

    def take_catalogue(self, records: Iterable[Record]) -> None:
        if (newest := newest_catalogue(self.catalogue, records)) is not self.catalogue:
            self.catalogue, self.adapters = newest, {each.name: each for each in newest.adapters}

    def _records_changed(self, records: list[Record]) -> None:
        self.take_catalogue(records)
        self.knows_members = True
        self.lapses.update(records, time.monotonic())
        self.hosts = [record for record in records if isinstance(record, HostRecord)]
        self.controllers = [record for record in records if isinstance(record, ControllerRecord)]
        if self.identity.settings.is_planned:  # Otherwise the record is of settings that are being rolled away.
            self.planned = next((record for record in records if isinstance(record, PlannerRecord)), self.planned)
        claimed = {record.id for record in records if isinstance(record, Claim)}
        nodes = [record for record in records if isinstance(record, NodeRecord)]
        if self.core.roster.adopt_weights(host.fingerprint for host in self.hosts if host.fingerprint):
            self.fail(self.core.requests, RequestError("The model's weights have been replaced.", status=503))
        self.rollout = Rollout(records)
        self.is_open = self.rollout.is_open(self.identity.id)
        # Requests wait for these as for a decode node that is claimed and does not run yet.
        awaited = {f"decode-on-{host}" for host in self.rollout.decode_hosts_to_come(self.identity.id)}
        self.core.members_changed(nodes, time.monotonic(), claimed | awaited)
        # A claim outlasts its node's restarts. With none at all, etcd has come back empty.
        if claimed:
            self.core.router.keep_only(claimed | {record.id for record in self.core.roster.records()})
        self._flush()

    def _replied(self, node_id: str, reply: pb.Reply) -> None:
        self.core.reply(node_id, reply, now := time.monotonic())
        if reply.report.link_bound and (advice := self._link_warnings.take(self.core.budget.nodes[node_id], now)):
            _log.warning("%s: %s", node_id, advice)
        self._came_up = self._came_up or self._has_ready(self.expected) or self._has_planned_shape()
        self._flush()

    def _has_ready(self, counts: dict[Role, int]) -> bool:
        return all(len(self.core.budget.ready(role)) >= count for role, count in counts.items())

    def _has_planned_shape(self) -> bool:
        """A controller that starts among running hosts may find the shape that it expects long since changed."""
        settings, total = self.identity.settings, sum(self.expected.values())
        asked = {role: sum(host.count(role) for host in self.hosts) for role in ROLES}
        least = min(total, settings.node_bounds[0]) if settings.node_bounds else total
        return settings.follows_plan and sum(asked.values()) >= least and self._has_ready(asked)

    def _broke(self, node_id: str, reason: str) -> None:
        if (node := self.core.budget.nodes.get(node_id)) and not node.report.draining:
            _log.warning("Lost %s: %s", node_id, reason)
        del self._links[node_id]
        self.core.stream_broke(node_id, reason, time.monotonic())
        self._flush()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_S if self.core.requests or not self.healthy else _IDLE_TICK_S)
            self.core.check_silence(now := time.monotonic())
            self.core.tick(now)
            self._flush()

    async def _bound_unread(self) -> None:
        """Cut off the readers that are furthest behind. Counting on the path of each token would cost more."""
        while True:
            await asyncio.sleep(_UNREAD_CHECK_S)
            unread = {queue: queue.unread_entries for queue in self._queues.values()}
            while sum(unread.values()) > _MAX_UNREAD_ENTRIES:
                del unread[queue := max(unread, key=unread.__getitem__)]
                error = RequestError("Too many tokens are waiting for slow clients, most for this one.", status=503)
                self.fail(queue.prompts.keys() & self.core.requests.keys(), error)
                queue.drop(error)

    def _flush(self) -> None:
        now = time.monotonic()
        for work in self.core.take_work():
            match work:
                case Output():
                    self.observer.token(work, now)
                    self._deliver(work)
                case Failed():
                    self._deliver(work)
                case Finished(request_id):
                    self.observer.ended(request_id, None, "", now)
                case SendCommand(node_id, command):
                    self._links[node_id].send(command)
                case OpenStream(record):
                    replied, broke = partial(self._replied, record.id), partial(self._broke, record.id)
                    self._links[record.id] = Link(self.identity.network, record.address, replied, broke, self.tasks)
                case CloseStream(node_id):
                    self._links.pop(node_id).close()
                case _:
                    self.observer.hear(work, now)
        if len(self._unwoken) < _MANY_READERS:
            self._wake_readers()
        elif not self._waking:
            self._waking = asyncio.get_running_loop().call_later(_GATHER_S, self._wake_readers)

    def _deliver(self, work: Output | Failed) -> None:
        queue = self._queues[work.request_id]
        queue.deliver(work)
        self._unwoken.append(queue)

    def _wake_readers(self) -> None:
        for queue in self._unwoken:
            queue.wake()
        self._unwoken, self._waking = [], None
