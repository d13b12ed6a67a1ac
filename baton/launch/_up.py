"""Runs a whole cluster on this host."""

import contextlib
import http.client
import logging
import signal
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn
from urllib.parse import urlsplit

from baton.cluster._channels import LOOPBACK
from baton.cluster._membership import Registry
from baton.cluster._ports import http_url, listen
from baton.core._errors import StartupError
from baton.core._model_spec import ModelSpec
from baton.core._settings import Settings
from baton.launch._download import find_model
from baton.launch._etcd import existing_etcd, private_etcd
from baton.launch._machine import Machine
from baton.launch._members import Blueprint
from baton.launch._plan import Plan, make_plan
from baton.launch._processes import sweeping_descendants
from baton.launch._ray import private_ray

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
_JOIN_TIMEOUT_S = 60
_MAX_TEMP_ROOT_LEN = 20  # Ray's sockets go below it, and a socket's path is limited to 107 bytes.

_log = logging.getLogger(__name__)


def run_cluster(settings: Settings, on_ready: Callable[[], None]) -> None:
    """Serve until a signal, which ends in KeyboardInterrupt. No process is left, however this ends."""
    # Under nohup, SIGHUP stays ignored.
    signals = [each for each in _STOP_SIGNALS if each != signal.SIGHUP or signal.getsignal(each) != signal.SIG_IGN]

    def on_signal(handler: Callable[..., None] | signal.Handlers) -> None:
        for each in signals:
            signal.signal(each, handler)

    on_signal(_interrupt)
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
            if registry is None:
                registry = Registry(LOOPBACK, stack.enter_context(private_etcd(scratch))[0], settings.cluster_name)
            stack.enter_context(private_ray(scratch, settings.cluster_name))
            on_signal(_interrupt)  # Ray has put in a handler of its own.
            from baton.launch._placement import Placement  # It imports Ray, which reads its environment then.

            placement = Placement(Blueprint(settings, folder, spec, plan, registry))
            placement.wait_until_started()
            _wait_until_healthy(settings)
            on_ready()
            try:
                while True:
                    time.sleep(3600)
            except KeyboardInterrupt:
                _log.info(
                    "Stopping. Requests get %g s to finish; Ctrl-C again ends them now.", settings.shutdown_timeout
                )
                placement.drain()
        finally:
            on_signal(signal.SIG_IGN)


def _interrupt(*_: object) -> NoReturn:
    raise KeyboardInterrupt


def _check_ports(settings: Settings) -> None:
    if settings.port == settings.admin_port:
        raise StartupError(f"--port and --admin-port are both {settings.port}. Change one of them.")
    listen(settings.host, settings.port, "--port").close()
    listen(LOOPBACK, settings.admin_port, "--admin-port").close()


def _announce(settings: Settings, plan: Plan) -> None:
    _log.info("Starting %s in %s, on the %s kernel", settings.model, plan.dtype, plan.kernel)
    for node in plan.nodes:
        _log.info("  %s: %s, threads: %d, KV tokens: %d", node.id, node.device, node.threads, node.config.capacity)
    if plan.kernel == "torch":
        _log.warning("The nodes run on plain torch, which is several times slower than a compiled kernel.")


def _wait_until_healthy(settings: Settings) -> None:
    deadline = time.monotonic() + _JOIN_TIMEOUT_S
    while time.monotonic() < deadline:
        address = urlsplit(http_url(settings.host, settings.port)).netloc
        with contextlib.suppress(OSError), contextlib.closing(http.client.HTTPConnection(address, timeout=5)) as client:
            client.request("GET", "/health")
            if client.getresponse().status == 200:
                return
        time.sleep(0.1)
    raise StartupError(
        f"The nodes started, but did not join the controller in {_JOIN_TIMEOUT_S} s. Check that etcd runs."
    )
