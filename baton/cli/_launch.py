"""`baton launch`."""

import asyncio
import json
import logging
import os
import shlex
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import click

from baton.cli._hosts_file import HostsFile, read_hosts_file
from baton.cli._secrets import is_secret
from baton.cli._sources import ROLE_SETS, variable
from baton.cli._up import welcome
from baton.cluster import LOOPBACK, host_port, saved_or_new_token, token_path
from baton.core import ROLES, StartupError
from baton.launch.logs import choose_log_format
from baton.launch.ssh import HostAssignment, HostPlan, Remote, run_fleet
from baton.settings import HostSettings, flag

_WATCH_S = 1.0

_log = logging.getLogger(__name__)


@click.command()
@click.argument("hosts_file", type=click.Path(path_type=Path))
@click.option("--dry-run", is_flag=True, help="Print each host's command, and contact none.")
@click.option("--watch", is_flag=True, help="Also roll out each change to the file, one host at a time.")
def launch(hosts_file: Path, dry_run: bool, watch: bool) -> None:
    """Run a cluster on several hosts over ssh, until Ctrl-C.

    The first host of HOSTS_FILE runs `baton head`, and the others `baton join`. BATON_CLUSTER_TOKEN and BATON_API_KEY
    reach them on ssh's input, and never in a command.
    """
    if watch and hosts_file.exists() and not hosts_file.is_file():
        raise StartupError(f"--watch reads {hosts_file} again and again, so it must be a regular file.")
    file = read_hosts_file(hosts_file, os.environ)
    choose_log_format("text" if dry_run else file.settings.log_format)
    if dry_run:
        for plan in host_plans(file, token=""):
            click.echo(shlex.join(plan.remote.command_line()))
        return
    if not (token := file.settings.cluster_token):
        token = saved_or_new_token()
        _log.info("The cluster token is in %s", token_path())
    settings = file.settings_of(file.hosts[0])
    greeting = welcome(settings, str(settings.node_address))
    if settings.host == LOOPBACK:
        greeting += (
            f"\nHTTP listens only on the loopback of {file.hosts[0].address}. To open it, set `host: 0.0.0.0`.\n"
        )
    plans, changes = host_plans(file, token), changed_plans(hosts_file, file, token) if watch else None
    if not asyncio.run(run_fleet(plans, settings.shutdown_timeout, lambda: click.echo(greeting), changes)):
        raise click.Abort


async def changed_plans(path: Path, first: HostsFile, token: str) -> AsyncIterator[list[HostPlan]]:
    """Yield the file's plans each time it has been saved, once it has stayed the same for a moment."""
    last, handled = _stamp(path), None
    while True:
        await asyncio.sleep(_WATCH_S)
        before, last = last, _stamp(path)
        if last != before or last == handled:
            continue
        handled = last
        try:
            file = read_hosts_file(path, os.environ)
            if fixed := [name for name, value in _way_to_head(file).items() if value != _way_to_head(first)[name]]:
                raise StartupError(f"Hosts could not follow a change of {fixed[0]}. Stop the cluster to change that.")
            plans = host_plans(file, token)
        except StartupError as error:
            _log.error("The hosts file is not used, and the cluster goes on as it is. %s", error)
        else:
            yield plans


def _stamp(path: Path) -> tuple[int, ...]:
    try:
        stat = path.stat()
    except OSError:
        return ()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _way_to_head(file: HostsFile) -> dict[str, object]:
    head = file.settings_of(file.hosts[0])
    return {
        "the first host's address": (file.hosts[0].address, head.node_address),
        "the head's admin-port": head.admin_port,
        "the cluster-token": head.cluster_token,
        "TLS between hosts": bool(head.tls_files()),
    }


def host_plans(file: HostsFile, token: str) -> list[HostPlan]:
    head = file.settings_of(file.hosts[0])
    expected = {role: sum(file.settings_of(host).count(role) for host in file.hosts) for role in ROLES}
    head.check_elasticity(sum(expected.values()), may_grow=True)
    plans = []
    for host in file.hosts:
        settings = file.settings_of(host)
        values = settings.model_dump(exclude_unset=True) | {"cluster_token": token}
        # Every host is checked as a head, since `join` would learn most settings only from a running one.
        check = [
            "head",
            "--launched",
            *_flags({name: values[name] for name in values if name != "controllers" or values[name]}),
        ]
        arguments = check
        if host is not file.hosts[0]:
            own = {"node_address", "prefill", "decode", *HostSettings.model_fields, *host.model_fields_set}
            own |= {"tensor_parallel_size"} if file.size_of(host) else set()
            values = {name: value for name, value in values.items() if name in own}
            arguments = ["join", host_port(str(head.node_address), head.admin_port), "--launched", *_flags(values)]
        secrets = {variable(name): _as_text(value) for name, value in values.items() if is_secret(name, value)}
        assignment = HostAssignment(secrets, expected, controllers=settings.controllers)
        plans.append(HostPlan(Remote(host.address, file.ssh, arguments), check, assignment))
    return plans


def _flags(values: dict[str, Any]) -> list[str]:
    """Each value is joined to its flag, so that none can be taken for a flag."""
    flags = []
    for name, value in sorted(values.items()):
        if name in ROLE_SETS:
            flags += [f"{flag(name)}={flag(key)[2:]}={each}" for key, each in value.items()]
        elif isinstance(value, bool):
            flags.append(flag(name if value else f"no_{name}"))
        elif not is_secret(name, value):
            flags.append(f"{flag(name)}={_as_text(value)}")
    return flags


def _as_text(value: object) -> str:
    return json.dumps(value) if isinstance(value, list | dict) else str(value)
