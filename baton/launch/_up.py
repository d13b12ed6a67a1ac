"""Runs a whole cluster on this host."""

import contextlib
import http.client
import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from baton.cluster._channels import LOOPBACK
from baton.cluster._membership import Registry
from baton.cluster._ports import http_url, listen
from baton.core._errors import StartupError
from baton.core._model_spec import ModelSpec
from baton.core._settings import Settings
from baton.launch._download import find_model
from baton.launch._etcd import PrivateEtcd, existing_etcd
from baton.launch._machine import Machine
from baton.launch._members import Blueprint
from baton.launch._plan import Plan, make_plan
from baton.launch._processes import sweeping_descendants
from baton.launch._ray import private_ray
from baton.launch._signals import StopSignals

_JOIN_TIMEOUT_S = 60
_POLL_S = 0.5
_MAX_TEMP_ROOT_LEN = 20  # Ray's sockets go below it, and a socket's path is limited to 107 bytes.

_log = logging.getLogger(__name__)


def run_cluster(settings: Settings, on_ready: Callable[[], None]) -> None:
    """Serve until a signal. One during the start, or a second one, raises KeyboardInterrupt.

    No process is left, however this ends.
    """
    signals = StopSignals()
    signals.install()
    _check_ports(settings)
    registry = existing_etcd(settings.etcd, settings.cluster_name) if settings.etcd else None
    folder = find_model(settings.model, settings.revision, needs_weights=settings.load_format != "dummy")
    spec = ModelSpec.read(folder)
    plan = make_plan(settings, spec, Machine.inspect())
    _announce(settings, plan)
    with contextlib.ExitStack() as stack:
        try:
            root = tempfile.gettempdir() if len(tempfile.gettempdir()) <= _MAX_TEMP_ROOT_LEN else "/tmp"
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="baton-", dir=root)))
            stack.enter_context(sweeping_descendants())
            etcd = None
            if registry is None:
                etcd = PrivateEtcd(scratch)
                etcd.start()
                registry = Registry(LOOPBACK, etcd.port, settings.cluster_name)
            stack.enter_context(private_ray(scratch, settings.cluster_name))
            signals.install()  # Ray has put in a handler of its own.
            _serve(Blueprint(settings, folder, spec, plan, registry), etcd, on_ready)
        finally:
            signals.ignore()


def _serve(blueprint: Blueprint, etcd: PrivateEtcd | None, on_ready: Callable[[], None]) -> None:
    from baton.launch._reconciler import Reconciler  # It imports Ray, which reads its environment then.

    settings, reconciler = blueprint.settings, Reconciler(blueprint)
    while not reconciler.have_started():
        time.sleep(_POLL_S)
    for index in range(settings.controllers):
        _wait_until_healthy(http_url(settings.host, settings.ports(index)[0]))
    try:
        on_ready()
        while True:
            time.sleep(_POLL_S)
            reconciler.poll()
            if etcd:
                etcd.revive()
    except KeyboardInterrupt:
        _log.info("Stopping. Requests get %g s to finish; Ctrl-C again ends them now.", settings.shutdown_timeout)
        reconciler.drain()


def _check_ports(settings: Settings) -> None:
    pairs = [settings.ports(index) for index in range(settings.controllers)]
    if len({port for pair in pairs for port in pair if port < 2**16}) < 2 * len(pairs):
        raise StartupError(
            f"--port {settings.port} and --admin-port {settings.admin_port} do not give each controller two ports of "
            "its own. Each next controller takes both ports + 2. Change one of them."
        )
    for port, admin_port in pairs:
        listen(settings.host, port, "--port").close()
        listen(LOOPBACK, admin_port, "--admin-port").close()


def _announce(settings: Settings, plan: Plan) -> None:
    _log.info("Starting %s in %s, on the %s kernel", settings.model, plan.dtype, plan.kernel)
    for node in plan.nodes:
        _log.info("  %s: %s, threads: %d, KV tokens: %d", node.id, node.device, node.threads, node.config.capacity)
    if plan.kernel == "torch":
        _log.warning("The nodes run on plain torch, which is several times slower than a compiled kernel.")


def _wait_until_healthy(url: str) -> None:
    address, deadline = urlsplit(url).netloc, time.monotonic() + _JOIN_TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(address, timeout=5)) as client:
            client.request("GET", "/health")
            if client.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise StartupError(
        f"The nodes started, but did not join the controller in {_JOIN_TIMEOUT_S} s. Check that etcd runs."
    )
