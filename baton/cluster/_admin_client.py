"""Calls the admin port, and words what can go wrong."""

from typing import Any

import grpc
from google.protobuf.message import Message

from baton.cluster._channels import Network
from baton.core import BatonError
from baton.v1 import admin_pb2_grpc

_TIMEOUT_S = 10


class NoAnswer(BatonError):
    """Nothing that would have us listens at an address. `is_refusal` tells a failed TLS handshake from silence."""

    def __init__(self, message: str, *, is_refusal: bool) -> None:
        super().__init__(message)
        self.is_refusal = is_refusal


async def call_admin(
    network: Network,
    address: str,
    method: str,
    request: Message,
    stub: Any = admin_pb2_grpc.AdminStub,
    *,
    waits: bool = False,
) -> Any:
    """A call that `waits` for a node takes as long as that does."""
    timeout_s = None if waits else _TIMEOUT_S
    async with network.open_channel(address) as channel:
        try:
            return await getattr(stub(channel), method)(request, metadata=network.metadata, timeout=timeout_s)
        except grpc.aio.AioRpcError as error:
            raise _explain(error, address, network) from error


def to_json(message: Message) -> dict[str, Any]:
    """Unlike protobuf's own JSON, this keeps zeros, and leaves 64-bit counters numbers."""
    result = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.is_repeated:
            value = list(map(to_json, value) if field.message_type else value)
        elif field.message_type:
            value = to_json(value) if message.HasField(field.name) else None
        result[field.name] = value
    return result


def _explain(error: grpc.aio.AioRpcError, address: str, network: Network) -> BatonError:
    code, details = error.code(), error.details() or ""
    if code == grpc.StatusCode.UNAUTHENTICATED:
        fault = "refuses this cluster token" if network.token else "needs the cluster token"
        return BatonError(f"{address} {fault}. Set BATON_CLUSTER_TOKEN to the head's.")
    if code not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.UNIMPLEMENTED):
        return BatonError(f"{details} ({code.name})")
    # gRPC has one code for all of these, so only its words tell them apart.
    words = details.lower()
    if any(word in words for word in ("ssl", "tls", "verification", "certificate")):
        advice = (
            "Check that it runs with TLS, that --tls-ca signed both certificates, and that its own has this address"
        )
        return NoAnswer(f"TLS with {address} failed. {advice}. gRPC says: {details}", is_refusal=True)
    if any(word in words for word in ("socket closed", "reset by peer", "broken pipe", "end of tcp")):
        advice = (
            "It may not accept --tls-cert" if network.tls else "If it uses TLS, give --tls-cert, --tls-key and --tls-ca"
        )
        return NoAnswer(f"{address} closed the connection. {advice}.", is_refusal=True)
    advice = "Check that the cluster runs, and that this is its --node-address and --admin-port"
    return NoAnswer(f"No Baton admin API answers at {address} ({code.name}). {advice}.", is_refusal=False)
