"""The gRPC service baton.v1.Admin."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc
from msgspec import structs

from baton.cluster import ETCD_ERRORS
from baton.core import ROLES, BatonError, RequestError, Role, other_role
from baton.protocol import HostRecord, NodeRecord, node_pb2, node_pb2_grpc
from baton.v1 import admin_pb2 as pb
from baton.v1 import admin_pb2_grpc
from controller.admin._adapters import AdapterAdmin
from controller.admin._leader import OPERATORS_HOLD_S
from controller.admin._spread import spread
from controller.admin._status import cluster_status, host_statuses, node_status, request_statuses
from controller.admin._switching import with_switch
from controller.server import Controller

MAX_NODES = 1024  # Of one role.

_TIMEOUT_S = 3
_POLL_S = 0.01
_SWITCH_MARGIN_S = 15
_FORWARDED = ("baton-forwarded", "1")  # On a call from another controller, which must not be passed on again.
_CLIENT_CLOSED_REQUEST = 499  # Unlike a 5xx, it does not make clients send the request again.

_Code = grpc.StatusCode
_Context = grpc.aio.ServicerContext

_log = logging.getLogger("baton.admin")
_log.setLevel(logging.INFO)  # Members otherwise log only warnings.


class AdminService(admin_pb2_grpc.AdminServicer):
    def __init__(self, controller: Controller, address: str) -> None:
        self._adapters = AdapterAdmin(controller, address)
        self._controller = controller
        self._network = controller.identity.network

    async def Status(self, request: pb.StatusRequest, context: "_Context[Any, Any]") -> pb.StatusResponse:
        return cluster_status(self._controller)

    async def Requests(self, request: pb.RequestsRequest, context: "_Context[Any, Any]") -> pb.RequestsResponse:
        replies, unreachable = await self._forward("Requests", request, context)
        found = request_statuses(self._controller, time.monotonic())
        found += [each for reply in replies for each in reply.requests]
        return pb.RequestsResponse(requests=sorted(found, key=lambda each: -each.age_s), unreachable=unreachable)

    async def Abort(self, request: pb.AbortRequest, context: "_Context[Any, Any]") -> pb.AbortResponse:
        names = set(map(request.id.removeprefix, ("", "cmpl-", "chatcmpl-", "resp_", "msg_")))
        own = [key for key, each in self._controller.in_progress().items() if each.caller.request_id in names]
        error = RequestError("An operator aborted the request.", status=_CLIENT_CLOSED_REQUEST, code="aborted")
        self._controller.fail(own, error)
        replies, unreachable = await self._forward("Abort", request, context)
        if not (aborted := len(own) + sum(reply.aborted for reply in replies)):
            if unreachable:
                await context.abort(_Code.ABORTED, f"The request may be on {unreachable[0]}, which does not answer.")
            await context.abort(_Code.NOT_FOUND, f"No request in progress has the id {request.id[:200]!r}.")
        if not _is_forwarded(context):
            _record("abort", context, id=request.id, aborted=aborted)
        return pb.AbortResponse(aborted=aborted)

    async def Drain(self, request: pb.NodeRequest, context: "_Context[Any, Any]") -> pb.NodeStatus:
        return await self._set_draining(request, True, context)

    async def Resume(self, request: pb.NodeRequest, context: "_Context[Any, Any]") -> pb.NodeStatus:
        return await self._set_draining(request, False, context)

    async def Switch(self, request: pb.NodeRequest, context: "_Context[Any, Any]") -> pb.NodeStatus:
        """The node's host does it, since it holds the ids, and must restart the node in its new role."""
        record, controller = await self._obedient(request.id, context), self._controller
        try:
            await self._ask_host_to_switch(record)
        except BatonError as error:
            await context.abort(_Code.FAILED_PRECONDITION, f"{record.id} cannot switch: {error}.")
        except ETCD_ERRORS:
            await context.abort(_Code.ABORTED, "etcd, which keeps the counts, does not answer. Try again shortly.")
        _record("switch", context, node=record.id)

        def switched() -> NodeRecord | None:
            ready = controller.core.budget.ready(other_role(record.role))
            return next((each.record for each in ready if each.record.address == record.address), None)

        await _until(switched, limit_s := controller.identity.settings.shutdown_timeout + _SWITCH_MARGIN_S)
        if (successor := switched()) is None:
            message = f"{record.id} has not switched in {limit_s:g} s. Its host keeps the new counts, and has the log."
            await context.abort(_Code.ABORTED, message)
        return node_status(controller, successor)

    async def Scale(self, request: pb.ScaleRequest, context: "_Context[Any, Any]") -> pb.ScaleResponse:
        wanted: dict[Role, int] = {role: getattr(request, role) for role in ROLES if request.HasField(role)}
        if not wanted or wanted.get("decode") == 0 or max(wanted.values()) > MAX_NODES:
            message = f"Give the number of prefill nodes (0 to {MAX_NODES}), of decode nodes (1 or more), or both."
            await context.abort(_Code.INVALID_ARGUMENT, message)
        try:
            hosts = await self._controller.identity.registry.rewrite_hosts(partial(self._spread, wanted, time.time()))
        except BatonError as error:
            await context.abort(_Code.RESOURCE_EXHAUSTED, str(error))
        except ETCD_ERRORS:
            await context.abort(_Code.ABORTED, "etcd, which keeps the counts, does not answer. Try again shortly.")
        self._controller.expected |= wanted
        _record("scale", context, prefill=wanted.get("prefill"), decode=wanted.get("decode"))
        held_s = OPERATORS_HOLD_S * self._controller.identity.settings.follows_plan
        return pb.ScaleResponse(hosts=host_statuses(hosts), held_s=held_s)

    async def FlushCache(self, request: pb.FlushCacheRequest, context: "_Context[Any, Any]") -> pb.FlushCacheResponse:
        nodes = [record for record in self._controller.core.roster.records() if record.state == "ready"]
        orders = (self._order(record, node_pb2.ControlRequest.FLUSH_CACHE) for record in nodes)
        response = pb.FlushCacheResponse()
        for record, result in zip(nodes, await asyncio.gather(*orders, return_exceptions=True), strict=True):
            if isinstance(result, BaseException):
                response.unreachable.append(record.id)
            else:
                response.blocks += result.flushed_blocks
        _record("flush-cache", context, blocks=response.blocks, unreachable=list(response.unreachable) or None)
        return response

    async def Loras(self, request: pb.LorasRequest, context: "_Context[Any, Any]") -> pb.LorasResponse:
        return self._adapters.listing()

    async def LoadLora(self, request: pb.LoadLoraRequest, context: "_Context[Any, Any]") -> pb.Lora:
        loaded = await self._adapters.load(request, context)
        _record("load-lora", context, name=loaded.name, path=loaded.path, digest=loaded.digest)
        return loaded

    async def UnloadLora(self, request: pb.UnloadLoraRequest, context: "_Context[Any, Any]") -> pb.LorasResponse:
        left = await self._adapters.unload(request.name, context)
        _record("unload-lora", context, name=request.name)
        return left

    def _spread(self, wanted: dict[Role, int], now: float, hosts: list[HostRecord]) -> list[HostRecord]:
        if not hosts:  # etcd has come back empty, and the hosts have yet to notice.
            raise TimeoutError
        if self._controller.rollout.would_strand_a_controller(scaled := spread(hosts, wanted)):
            raise BatonError(
                "A change is being rolled, and these counts would leave the controllers of one generation with no "
                "decode node. Ask for more decode nodes, or wait for the roll to end."
            )
        return [structs.replace(host, scaled_at_s=now) for host in scaled]

    async def _obedient(self, node_id: str, context: "_Context[Any, Any]") -> NodeRecord:
        core = self._controller.core
        records = {record.id: record for record in core.roster.records()}
        if (record := records.get(node_id)) is None:
            known = ", ".join(sorted(records)[:20]) or "none"
            await context.abort(_Code.NOT_FOUND, f"There is no node {node_id[:200]!r}. The nodes are: {known}.")
        if node_id not in core.budget.nodes:
            cause = core.roster.problem(record) or "it is still starting"
            await context.abort(_Code.FAILED_PRECONDITION, f"{node_id} takes no orders now: {cause}.")
        return record

    async def _set_draining(
        self, request: pb.NodeRequest, draining: bool, context: "_Context[Any, Any]"
    ) -> pb.NodeStatus:
        """The node itself keeps this state, so every controller learns it from the same reports."""
        record, nodes = await self._obedient(request.id, context), self._controller.core.budget.nodes
        drain = node_pb2.ControlRequest.DRAIN_AND_MOVE if request.move else node_pb2.ControlRequest.DRAIN
        try:
            await self._order(record, drain if draining else node_pb2.ControlRequest.RESUME)
        except grpc.aio.AioRpcError as error:
            await context.abort(_Code.FAILED_PRECONDITION, f"{record.id} takes no orders now: {error.details()}.")
        _record("drain" if draining else "resume", context, node=record.id, move=(draining and request.move) or None)
        # Wait for its report, so that a status call that follows this one agrees with it.
        await _until(lambda: record.id not in nodes or nodes[record.id].report.draining == draining, _TIMEOUT_S)
        if draining and request.wait:
            await self._until_empty(record, context)
        return node_status(self._controller, record)

    async def _until_empty(self, record: NodeRecord, context: "_Context[Any, Any]") -> None:
        while (node := self._controller.core.budget.nodes.get(record.id)) and node.report.draining:
            if not node.requests:
                return
            await asyncio.sleep(_POLL_S)
        await context.abort(_Code.ABORTED, f"{record.id} was {'resumed' if node else 'lost'} before it was empty.")

    async def _ask_host_to_switch(self, record: NodeRecord) -> None:
        controller = self._controller
        others = (each for each in controller.core.budget.ready("decode") if each.id != record.id)
        if record.role == "decode" and not any(others):
            raise BatonError(
                "it is the last decode node that takes requests. First switch a prefill node, resume a decode node, "
                "or add one with `baton admin scale`"
            )
        host = controller.rollout.host_of(record.id)
        neighbours = [each for each in controller.core.roster.records() if controller.rollout.host_of(each.id) == host]
        await controller.identity.registry.rewrite_hosts(partial(with_switch, record, host, neighbours, time.time()))

    async def _order(self, record: NodeRecord, kind: "node_pb2.ControlRequest.Kind") -> node_pb2.ControlReply:
        async with self._network.open_channel(record.address) as channel:
            reply: node_pb2.ControlReply = await node_pb2_grpc.NodeStub(channel).Control(
                node_pb2.ControlRequest(kind=kind), metadata=self._network.metadata, timeout=_TIMEOUT_S
            )
        return reply

    async def _forward(self, method: str, request: Any, context: "_Context[Any, Any]") -> tuple[list[Any], list[str]]:
        """Put a call to the other controllers. Return their replies, and the ids of those that do not answer."""
        replies, unreachable = [], []

        async def ask(name: str, address: str) -> None:
            async with self._network.open_channel(address) as channel:
                call = getattr(admin_pb2_grpc.AdminStub(channel), method)
                try:
                    replies.append(
                        await call(request, metadata=(*self._network.metadata, _FORWARDED), timeout=_TIMEOUT_S)
                    )
                except grpc.aio.AioRpcError as error:
                    if error.code() != _Code.NOT_FOUND:
                        unreachable.append(name)

        if not _is_forwarded(context):
            others = (each for each in self._controller.controllers if each.id != self._controller.identity.id)
            await asyncio.gather(*(ask(each.id, each.admin_address) for each in others))
        return replies, sorted(unreachable)


async def _until(condition: Callable[[], object], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(_POLL_S)


def _is_forwarded(context: "_Context[Any, Any]") -> bool:
    return _FORWARDED in map(tuple, context.invocation_metadata() or ())


def _record(action: str, context: "_Context[Any, Any]", **details: object) -> None:
    _log.info("An operator acted", extra={"fields": {"action": action, **details, "peer": unquote(context.peer())}})
