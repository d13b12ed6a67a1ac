"""The gRPC service baton.v1.Admin."""

import grpc

from baton.core._member import ROLES, NodeRecord
from baton.v1 import _node_pb2, admin_pb2_grpc
from baton.v1 import admin_pb2 as pb
from controller._budget import Estimate
from controller._core import ControllerCore


class AdminService(admin_pb2_grpc.AdminServicer):
    def __init__(self, core: ControllerCore, model_name: str) -> None:
        self._core = core
        self._model_name = model_name

    async def Status(
        self, request: pb.StatusRequest, context: "grpc.aio.ServicerContext[pb.StatusRequest, pb.StatusResponse]"
    ) -> pb.StatusResponse:
        """Answer from the nodes' newest reports, without asking them."""
        in_order = sorted(self._core.roster.records(), key=lambda record: (ROLES.index(record.role), record.rank))
        nodes = [self._node_status(record) for record in in_order]
        return pb.StatusResponse(nodes=nodes, model=self._model_name, requests=len(self._core.requests))

    def _node_status(self, record: NodeRecord) -> pb.NodeStatus:
        estimate = self._core.budget.nodes.get(record.id)
        report = estimate.report if estimate else _node_pb2.LoadReport()
        return pb.NodeStatus(
            id=record.id,
            role=record.role,
            state=_state(estimate),
            address=record.address,
            pid=record.pid,
            kernel=record.kernel,
            tensor_parallel_size=1,
            blocks_total=record.num_blocks,
            blocks_held=report.blocks_held,
            running=report.running,
            waiting=estimate.requests - report.running if estimate else 0,
            requests_served=report.requests_served,
            kv_bytes_sent=report.kv_bytes_sent,
            kv_bytes_received=report.kv_bytes_received,
            preemptions=report.preemptions,
            problem=self._core.roster.problem(record),
        )


def _state(estimate: Estimate | None) -> str:
    if estimate is None:
        return "starting"
    if estimate.report.draining:
        return "draining" if estimate.requests else "drained"
    return "ready"
