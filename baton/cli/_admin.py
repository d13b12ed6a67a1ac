"""`baton admin`: each verb is one call of the gRPC service baton.v1.Admin."""

import asyncio
import json
import os
import time
from collections.abc import Iterable
from typing import Any

import click
from google.protobuf.message import Message
from rich.filesize import decimal

from baton.cli._options import given, setting_options
from baton.cli._secrets import hide_command_line
from baton.cli._sources import load_settings, variable
from baton.cli._table import print_table
from baton.cluster import LOOPBACK, Network, call_admin, host_port, read_tls, saved_token, to_json
from baton.core import BatonError
from baton.settings import CredentialSettings, Settings
from baton.v1 import admin_pb2 as pb

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")
_COUNT = click.IntRange(0, 2**31)


class _Client:
    def __init__(self, address: str | None, flags: dict[str, object]) -> None:
        """Where a host's variables are set, as in a pod, the defaults reach its own controller."""
        host = os.environ.get(variable("node_address")) or LOOPBACK
        port = os.environ.get(variable("admin_port"), "")
        self._address = address or host_port(host, int(port) if port.isdecimal() else Settings().admin_port)
        self._flags = flags

    def call(self, method: str, request: Message, as_json: bool = False, *, waits: bool = False) -> Any:
        own = {name: os.environ.get(name, "") for name in map(variable, CredentialSettings.model_fields)}
        settings = load_settings(CredentialSettings, self._flags, own)
        network = Network(token=settings.cluster_token or saved_token(), tls=read_tls(settings))
        reply = asyncio.run(call_admin(network, self._address, method, request, waits=waits))
        if as_json:
            click.echo(json.dumps(to_json(reply), indent=2))
            _check_complete(reply)
            click.get_current_context().exit()
        return reply


def fetch_status(address: str) -> pb.StatusResponse:
    """Use the credentials that `baton admin` would without flags."""
    reply: pb.StatusResponse = _Client(address, {}).call("Status", pb.StatusRequest())
    return reply


@click.group()
@click.option("--address", metavar="HOST:PORT", help="Any controller's admin API. Default: 127.0.0.1:8001.")
@setting_options(CredentialSettings)
@click.pass_context
def admin(context: click.Context, /, address: str | None, **flags: Any) -> None:
    """Look at a running cluster, or change it."""
    hide_command_line(given(flags))
    context.obj = _Client(address, given(flags))


@admin.command()
@_json
@click.pass_obj
def status(client: _Client, as_json: bool) -> None:
    """Show each node's state and load."""
    reply: pb.StatusResponse = client.call("Status", pb.StatusRequest(), as_json)
    rows = [
        (
            *(node.id, node.state, node.kernel, node.tensor_parallel_size, f"{node.blocks_held}/{node.blocks_total}"),
            *(node.running, node.waiting, node.requests_served),
            decimal(node.kv_bytes_sent if node.role == "prefill" else node.kv_bytes_received),
            node.address,
        )
        for node in reply.nodes
    ]
    click.echo(f"{reply.model}, requests in progress: {reply.requests}\n")
    headers = ["Node", "State", "Kernel", "Ranks", "Blocks", "Running", "Waiting", "Served", "KV moved", "Address"]
    print_table(headers, rows)
    for node in reply.nodes:
        for remark in filter(None, (node.problem, node.link_warning)):
            click.echo(f"{node.id}: {remark}")
    for problem in filter(None, (*reply.etcd_problems, reply.rollout)):
        click.echo(problem)
    if reply.HasField("planner"):
        _print_planner(reply.planner)
    if len(reply.hosts) > 1:
        click.echo()
        _print_hosts(reply.hosts)
    if len(reply.controllers) > 1:
        click.echo()
        print_table(
            ["Controller", "HTTP", "Admin"], [(each.id, each.url, each.admin_address) for each in reply.controllers]
        )


@admin.command()
@_json
@click.pass_obj
def requests(client: _Client, as_json: bool) -> None:
    """List the requests in progress."""
    reply: pb.RequestsResponse = client.call("Requests", pb.RequestsRequest(), as_json)
    rows = [
        (
            *(each.id, each.phase, f"{each.age_s:.1f} s", each.prompt_tokens, each.output_tokens),
            *(each.prefill_node or "-", each.decode_node or "-", each.retries, each.controller),
        )
        for each in reply.requests
    ]
    if rows:
        print_table(["Request", "Phase", "Age", "In", "Out", "Prefill", "Decode", "Retries", "Controller"], rows)
    else:
        click.echo("No request is in progress.")
    _check_complete(reply)


@admin.command()
@click.argument("request_id", metavar="ID")
@_json
@click.pass_obj
def abort(client: _Client, request_id: str, as_json: bool) -> None:
    """End a request, by its X-Request-Id or its reply's id."""
    click.echo(f"Requests aborted: {client.call('Abort', pb.AbortRequest(id=request_id), as_json).aborted}")


