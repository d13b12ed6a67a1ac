"""A node's end of its controllers' streams and orders."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

import grpc

from baton.node._core import NodeCore
from baton.protocol import node_pb2 as pb
from baton.protocol import node_pb2_grpc as pb_grpc
from baton.tasks import Tasks

_Replies = asyncio.Queue[pb.Reply | None]  # None ends the stream.


class ControllerStreams(pb_grpc.NodeServicer):
    def __init__(self, core: NodeCore, after_event: Callable[[], None], tasks: Tasks) -> None:
        self.is_stopping = self.is_switching = False
        self._core = core
        self._after_event = after_event
        self._tasks = tasks
        self._replies: dict[str, _Replies] = {}

    def send(self, controller: str, reply: pb.Reply) -> None:
        self._replies[controller].put_nowait(reply)

    def hang_up(self) -> None:
        """End every stream, after the replies that it has been given. The controllers retry what was left."""
        while self._replies:
            controller, replies = self._replies.popitem()
            replies.put_nowait(None)
            self._core.disconnect(controller)
        self._after_event()

    async def Serve(
        self, request_iterator: AsyncIterator[pb.Command], context: "grpc.aio.ServicerContext[pb.Command, pb.Reply]"
    ) -> None:
        commands = aiter(request_iterator)
        hello = (await anext(commands, pb.Command())).hello
        if hello.incarnation != self._core.incarnation:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "another incarnation now has this address")
        if superseded := self._replies.get(hello.controller):
            superseded.put_nowait(None)
        replies = self._replies[hello.controller] = asyncio.Queue()
        self._core.connect(hello)
        self._after_event()
        reader = self._tasks.spawn(self._read(hello.controller, commands, replies))
        try:
            while reply := await replies.get():
                await context.write(reply)
        finally:
            reader.cancel()
            if self._replies.get(hello.controller) is replies:
                del self._replies[hello.controller]
                self._core.disconnect(hello.controller)
                self._after_event()

    async def Control(
        self, request: pb.ControlRequest, context: "grpc.aio.ServicerContext[pb.ControlRequest, pb.ControlReply]"
    ) -> pb.ControlReply:
        reply = pb.ControlReply()
        if request.kind == pb.ControlRequest.FLUSH_CACHE:
            reply.flushed_blocks = self._core.scheduler.ledger.flush_cache()
        elif self.is_switching and not self.is_stopping:  # It is about to resume, which would undo a drain.
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it is switching roles, and will have another id")
        elif request.kind != pb.ControlRequest.RESUME:
            self._core.drain(moves=request.kind == pb.ControlRequest.DRAIN_AND_MOVE)
        elif self.is_stopping:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "it is shutting down")
        else:
            self._core.resume()
        self._after_event()
        return reply

    async def _read(self, controller: str, commands: AsyncIterator[pb.Command], replies: _Replies) -> None:
        with contextlib.suppress(grpc.aio.BaseError):
            async for command in commands:
                if self._replies.get(controller) is not replies:
                    break
                self._core.command(controller, command, time.monotonic())
                self._after_event()
        replies.put_nowait(None)
