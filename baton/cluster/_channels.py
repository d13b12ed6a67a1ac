"""gRPC channels and servers, set up to notice a frozen peer. gRPC ignores a misspelt option in silence."""

import asyncio
import contextlib
from collections.abc import Iterable
from typing import Any, TypeVar

import grpc

from baton.core._errors import StartupError

LOOPBACK = "127.0.0.1"

T = TypeVar("T")

_MAX_MESSAGE_BYTES = 64 << 20  # A dispatch holds a whole prompt, and a first report every cached hash.

_SHARED = {
    "grpc.max_receive_message_length": _MAX_MESSAGE_BYTES,
    # gRPC's own threads answer pings, so a long model step does not trip this.
    "grpc.keepalive_time_ms": 2000,
    "grpc.keepalive_timeout_ms": 8000,
    "grpc.http2.ping_timeout_ms": 8000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.keepalive_permit_without_calls": 1,
}

# Members reach each other directly, whatever `https_proxy` says, and a new channel makes a new connection.
DIRECT = {"grpc.enable_http_proxy": 0, "grpc.use_local_subchannel_pool": 1}


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(address, options=list((_SHARED | DIRECT | {"grpc.enable_retries": 0}).items()))


def bind_server(port: int = 0) -> tuple[grpc.aio.Server, str]:
    """Return a server that is not yet started, and the address that it bound."""
    options = _SHARED | {"grpc.http2.min_ping_interval_without_data_ms": 1000, "grpc.so_reuseport": 0}
    server = grpc.aio.server(options=list(options.items()))
    try:
        return server, f"{LOOPBACK}:{server.add_insecure_port(f'{LOOPBACK}:{port}')}"
    except RuntimeError as error:
        raise StartupError(f"gRPC cannot listen on {LOOPBACK}:{port}. Free the port, or choose another.") from error


async def write_all(call: "grpc.aio.StreamStreamCall[T, Any]", outbox: asyncio.Queue[Iterable[T]]) -> None:
    """Write a queue's batches to a call, until cancelled or the call ends. Its reader learns why it has.

    gRPC's own way, a request iterator, leaks a task when the call breaks.
    """
    with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
        while True:
            for message in await outbox.get():
                await call.write(message)
