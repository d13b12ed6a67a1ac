"""The admin API's calls that list, load and unload LoRA adapters."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from baton.cluster import ETCD_ERRORS, change_catalogue, order_pull
from baton.core import BatonError, StartupError
from baton.models import AdapterStore
from baton.protocol import Adapter, NodeRecord
from baton.settings import MOST_ADAPTERS, lora_problem
from baton.v1 import admin_pb2 as pb
from controller.server import Controller

_Code = grpc.StatusCode


class _Refusal(BatonError):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


class AdapterAdmin:
    def __init__(self, controller: Controller, address: str) -> None:
        """`address` is where nodes can read this host's adapters."""
        self._controller = controller
        self._address = address

    def listing(self) -> pb.LorasResponse:
        adapters = self._controller.catalogue.adapters
        return pb.LorasResponse(loras=[pb.Lora(name=a.name, path=a.source, digest=a.digest) for a in adapters])

    async def load(self, request: pb.LoadLoraRequest, context: "grpc.aio.ServicerContext[Any, Any]") -> pb.Lora:
        """The name appears only once the host of every node in routing has its copy."""
        try:
            adapter = await self._read(request)
            add = _adding(adapter, replaces=request.replace)
            add(dict(self._controller.adapters))
            await self._spread(adapter.digest)
            await self._change(add)
        except _Refusal as refusal:
            await context.abort(refusal.code, f"The adapter {request.name[:200]!r} is not loaded. {refusal}")
        return pb.Lora(name=adapter.name, path=adapter.source, digest=adapter.digest)

    async def unload(self, name: str, context: "grpc.aio.ServicerContext[Any, Any]") -> pb.LorasResponse:
        def remove(adapters: dict[str, Adapter]) -> None:
            if not adapters.pop(name, None):
                raise _Refusal(_Code.NOT_FOUND, f"There is no adapter {name[:200]!r}.")

        try:
            self._store()
            await self._change(remove)
        except _Refusal as refusal:
            await context.abort(refusal.code, str(refusal))
        return self.listing()

    def _store(self) -> AdapterStore:
        if (store := self._controller.identity.adapters) is None:
            raise _Refusal(_Code.FAILED_PRECONDITION, "The cluster was started without --enable-lora.")
        return store

    async def _read(self, request: pb.LoadLoraRequest) -> Adapter:
        store, controller = self._store(), self._controller
        taken = controller.model_name, *controller.identity.settings.given_model_names
        if problem := lora_problem(request.name, request.path, taken):
            raise _Refusal(_Code.INVALID_ARGUMENT, f"{problem}.")
        if not (path := Path(request.path)).is_absolute():
            raise _Refusal(_Code.INVALID_ARGUMENT, "Give the absolute path of a folder on the controller's host.")
        try:
            return Adapter(request.name, await asyncio.to_thread(store.add, path), request.path)
        except StartupError as error:
            raise _Refusal(_Code.INVALID_ARGUMENT, str(error)) from error

    async def _spread(self, digest: str) -> None:
        """A host's nodes take turns, so that only the first copies. The host of one that is lost catches up alone."""
        by_host: dict[str, list[NodeRecord]] = defaultdict(list)
        for node in self._controller.core.budget.nodes.values():
            if not node.is_silent:
                by_host[node.record.address.rpartition(":")[0]].append(node.record)

        async def spread(records: list[NodeRecord]) -> str:
            for record in records:
                try:
                    await order_pull(self._controller.identity.network, record.address, self._address, digest)
                except grpc.aio.AioRpcError as error:
                    if error.code() not in (_Code.UNAVAILABLE, _Code.CANCELLED):
                        return f"{record.id} cannot get it. {error.details()}"
            return ""

        if problem := next(filter(None, await asyncio.gather(*map(spread, by_host.values()))), None):
            raise _Refusal(_Code.ABORTED, problem)

    async def _change(self, change: Callable[[dict[str, Adapter]], None]) -> None:
        controller = self._controller
        try:
            changed = await change_catalogue(controller.identity.registry, controller.catalogue, change)
        except ETCD_ERRORS:
            raise _Refusal(_Code.ABORTED, "etcd, which lists the adapters, is not ready. Try again shortly.") from None
        controller.take_catalogue([changed])


def _adding(adapter: Adapter, *, replaces: bool) -> Callable[[dict[str, Adapter]], None]:
    def add(adapters: dict[str, Adapter]) -> None:
        if adapters.get(adapter.name, adapter).digest != adapter.digest and not replaces:
            raise _Refusal(_Code.ALREADY_EXISTS, "Another adapter has that name. Unload it, or give --replace.")
        adapters[adapter.name] = adapter
        if len(adapters) > MOST_ADAPTERS:
            raise _Refusal(_Code.RESOURCE_EXHAUSTED, f"A cluster holds at most {MOST_ADAPTERS}. Unload one first.")

    return add
