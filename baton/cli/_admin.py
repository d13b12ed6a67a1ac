"""`baton admin`: each verb is one call of the gRPC service baton.v1.Admin."""

import json
from typing import Any

import click
import grpc
from google.protobuf.message import Message
from rich.filesize import decimal

from baton.cli._table import print_table
from baton.cluster._channels import DIRECT
from baton.core._errors import BatonError
from baton.v1 import admin_pb2 as pb
from baton.v1 import admin_pb2_grpc as pb_grpc

_TIMEOUT_S = 10


@click.group()
@click.option("--address", default="127.0.0.1:8001", show_default=True, metavar="HOST:PORT", help="The admin API.")
@click.pass_context
def admin(context: click.Context, address: str) -> None:
    """Look at a running cluster."""
    context.obj = address


@admin.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
@click.pass_obj
def status(address: str, as_json: bool) -> None:
    """Show each node's state and load."""
    reply = fetch_status(address)
    if as_json:
        click.echo(json.dumps(to_json(reply), indent=2))
        return
    rows = [
        (
            *(node.id, node.state, node.kernel, f"{node.blocks_held}/{node.blocks_total}"),
            *(node.running, node.waiting, node.requests_served),
            decimal(node.kv_bytes_sent if node.role == "prefill" else node.kv_bytes_received),
        )
        for node in reply.nodes
    ]
    click.echo(f"{reply.model}, requests in progress: {reply.requests}\n")
    print_table(["Node", "State", "Kernel", "Blocks", "Running", "Waiting", "Served", "KV moved"], rows)
    for node in reply.nodes:
        if node.problem:
            click.echo(f"{node.id}: {node.problem}")


def fetch_status(address: str) -> pb.StatusResponse:
    with grpc.insecure_channel(address, options=list(DIRECT.items())) as channel:
        try:
            reply: pb.StatusResponse = pb_grpc.AdminStub(channel).Status(pb.StatusRequest(), timeout=_TIMEOUT_S)
        except grpc.RpcError as error:
            message = (
                f"No Baton admin API answers at {address} ({error.code().name}). Run `baton up`, or check --address."
            )
            raise BatonError(message) from error
    return reply


def to_json(message: Message) -> dict[str, Any]:
    """Unlike protobuf's own JSON, this keeps zeros, and leaves 64-bit counters numbers."""
    values = {field: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return {field.name: list(map(to_json, value)) if field.is_repeated else value for field, value in values.items()}
