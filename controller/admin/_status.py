"""A controller's view of the cluster, as the admin API's messages. It asks no one."""

from msgspec import structs

from baton.core import ROLES
from baton.protocol import HostRecord, NodeRecord, PlannerRecord, node_pb2
from baton.v1 import admin_pb2 as pb
from controller._budget import Estimate
from controller._link_advice import link_advice
from controller.server import Controller

_SILENT = "it has fallen silent, and gets no requests until it answers"
_LOST = "it has stopped answering, and has lost its record in etcd. Its host will replace it if it has failed"


def cluster_status(controller: Controller, *, with_lost: bool = False) -> pb.StatusResponse:
    """A lost node has neither a record nor a stream, but its host still claims it."""
    known = {record.id: record for record in controller.core.roster.records()}
    records = (controller.lapses.nodes | known if with_lost else known).values()
    nodes = [node_status(controller, each) for each in sorted(records, key=lambda r: (ROLES.index(r.role), r.index))]
    for node in nodes:
        if node.id not in known:
            node.problem = _LOST
    return pb.StatusResponse(
        nodes=nodes,
        model=controller.model_name,
        requests=len(controller.core.requests),
        hosts=host_statuses(controller.hosts),
        planner=_planner_status(controller.planned) if controller.planned else None,
        etcd_problems=controller.etcd_problems(),
        rollout=controller.rollout.summary(),
        controllers=[
            pb.ControllerStatus(id=each.id, url=each.url, admin_address=each.admin_address, pid=each.pid)
            for each in sorted(controller.controllers, key=lambda each: (len(each.id), each.id))
        ],
    )


def _planner_status(record: PlannerRecord) -> pb.PlannerStatus:
    return pb.PlannerStatus(
        leader=record.leader,
        wanted_prefill=record.prefill,
        wanted_decode=record.decode,
        notes=record.notes,
        decisions=[pb.PlannerDecision(**structs.asdict(each)) for each in record.decisions],
    )


def host_statuses(hosts: list[HostRecord]) -> list[pb.HostStatus]:
    return [
        pb.HostStatus(address=host.address, prefill=host.prefill, decode=host.decode, max_nodes=host.max_nodes)
        for host in sorted(hosts, key=lambda host: host.id)
    ]


def node_status(controller: Controller, record: NodeRecord) -> pb.NodeStatus:
    estimate = controller.core.budget.nodes.get(record.id)
    report = estimate.report if estimate else node_pb2.LoadReport()
    return pb.NodeStatus(
        id=record.id,
        role=record.role,
        state=_state(estimate),
        address=record.address,
        pid=record.pid,
        kernel=record.kernel,
        kv_transport=record.kv_transport,
        tensor_parallel_size=record.tensor_parallel_size,
        rank_pids=[record.pid, *record.follower_pids],
        block_size=record.block_size,
        blocks_total=record.num_blocks,
        blocks_held=report.blocks_held,
        running=report.running,
        waiting=estimate.requests - report.running if estimate else 0,
        requests_served=report.requests_served,
        kv_bytes_sent=report.kv_bytes_sent,
        kv_bytes_received=report.kv_bytes_received,
        preemptions=report.preemptions,
        sequences_moved_out=report.sequences_moved_out,
        sequences_moved_in=report.sequences_moved_in,
        graph_steps=report.graph_steps,
        eager_steps=report.eager_steps,
        prompt_tokens_computed=report.prompt_tokens_computed,
        draft_tokens=report.draft_tokens,
        draft_tokens_accepted=sum(report.accepted_by_position),
        link_bytes_per_s=report.link_bytes_per_s,
        link_tokens_per_s=report.link_token_s and 1 / report.link_token_s,
        link_warning=link_advice(estimate) if estimate else "",
        problem=_SILENT if estimate and estimate.is_silent else controller.core.roster.problem(record),
    )


def request_statuses(controller: Controller, now: float) -> list[pb.RequestStatus]:
    return [
        pb.RequestStatus(
            id=timeline.caller.request_id,
            controller=controller.identity.id,
            phase=timeline.phase,
            age_s=now - timeline.caller.arrival_s,
            prompt_tokens=timeline.prompt_tokens,
            output_tokens=timeline.output_tokens,
            prefill_node=timeline.prefill,
            decode_node=timeline.decode,
            retries=timeline.retries,
        )
        for timeline in controller.in_progress().values()
    ]


def _state(estimate: Estimate | None) -> str:
    if estimate is None or estimate.is_silent:
        return "starting"
    if estimate.report.draining:
        return "draining" if estimate.requests else "drained"
    return "ready"
