"""A controller with its two ports: the HTTP API and the admin service."""

import asyncio
import contextlib
import os
import socket
import time
from pathlib import Path
from typing import Any, cast

import uvicorn

from baton.api._app import make_app
from baton.api.generation import ServedModel
from baton.api.http import Connection, ConnectionLimit, TlsLayer
from baton.cluster import ApiKeys, HttpsCertificate, Registration, http_url, listen
from baton.core import RequestError
from baton.protocol import ControllerRecord
from controller.admin import AdminServer, Leader
from controller.server import Controller, ControllerIdentity

# Longer than common clients and proxies keep an idle connection, so that they never reuse one that is being closed.
_KEEP_ALIVE_S = 650
# A client that takes no byte for this long loses its connection, and with it its request.
_UNREAD_TIMEOUT_S = 120
_FAREWELL_S = 2.0
_FIND_NODES_S = 1.0


class _HttpServer(uvicorn.Server):
    """uvicorn's own wakes ten times a second, to ask whether it should stop."""

    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def main_loop(self) -> None:
        while not self.stopping.is_set() and not await self.on_tick(0):  # Which renews the Date header.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), 1)


class ApiServer:
    is_draining = False  # No operator drains a controller.

    def __init__(
        self,
        identity: ControllerIdentity,
        model: ServedModel,
        scratch: Path | None = None,
        listening: socket.socket | None = None,
    ) -> None:
        """`listening` is its HTTP port, where its host holds that open over restarts."""
        settings = identity.settings
        self._keys = ApiKeys(settings, scratch)
        cert = settings.ssl_certfile
        self._certificate = HttpsCertificate(cert, settings.ssl_keyfile, scratch) if cert else None
        self.controller = Controller(identity, model.name)
        self.tasks = self.controller.tasks
        self._socket = listening or listen(settings.host, settings.port, "--port")
        if hasattr(socket, "TCP_USER_TIMEOUT"):  # Connections inherit it.
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_TIMEOUT_S * 1000)
        self._admin = AdminServer(self.controller)
        self._connections = ConnectionLimit(settings.max_num_queued_reqs)
        config = uvicorn.Config(
            make_app(self.controller, model, self._keys),
            http=cast("type[Connection]", self._accept),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
        )
        self._http = _HttpServer(config)
        record = ControllerRecord(
            id=identity.id,
            incarnation=self.controller.incarnation,
            url=http_url(settings.host, settings.port, identity.network.address, has_tls=bool(cert)),
            admin_address=self._admin.address,
            pid=os.getpid(),
        )
        self._registration = Registration(identity.registry, record)
        self.controller.troubles.append(self._registration.trouble)
        self._shutdown_timeout_s = settings.shutdown_timeout

    def _accept(self, **arguments: Any) -> asyncio.Protocol:
        connection = Connection(self._connections, **arguments)
        return TlsLayer(self._certificate.context, connection) if self._certificate else connection

    async def start(self) -> None:
        self.controller.start()
        self.tasks.spawn(self._registration.hold())
        self.tasks.spawn(self._keys.watch())
        if self.controller.identity.settings.is_planned:
            leader = Leader(self.controller)
            self.controller.troubles.append(leader.trouble)
            self.tasks.spawn(leader.run())
        if self._certificate:
            self.tasks.spawn(self._certificate.watch())
        await self._admin.start()
        # Those who have queued during a restart, probes among them, are answered once it has found the nodes.
        deadline = time.monotonic() + _FIND_NODES_S * bool(self.controller.identity.restart)
        while not self.controller.healthy and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self._serving = self.tasks.spawn(self._http.serve([self._socket]))

    async def drain(self) -> None:
        """Take no more connections, and give the requests in progress until the shutdown timeout."""
        self._http.stopping.set()
        await asyncio.wait([self._serving], timeout=self._shutdown_timeout_s)

    async def give_way(self) -> None:
        """Free the admin port for a successor, while draining. gRPC cannot take over a listening socket."""
        await self._admin.stop()

    async def stop(self) -> None:
        self._http.stopping.set()
        self.controller.fail(self.controller.core.requests, RequestError("The server is shutting down.", status=503))
        await asyncio.wait([self._serving], timeout=_FAREWELL_S)
        await self._admin.stop()
        await self.tasks.cancel()
        await asyncio.to_thread(self.controller.observer.close)
