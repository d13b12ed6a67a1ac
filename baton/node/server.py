"""Rank 0 of a running node: one event loop owns gRPC and the core, and the model runs on a thread of its own."""

import asyncio
import os
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, assert_never

import msgspec

from baton.cluster import Network, Registration, Registry, serve_adapters
from baton.core import AttemptId, BatonError, Guide, KVShape, Role, Shard, StepRunner, other_role
from baton.models import AdapterStore
from baton.node._adapters import keep_adapters_in_use
from baton.node._attempt import MakeGuide
from baton.node._core import NodeCore
from baton.node._reports import SendReply
from baton.node._roles import switched_config
from baton.node._streams import ControllerStreams
from baton.node.ranks import FollowerNews, Followers, LaneBroke, Rank, Received
from baton.protocol import HEARTBEAT_S, Fingerprint, NodeRecord, Restart, transfer_pb2
from baton.protocol import node_pb2_grpc as pb_grpc
from baton.scheduling import CopyBlock, CopyState
from baton.settings import KvTransport, SchedulerConfig
from baton.tasks import Tasks
from decode_node import Expecting, ExpectKV, Landed, Revoke, SendAnswer
from kv_transfer import Endpoint, Frame, Sent
from kv_transfer.link import Receiver
from prefill_node import CloseTransfer, OpenLanes, OpenTransfer, SendCommit, SendKV

_DISPATCHES_S = 0.2  # For those that are on their way when a node starts to drain.
_DRAIN_POLL_S = 0.02


@dataclass(frozen=True)
class NodeIdentity:
    role: Role
    index: int  # Among the nodes of its role.
    config: SchedulerConfig
    kv_shape: KVShape  # The whole model's.
    fingerprint: Fingerprint
    registry: Registry
    step_timeout_s: float
    shutdown_timeout_s: float
    restart: Restart | None = None
    network: Network = field(default_factory=Network)
    shard: Shard = field(default_factory=Shard)
    kv_transport: KvTransport = "grpc"
    adapters: AdapterStore | None = None  # Its host's, under --enable-lora.
    other_config: SchedulerConfig | None = None  # What a node of the other role would have here, if it can switch.


