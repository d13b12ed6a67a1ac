"""Copies LoRA adapters from host to host, so that only the one that loads an adapter needs its folder."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import grpc

from baton.cluster._channels import Network
from baton.core import StartupError
from baton.models import ADAPTER_FILES, AdapterStore, adapter_pieces
from baton.protocol import adapters_pb2 as pb
from baton.protocol import adapters_pb2_grpc as pb_grpc

COPY_TIMEOUT_S = 240


def serve_adapters(server: grpc.aio.Server, store: AdapterStore, network: Network) -> None:
    pb_grpc.add_AdaptersServicer_to_server(_Service(store, network), server)


async def pull_adapter(store: AdapterStore, network: Network, address: str, digest: str) -> None:
    """Get an adapter from the member at `address`, unless the store has it. Raise StartupError."""
    if store.keep(digest):
        return
    with store.arrival() as staged:
        try:
            async with network.open_channel(address) as channel:
                read, request = pb_grpc.AdaptersStub(channel).Read, pb.AdapterRequest(digest=digest)
                async for piece in read(request, metadata=network.metadata, timeout=COPY_TIMEOUT_S):
                    await asyncio.to_thread(_append, staged / ADAPTER_FILES[piece.file], piece.data)
        except grpc.aio.AioRpcError as error:
            raise StartupError(f"It cannot be read from {address}: {error.details()}.") from error
        if await asyncio.to_thread(store.admit, staged) != digest:
            raise StartupError(f"The copy at {address} is damaged.")


async def order_pull(network: Network, member: str, address: str, digest: str) -> None:
    """Have one member get an adapter from the one at `address`. Raise grpc.aio.AioRpcError."""
    async with network.open_channel(member) as channel:
        request = pb.AdapterRequest(digest=digest, address=address)
        await pb_grpc.AdaptersStub(channel).Pull(request, metadata=network.metadata, timeout=COPY_TIMEOUT_S)


def _append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)


class _Service(pb_grpc.AdaptersServicer):
    def __init__(self, store: AdapterStore, network: Network) -> None:
        self._store = store
        self._network = network

    async def Read(
        self, request: pb.AdapterRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> AsyncIterator[pb.AdapterPiece]:
        if not self._store.keep(request.digest):
            await context.abort(grpc.StatusCode.NOT_FOUND, "its host does not have it")
        pieces = adapter_pieces(self._store.folder / request.digest)
        while piece := await asyncio.to_thread(next, pieces, None):
            yield pb.AdapterPiece(file=piece[0], data=piece[1])

    async def Pull(self, request: pb.AdapterRequest, context: "grpc.aio.ServicerContext[Any, Any]") -> pb.AdapterPulled:
        try:
            await pull_adapter(self._store, self._network, request.address, request.digest)
        except StartupError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        return pb.AdapterPulled()