@admin.command()
@click.argument("node")
@click.option("--move", is_flag=True, help="Move its running sequences, with their KV, to other decode nodes now.")
@click.option("--wait", is_flag=True, help="Return only once it is empty.")
@_json
@click.pass_obj
def drain(client: _Client, node: str, move: bool, wait: bool, as_json: bool) -> None:
    """Give a node no more requests, and let it finish those that it has."""
    reply: pb.NodeStatus = client.call("Drain", pb.NodeRequest(id=node, move=move, wait=wait), as_json, waits=wait)
    click.echo(
        f"{reply.id} is {reply.state}. Requests that no other decode node can hold wait for `resume`."
        if reply.role == "decode"
        else f"{reply.id} is {reply.state}."
    )


@admin.command()
@click.argument("node")
@_json
@click.pass_obj
def resume(client: _Client, node: str, as_json: bool) -> None:
    """Give a drained node requests again."""
    reply: pb.NodeStatus = client.call("Resume", pb.NodeRequest(id=node), as_json)
    click.echo(f"{reply.id} is {reply.state}.")


@admin.command()
@click.argument("node")
@_json
@click.pass_obj
def switch(client: _Client, node: str, as_json: bool) -> None:
    """Give a node the other role, keeping its process, weights and prefix cache."""
    reply: pb.NodeStatus = client.call("Switch", pb.NodeRequest(id=node), as_json, waits=True)
    click.echo(f"{node} is now {reply.id}.")


@admin.command()
@click.option("--prefill", type=_COUNT, metavar="N", help="Prefill nodes, on all hosts together.")
@click.option("--decode", type=_COUNT, metavar="N", help="Decode nodes, on all hosts together.")
@_json
@click.pass_obj
def scale(client: _Client, prefill: int | None, decode: int | None, as_json: bool) -> None:
    """Change the number of nodes. Nodes switch roles where they can, and those that go are emptied first."""
    reply: pb.ScaleResponse = client.call("Scale", pb.ScaleRequest(prefill=prefill, decode=decode), as_json)
    _print_hosts(reply.hosts)
    if reply.held_s:
        click.echo(f"\nThe planner leaves these counts for {reply.held_s / 60:g} minutes, and then follows the load.")
    click.echo("\n`baton admin status` shows the nodes as they come and go.")


@admin.command()
@_json
@click.pass_obj
def flush_cache(client: _Client, as_json: bool) -> None:
    """Empty every node's prefix cache."""
    reply: pb.FlushCacheResponse = client.call("FlushCache", pb.FlushCacheRequest(), as_json)
    click.echo(f"Cached blocks dropped: {reply.blocks}")
    _check_complete(reply)


def _print_planner(planner: pb.PlannerStatus) -> None:
    click.echo(
        f"\nThe planner, on {planner.leader}, wants {planner.wanted_prefill} prefill + {planner.wanted_decode} decode."
    )
    for note in planner.notes:
        click.echo(note)
    for decision in planner.decisions:
        click.echo(f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(decision.time_s))}  {decision.reason}")


@admin.command()
@_json
@click.pass_obj
def loras(client: _Client, as_json: bool) -> None:
    """List the LoRA adapters."""
    if found := client.call("Loras", pb.LorasRequest(), as_json).loras:
        print_table(["Name", "Digest", "Loaded from"], [(each.name, each.digest[:12], each.path) for each in found])
    else:
        click.echo("No adapter is loaded.")


@admin.command()
@click.argument("name")
@click.argument("path")
@click.option("--replace", is_flag=True, help="Take the name from another adapter.")
@_json
@click.pass_obj
def load_lora(client: _Client, name: str, path: str, replace: bool, as_json: bool) -> None:
    """Serve a LoRA adapter, from a folder on the controller's host."""
    client.call(
        "LoadLora", pb.LoadLoraRequest(name=name, path=os.path.abspath(path), replace=replace), as_json, waits=True
    )
    click.echo(f"Requests can now name the model {name}.")


@admin.command()
@click.argument("name")
@_json
@click.pass_obj
def unload_lora(client: _Client, name: str, as_json: bool) -> None:
    """Stop serving a LoRA adapter."""
    client.call("UnloadLora", pb.UnloadLoraRequest(name=name), as_json)
    click.echo(f"{name} is unloaded. Its requests in progress will finish.")


def _print_hosts(hosts: Iterable[pb.HostStatus]) -> None:
    rows = [(host.address, host.prefill, host.decode, host.max_nodes) for host in hosts]
    print_table(["Host", "Prefill", "Decode", "Room for"], rows)


def _check_complete(reply: Message) -> None:
    if unreachable := getattr(reply, "unreachable", None):
        raise BatonError(f"These did not answer, and are left out: {', '.join(unreachable)}.")
