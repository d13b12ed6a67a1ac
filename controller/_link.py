"""The controller's stream to one incarnation of a node."""

import asyncio
from collections.abc import AsyncIterator
from typing import Protocol

import grpc

from baton.cluster._channels import open_channel
from baton.core._member import NodeRecord
from baton.v1 import _node_pb2 as pb
from baton.v1 import _node_pb2_grpc as pb_grpc

_RECONNECT_S = 0.25


class Listener(Protocol):
    def link_replied(self, link: "Link", reply: pb.Reply) -> None: ...

    def link_broke(self, link: "Link") -> bool:
        """Return whether to connect again."""


class Link:
    def __init__(self, record: NodeRecord, hello: pb.Command, listener: Listener) -> None:
        self.record = record
        self.problem = ""
        self._hello = hello
        self._listener = listener
        self._commands: asyncio.Queue[pb.Command] = asyncio.Queue()

    def send(self, command: pb.Command) -> None:
        self._commands.put_nowait(command)

    async def run(self) -> None:
        while True:
            try:
                await self._stream()
                self.problem = "it closed its stream"
            except grpc.aio.AioRpcError as error:
                self.problem = f"it cannot be reached: {error.details()}"
            if not self._listener.link_broke(self):
                return
            await asyncio.sleep(_RECONNECT_S)

    async def _stream(self) -> None:
        # What was queued for a broken stream is for attempts that have ended with it.
        commands = self._commands = asyncio.Queue[pb.Command]()

        async def outgoing() -> AsyncIterator[pb.Command]:
            yield self._hello
            while True:
                yield await commands.get()

        async with open_channel(self.record.address) as channel:
            call = pb_grpc.NodeStub(channel).Serve(outgoing())
            try:
                async for reply in call:
                    self.problem = ""
                    self._listener.link_replied(self, reply)
            finally:
                call.cancel()
