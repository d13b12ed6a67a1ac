"""A controller with its two doors: the HTTP API and the admin service."""

import asyncio
import os
import socket

import uvicorn

from baton.api._app import make_app
from baton.api._job import ServedModel
from baton.cluster._channels import bind_server
from baton.cluster._membership import Registration, Registry
from baton.cluster._ports import http_url, listen
from baton.core._errors import RequestError
from baton.core._member import ControllerRecord, Fingerprint
from baton.core._settings import Settings
from baton.v1 import admin_pb2_grpc
from controller._admin import AdminService
from controller._controller import Controller

# Longer than common clients and proxies keep an idle connection, so that they never reuse one that is being closed.
_KEEP_ALIVE_S = 650
_FAREWELL_S = 2.0


class Front:
    def __init__(self, settings: Settings, model: ServedModel, fingerprint: Fingerprint, registry: Registry) -> None:
        self.controller = Controller(settings, fingerprint, registry)
        self.tasks = self.controller.tasks
        self._socket: socket.socket = listen(settings.host, settings.port, "--port")
        self._admin, admin_address = bind_server(settings.admin_port)
        admin_pb2_grpc.add_AdminServicer_to_server(AdminService(self.controller, model.name), self._admin)
        app = make_app(self.controller, model)
        self._http = uvicorn.Server(
            uvicorn.Config(
                app, http="httptools", ws="none", lifespan="off", log_config=None, access_log=False,
                server_header=False, timeout_keep_alive=_KEEP_ALIVE_S,
            )
        )  # fmt: skip
        record = ControllerRecord(
            id="controller-0",
            incarnation=self.controller.incarnation,
            url=http_url(settings.host, settings.port),
            admin_address=admin_address,
            pid=os.getpid(),
        )
        self._registration = Registration(registry, record)
        self._shutdown_timeout_s = settings.shutdown_timeout

    async def start(self) -> None:
        self.controller.start()
        self.tasks.spawn(self._registration.hold())
        await self._admin.start()
        self._serving = self.tasks.spawn(self._http.serve([self._socket]))

    async def stop(self) -> None:
        """Take no more requests, and give those in progress until the shutdown timeout."""
        self._http.should_exit = True
        await asyncio.wait([self._serving], timeout=self._shutdown_timeout_s)
        self.controller.fail_all(RequestError("The server is shutting down.", status=503))
        await asyncio.wait([self._serving], timeout=_FAREWELL_S)
        await self._admin.stop(grace=None)
        await self.tasks.cancel()
