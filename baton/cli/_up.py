"""`baton up`, `baton head` and `baton join`. What runs a host is slow to import, so each imports it late."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from baton.cli._options import CommandT, given, setting_options
from baton.cli._secrets import CommandWithSecrets, hide_command_line
from baton.cli._sources import load_settings
from baton.cli._vllm_line import LaunchCommand
from baton.cluster import LOOPBACK, host_port, http_url
from baton.core import BatonError, RestartNeeded
from baton.launch.logs import choose_log_format
from baton.launch.output import finish_output
from baton.launch.ssh import READY, HostAssignment, read_assignment, watch_heartbeat
from baton.settings import HeadSettings, JoinSettings, Settings

if TYPE_CHECKING:
    from baton.cluster import Network

_SettingsT = TypeVar("_SettingsT", bound=Settings)

_launched = click.option("--launched", is_flag=True, hidden=True)  # `baton launch` is on stdin.

_log = logging.getLogger(__name__)


def _head_options(kind: type[Settings]) -> Callable[[CommandT], CommandT]:
    model = click.argument("model_argument", metavar="[MODEL]", required=False)
    config = click.option(
        "--config", type=click.Path(path_type=Path), envvar="BATON_CONFIG", help="A YAML file of settings."
    )
    return lambda command: model(config(setting_options(kind)(command)))


@click.command(cls=LaunchCommand)
@_head_options(Settings)
def up(model_argument: str | None, config: Path | None, **flags: Any) -> None:
    """Run a cluster on this host, until Ctrl-C.

    MODEL is a name on the Hugging Face hub, or a folder. Each flag is also a key in the config file and a BATON_*
    variable. A flag beats a variable, which beats the file.
    """
    settings = _load(Settings, model_argument, config, flags, HostAssignment())
    choose_log_format(settings.log_format)
    from baton.launch.host import run_head

    settings = settings.model_copy(update={"node_address": settings.node_address or LOOPBACK})
    with _starting_afresh(config, settings.chat_template):
        run_head(settings, partial(_print_welcome, settings, invites=False))


serve = LaunchCommand("serve", callback=up.callback, params=up.params, help="Another name for `baton up`.")


@click.command(cls=LaunchCommand)
@_head_options(HeadSettings)
@_launched
def head(model_argument: str | None, config: Path | None, launched: bool, **flags: Any) -> None:
    """Run the first host of several, until Ctrl-C.

    It is `baton up` on an address that other hosts can reach. --prefill and --decode count this host's nodes, and may
    both be 0.
    """
    assignment = read_assignment() if launched else HostAssignment()
    settings = _load(HeadSettings, model_argument, config, flags, assignment)
    choose_log_format("json" if launched else settings.log_format)
    from baton.launch.host import check_host, prepare_host, run_head

    if assignment.check_only:
        check = prepare_host if assignment.prepare_only else check_host
        click.echo(check(settings.model_copy(update={"controllers": assignment.controllers})))
    elif launched:
        run_head(settings, lambda _: click.echo(READY), assignment.expected, watch_heartbeat())
    else:
        with _starting_afresh(config, settings.chat_template):
            run_head(settings, partial(_print_welcome, settings, invites=True))


@click.command(cls=CommandWithSecrets)
@click.argument("address")
@setting_options(JoinSettings)
@click.option("--wait-for-version", is_flag=True, help="Wait for a head of this version, and do not exit at another.")
@_launched
def join(address: str, wait_for_version: bool, launched: bool, **flags: Any) -> None:
    """Add this host to a cluster, until Ctrl-C.

    ADDRESS is the head's admin API, as HOST:PORT. Other controllers' may follow, with commas, for when the head does
    not answer. Each flag but --wait-for-version is also a BATON_* variable.
    """
    hide_command_line(given(flags))
    assignment = read_assignment() if launched else HostAssignment()
    settings = load_settings(JoinSettings, given(flags), os.environ | assignment.variables)
    choose_log_format("json" if launched else settings.log_format or "text")
    if not (settings.prefill or settings.decode or settings.controllers):
        raise click.UsageError("Say what this host runs: give --prefill, --decode or --controllers.")
    from baton.launch.host import run_joined

    asked = watch_heartbeat() if launched else None
    with contextlib.nullcontext() if launched else _starting_afresh():
        run_joined(
            settings, address, lambda: click.echo(READY), assignment.expected, asked, waits_for_version=wait_for_version
        )


@contextlib.contextmanager
def _starting_afresh(*files: Path | str | None) -> Iterator[None]:
    """Ray cannot be started twice in one process, so the command runs again. `baton launch` does that for its hosts."""
    folder, variables = Path.cwd(), dict(os.environ)
    # A pipe would be empty the second time, and the host would then serve with the defaults, and so with no key.
    pipes = [each for each in files if each and os.path.exists(each) and not os.path.isfile(each)]
    try:
        yield
    except RestartNeeded as error:
        if pipes:
            raise BatonError(f"{error} This host cannot start afresh, since {pipes[0]} is no regular file.") from error
        _log.warning("This host starts afresh")
        finish_output()
        with contextlib.suppress(OSError):  # Only relative paths need it, and their errors will say so.
            os.chdir(folder)
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)


def _load(
    kind: type[_SettingsT], model: str | None, config: Path | None, flags: dict[str, Any], assignment: HostAssignment
) -> _SettingsT:
    if model and flags["model"]:
        raise click.UsageError("The model is given twice. Drop MODEL or --model.")
    chosen = given(flags | {"model": model or flags["model"]})
    hide_command_line(chosen)
    settings = load_settings(kind, chosen, os.environ | assignment.variables, config)
    is_open = kind is HeadSettings or settings.prefill == "auto"
    settings.check_elasticity(settings.count("prefill") + settings.decode, may_grow=is_open)
    if os.environ.get("VLLM_API_KEY") and not (settings.api_key or settings.api_key_file):
        _log.warning("Baton does not read VLLM_API_KEY, so clients need no key. Set BATON_API_KEY to ask for one.")
    return settings


def _print_welcome(settings: Settings, network: "Network", *, invites: bool) -> None:
    if settings.decode:
        click.echo(welcome(settings, network.address))
    else:
        click.echo(f"\n{READY} It serves once a decode node has joined.\n")
    if invites:
        token = ", with BATON_CLUSTER_TOKEN set to this host's" * bool(network.token)
        address = host_port(network.address, settings.admin_port)
        click.echo(f"On each further host{token}:\n\n  baton join {address} --decode 1\n")


def welcome(settings: Settings, address: str) -> str:
    url = http_url(settings.host, settings.port, address, has_tls=bool(settings.ssl_certfile))
    body = '{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}'
    key = ' -H "Authorization: Bearer $BATON_API_KEY"' * bool(settings.api_key or settings.api_key_file)
    tls = " --tls-cert FILE --tls-key FILE --tls-ca FILE" * bool(settings.tls_cert)
    return (
        f"\nBaton is ready at {url}/v1, and its status page at {url}/\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json'{key} -d '{body}'\n"
        f"  baton admin --address {host_port(address, settings.admin_port)}{tls} status\n"
    )
