"""A rank other than 0. It schedules nothing: it runs rank 0's steps, and moves the KV of its own heads.

It takes rank 0's messages in order, on the event loop that also queues its copies. So although it hears late that
blocks were freed, it always hears that before it hears of their next use.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable

from baton.cluster import Network
from baton.core import AttemptId, KVShape, Shard, StepRunner
from baton.node.ranks._link import (
    Beat,
    Done,
    FollowerMessage,
    FollowerWork,
    Hello,
    LaneBroke,
    Leave,
    RankLink,
    Received,
    encode,
    socket_path,
)
from baton.node.ranks._rank import Rank
from baton.node.ranks._step_delta import Step, StepReader
from baton.protocol import HEARTBEAT_S
from baton.protocol import transfer_pb2 as pb
from baton.settings import KvTransport
from baton.tasks import Tasks
from decode_node import ExpectKV, FollowerGrants, Landed, Revoke
from kv_transfer import Frame, Sent
from kv_transfer.link import serve_lanes
from prefill_node import refused

_RETRY_S = 0.1


class Follower:
    is_draining = False  # Only rank 0 drains.

    def __init__(
        self,
        shard: Shard,
        kv_shape: KVShape,
        network: Network,
        load_engine: Callable[[], StepRunner],
        kv_transport: KvTransport = "grpc",
    ) -> None:
        """`kv_shape` is the whole model's. `load_engine` is called on the model's thread."""
        self.tasks = Tasks()
        self._shard = shard
        self.rank = Rank(shard, kv_shape, network, kv_transport, load_engine, self.tasks)
        self._first_head = shard.kv_heads(kv_shape.heads).start
        self._server, self.address = network.bind_server()

    async def start(self) -> None:
        self._link = await self._connect()
        self._tell(Hello(self._shard.rank, os.getpid(), self.address))
        engine = await self.rank.load(self)
        self._grants = FollowerGrants(engine.cache.shape, self._first_head, self._shard.rank)
        serve_lanes(self._server, self.rank.transport, self._received, self.tasks)
        await self._server.start()
        self.tasks.spawn(self._follow())
        self.tasks.spawn(self._beat())
        self._tell(Done())

    async def drain(self) -> None:
        """The node needs every rank until it has drained, and the host then ends them all."""
        self._tell(Leave())
        await asyncio.Future()

    async def stop(self) -> None:
        await self._server.stop(grace=None)
        await self.tasks.cancel()
        self.rank.close()
        self._link.close()

    def answered(self, attempt: AttemptId, answer: pb.Answer) -> None:
        self.broke(attempt, refused(answer))  # A lane gets no other answer.

    def broke(self, attempt: AttemptId, reason: str) -> None:
        self._tell(LaneBroke(attempt, reason))

    def sent(self, attempt: AttemptId, sent: Sent) -> None:
        self._tell(sent)

    async def _received(self, attempt: AttemptId, frame: Frame) -> None:
        await self.rank.copier.write(self._grants.frame(attempt, frame), frame)
        self._tell(Received(frame.data.nbytes))
        if self._grants.frame_written(attempt):
            self._tell(Landed(attempt))

    def _tell(self, message: FollowerMessage) -> None:
        self._link.write(encode(message))

    async def _connect(self) -> RankLink[FollowerWork]:
        """Rank 0 may start later, and waits out the delay of a restart before it listens."""
        while True:
            try:
                return RankLink(*await asyncio.open_unix_connection(socket_path(self._shard)))
            except (FileNotFoundError, ConnectionRefusedError):
                await asyncio.sleep(_RETRY_S)

    async def _follow(self) -> None:
        """Rank 0's end is no failure of this rank, which must not take the blame for it."""
        steps = StepReader()
        async for work in self._link.messages():
            if isinstance(work, Step):
                self.tasks.spawn(self._report(self.rank.start_step(steps.read(work))))
                continue
            if isinstance(work, ExpectKV):
                self._tell(self._grants.expect(work))
            elif isinstance(work, Revoke):
                self._grants.revoke(*work)
            self.rank.do(work)

    async def _report(self, step: Awaitable[object]) -> None:
        await step
        self._tell(Done())

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._tell(Beat())
