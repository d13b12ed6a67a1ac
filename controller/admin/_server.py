"""What listens on the admin port: the admin service, gRPC's health and reflection, and the config for joining hosts."""

import asyncio
import resource
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.cluster import serve_adapters
from baton.protocol import head_pb2, head_pb2_grpc
from baton.v1 import admin_pb2, admin_pb2_grpc
from controller.admin._service import AdminService
from controller.server import Controller

_ADMIN = admin_pb2.DESCRIPTOR.services_by_name["Admin"].full_name
_HEALTH_POLL_S = 0.5
_HANDSHAKE_S = 20
_IDLE_S = 60
_MAX_CONNECTIONS = 256

_Health = health_pb2.HealthCheckResponse


class AdminServer:
    def __init__(self, controller: Controller) -> None:
        identity = controller.identity
        self._controller = controller
        self._server, self.address = identity.network.bind_server(identity.settings.admin_port, _limits())
        self._health = health.aio.HealthServicer()
        admin_pb2_grpc.add_AdminServicer_to_server(AdminService(controller, self.address), self._server)
        if identity.adapters:
            serve_adapters(self._server, identity.adapters, identity.network)
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        head_pb2_grpc.add_HeadServicer_to_server(_Head(identity.join_config), self._server)
        reflection.enable_server_reflection([_ADMIN, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server)

    async def start(self) -> None:
        await self._health.set(_ADMIN, _Health.SERVING)
        self._controller.tasks.spawn(self._mirror_health())
        await self._server.start()

    async def stop(self) -> None:
        await self._server.stop(grace=None)

    async def _mirror_health(self) -> None:
        """The server as a whole, whose name is empty, is as healthy as /health says."""
        told = None
        while True:
            if told != self._controller.healthy:
                told = self._controller.healthy
                await self._health.set("", _Health.SERVING if told else _Health.NOT_SERVING)
            await asyncio.sleep(_HEALTH_POLL_S)


def _limits() -> dict[str, int]:
    """Anyone who can reach the port can connect, with or without the token. HTTP leaves a quarter of the files."""
    files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return {
        "grpc.max_allowed_incoming_connections": min(_MAX_CONNECTIONS, files // 8),
        "grpc.server_handshake_timeout_ms": int(1000 * _HANDSHAKE_S),
        "grpc.max_connection_idle_ms": int(1000 * _IDLE_S),
        "grpc.max_concurrent_streams": 32,
        "grpc.max_receive_message_length": 64 << 10,
    }


class _Head(head_pb2_grpc.HeadServicer):
    def __init__(self, join_config: head_pb2.Terms | None) -> None:
        self._terms = join_config

    async def GetTerms(
        self, request: head_pb2.TermsRequest, context: "grpc.aio.ServicerContext[Any, Any]"
    ) -> head_pb2.Terms:
        if self._terms is None:
            message = "The head's settings hold a secret, so no host can join until it has a --cluster-token."
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, message)
        return self._terms