class Node:
    """It only passes events to its core, and does the work that comes out."""

    def __init__(
        self,
        identity: NodeIdentity,
        load_engine: Callable[[], StepRunner],
        load_draft: Callable[[], StepRunner] | None = None,
    ) -> None:
        """Both are called on the model's thread. A draft model is whole, and runs on this rank alone."""
        self.tasks = Tasks()
        own_shape = identity.kv_shape.sharded(identity.shard)
        self.core = NodeCore(identity.role, identity.config, secrets.token_hex(8), own_shape)
        self._identity = identity
        self._load_draft = load_draft
        self.rank = Rank(
            identity.shard, identity.kv_shape, identity.network, identity.kv_transport, load_engine, self.tasks
        )
        self._grammar_threads = ThreadPoolExecutor(2, thread_name_prefix="grammar")
        self._streams = ControllerStreams(self.core, self._after_event, self.tasks)
        self._followers = Followers(identity.shard, self._heard, self._stalled, self.tasks)
        self._has_news = asyncio.Event()
        self._server, self.address = identity.network.bind_server()

    @property
    def is_draining(self) -> bool:
        return self.core.draining

    @property
    def incarnation(self) -> str:
        return self.core.incarnation

    async def start(self) -> None:
        """Register as starting, load the model, and become ready."""
        identity = self._identity
        record = NodeRecord(
            role=identity.role,
            index=identity.index,
            incarnation=self.core.incarnation,
            state="starting",
            address=self.address,
            pid=os.getpid(),
            kernel="",
            block_size=identity.config.block_size,
            num_blocks=identity.config.num_blocks,
            fingerprint=identity.fingerprint,
            tensor_parallel_size=identity.shard.size,
            kv_transport=identity.kv_transport,
        )
        registration = self._register(record)
        if restart := identity.restart:
            record = msgspec.structs.replace(record, failures=restart.failures, problem=restart.problem)
            registration.update(record)
        await self._followers.gather()
        if pids := tuple(hello.pid for hello in self._followers.hellos):
            registration.update(record := msgspec.structs.replace(record, follower_pids=pids))
        engine = await self.rank.load(self)
        draft_model = await self.rank.on_model_thread(self._load_draft) if self._load_draft else None
        await self._followers.until_loaded()
        self._guides = engine.guides
        pb_grpc.add_NodeServicer_to_server(self._streams, self._server)
        self._serve_transfers()
        if identity.adapters:
            self.core.has_adapter = identity.adapters.keep
            serve_adapters(self._server, identity.adapters, identity.network)
            self.tasks.spawn(keep_adapters_in_use(self.core, identity.adapters))
        await self._server.start()
        self.tasks.spawn(self._run_steps(engine, draft_model))
        self.tasks.spawn(self._beat())
        self._record = msgspec.structs.replace(record, state="ready", kernel=engine.kernel, failures=0, problem="")
        registration.update(self._record)

    async def drain(self) -> None:
        self._streams.is_stopping = True
        await self._empty(_DISPATCHES_S)

    async def switch(self, index: int) -> None:
        """Empty the node, and go on as the node of the other role with this index, and as a new incarnation."""
        identity, role = self._identity, other_role(self.core.role)
        wanted = identity.config if role == identity.role else identity.other_config
        assert wanted, "a node that cannot switch was told to"
        self._streams.is_switching = True
        await self._empty(_DRAIN_POLL_S)
        while True:
            self._streams.hang_up()
            if self.core.is_idle:
                break
            await asyncio.sleep(_DRAIN_POLL_S)  # For the step of attempts that outlasted the timeout.
        if self._streams.is_stopping:
            return
        self._streams.is_switching = False
        self.core.switch(role, switched_config(identity.config, wanted), secrets.token_hex(8))
        self._flush()
        self._registered.cancel()
        self._record = msgspec.structs.replace(self._record, role=role, index=index, incarnation=self.incarnation)
        self._register(self._record)

    async def stop(self) -> None:
        await self._server.stop(grace=None)
        await self.tasks.cancel()
        self._followers.close()
        self.rank.close()
        self._grammar_threads.shutdown(wait=False)

    def answered(self, attempt: AttemptId, answer: transfer_pb2.Answer) -> None:
        self.core.answer(attempt, answer)
        self._after_event()

    def broke(self, attempt: AttemptId, reason: str) -> None:
        self.core.transfer_broke(attempt, reason)
        self._after_event()

    def sent(self, attempt: AttemptId, sent: Sent) -> None:
        self.core.kv_sent(attempt, sent)

    def asked(self, ask: transfer_pb2.Ask) -> None:
        self.core.ask(ask)
        self._after_event()

    async def received(self, attempt: AttemptId, frame: Frame) -> None:
        await self.rank.copier.write(self.core.frame(attempt, frame), frame)
        if self.core.frame_written(attempt):
            self._after_event()

    def committed(self, attempt: AttemptId, commit: transfer_pb2.Commit) -> None:
        self.core.commit(attempt, commit)
        self._after_event()

    def ended(self, attempt: AttemptId, reason: str) -> None:
        self.core.transfer_ended(attempt, reason)
        self._after_event()

    def _register(self, record: NodeRecord) -> Registration:
        registration = Registration(self._identity.registry, record)
        self._registered = self.tasks.spawn(registration.hold())
        return registration

    async def _empty(self, least_s: float) -> None:
        """Leave routing, move the sequences away, and wait until none is left or the shutdown timeout has passed."""
        self.core.drain(moves=True)
        self._after_event()
        deadline = time.monotonic() + self._identity.shutdown_timeout_s
        await asyncio.sleep(least_s)
        while self.core.attempts and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_DRAIN_POLL_S)

    def _serve_transfers(self) -> None:
        shard, total = self._identity.shard, self._identity.kv_shape.heads
        self._receiver = Receiver(self._server, self.rank.transport, self, self.tasks)
        addresses = [self.address, *(hello.address for hello in self._followers.hellos)]
        self.core.endpoints = [
            Endpoint(address, replace(shard, rank=rank).kv_heads(total)) for rank, address in enumerate(addresses)
        ]

    def _heard(self, news: FollowerNews) -> None:
        match news:
            case Sent():
                self.core.kv_bytes_sent += news.kv_bytes
            case Received(kv_bytes):
                self.core.kv_bytes_received += kv_bytes
            case LaneBroke():
                self.broke(*news)
            case Expecting(attempt):
                self.core.follower_expects(attempt)
                self._after_event()
            case Landed(attempt):
                self.core.follower_landed(attempt)
                self._after_event()
            case _:
                assert_never(news)

    def _stalled(self, is_stalled: bool) -> None:
        if is_stalled != self.core.stalled:
            self.core.stalled = is_stalled
            self._flush()

    def _after_event(self) -> None:
        self._flush()
        self._has_news.set()

    def _flush(self) -> None:
        for work in self.core.take_work():
            match work:
                case SendReply():
                    self._streams.send(*work)
                case MakeGuide():
                    self.tasks.spawn(self._make_guide(work))
                case OpenTransfer():
                    self.rank.sender.open(*work)
                case SendCommit():
                    self.rank.sender.commit(*work)
                case SendAnswer():
                    self._receiver.answer(*work)
                case OpenLanes() | SendKV() | CloseTransfer() | ExpectKV() | Revoke() | CopyBlock() | CopyState():
                    self._followers.send(work)
                    self.rank.do(work)
                case _:
                    assert_never(work)

    async def _make_guide(self, work: MakeGuide) -> None:
        def make() -> Guide | None:
            wanted = work.attempt in self.core.attempts  # It may have ended while this waited for a thread.
            return self._guides.make(work.grammar, work.outputs) if self._guides and wanted else None

        guide = await asyncio.get_running_loop().run_in_executor(self._grammar_threads, make)
        self.core.guide_made(work.attempt, guide)
        self._after_event()

    async def _draft(self, model: StepRunner | None) -> None:
        timeout_s = self._identity.step_timeout_s
        while (drafter := self.core.drafter) and (slices := drafter.start_pass(time.monotonic())):
            assert model, "only a draft model has passes"
            try:
                samples = await asyncio.wait_for(self.rank.on_model_thread(partial(model.run, slices)), timeout_s)
            except TimeoutError:
                raise BatonError(f"a step of the draft model took over {timeout_s:g} s (--step-timeout)") from None
            drafter.finish_pass(samples, time.monotonic())

    async def _run_steps(self, engine: StepRunner, draft_model: StepRunner | None) -> None:
        timeout_s = self._identity.step_timeout_s
        while True:
            await self._draft(draft_model)
            self._has_news.clear()
            slices = self.core.start_step(time.monotonic())
            if not slices:
                self._flush()
                await self._has_news.wait()
                continue
            others = self._followers.start_step(slices)
            running = self.rank.start_step(slices)
            self._flush()
            ranks: list[asyncio.Future[Any]] = [running, *others]
            try:
                _, late = await asyncio.wait(ranks, timeout=timeout_s, return_when=asyncio.FIRST_EXCEPTION)
            except asyncio.CancelledError:
                running.cancel()  # Or a lost rank's broken collective is logged as a fault of this one.
                raise
            if late and not (running.done() and running.exception()):
                raise BatonError(f"a model step took over {timeout_s:g} s (--step-timeout)")
            self.core.finish_step(running.result(), time.monotonic())
            self.core.graph_steps = engine.graph_steps
            # Before the next step starts, because that step reads the blocks that this work copies.
            self._flush()

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self.core.heartbeat(time.monotonic())
            self._flush()
