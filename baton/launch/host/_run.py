"""Runs one host's share of a cluster: its Ray, its records in etcd, and its members."""

import contextlib
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

from baton.cluster import Network, call_admin, host_port
from baton.core import ROLES, BatonError, RestartNeeded, StartupError
from baton.launch._adapters import keeping_adapters
from baton.launch._background import in_background
from baton.launch._member_factory import MemberFactory
from baton.launch._ray import connected_to_ray, prepare_for_ray
from baton.launch._signals import StopSignals
from baton.launch.etcd import HostRegistration, HostRollout
from baton.launch.host._ready_file import ReadyFile
from baton.protocol import HostRecord, RolloutRecord
from baton.settings import Settings
from baton.v1 import admin_pb2

if TYPE_CHECKING:
    from baton.launch.supervision import Reconciler

_JOIN_TIMEOUT_S = 60
_POLL_S = 0.5

_log = logging.getLogger(__name__)


def model_source(settings: Settings) -> str:
    return f"{settings.model}@{settings.revision or ''}"


def host_rollout(factory: MemberFactory, *, is_head: bool) -> HostRollout:
    address, config = factory.network.address, factory.join_config
    record = RolloutRecord(
        id=f"{address}-{secrets.token_hex(4)}",
        address=address,
        generation=config.fingerprint.generation,
        is_head=is_head,
        has_controllers=bool(factory.settings.controllers),
        source=model_source(factory.settings),
        commit=config.commit,
    )
    return HostRollout(factory.registry, record)


def run_host(
    factory: MemberFactory,
    rollout: HostRollout,
    scratch: Path,
    signals: StopSignals,
    ready_file: ReadyFile,
    joined: list[str] | None,
    on_ready: Callable[[], None],
    goes_on: Callable[[], bool],
) -> None:
    """Serve until a signal, or until `goes_on`, which is called twice a second, says no. Then drain.

    A signal during the start, or a second one, raises KeyboardInterrupt. `joined` has the admin APIs through which
    this host could join, and is None on the head. A host that needs a new Ray drains too, and raises RestartNeeded.
    """
    factory = replace(factory, scratch=scratch)
    settings, plan, address = factory.settings, factory.plan, factory.network.address
    record = HostRecord(
        id=rollout.record.id,
        address=address,
        prefill=settings.count("prefill"),
        decode=settings.decode,
        devices=plan.devices,
        max_nodes=len(plan.slots),
        widths=tuple(plan.widths.get(role, 0) for role in ROLES),
        sizes=tuple(map(settings.size, ROLES)),
        fingerprint=factory.own_fingerprint,
    )
    admins = [host_port(address, settings.ports(index)[1]) for index in range(settings.controllers)]
    prepare_for_ray(scratch, settings)
    with (
        rollout,
        keeping_adapters(factory.adapters, factory.registry, factory.network),
        connected_to_ray(scratch, settings) as ray,
        HostRegistration(factory.registry, record) as registration,
        contextlib.ExitStack() as ending,
    ):
        try:
            signals.install()  # Ray has put in a handler of its own.
            from baton.launch.supervision import Reconciler

            reconciler = Reconciler(factory, registration, ray, scratch, is_head=joined is None)
            ending.callback(reconciler.end_members)
            while not reconciler.have_started():
                time.sleep(_POLL_S)
            for any_of in [*([admin] for admin in admins), *filter(None, [joined])]:
                _wait_until_routed(factory.network, any_of, reconciler)
            try:
                with contextlib.suppress(KeyboardInterrupt), ready_file:
                    in_background(rollout.update(state="serving"))
                    on_ready()
                    while goes_on():
                        registration.wait(_POLL_S)
                        reconciler.poll()
                        ray.trim_logs()
            except RestartNeeded as error:
                _log.warning("%s", error)
                _drain(reconciler, rollout, settings.shutdown_timeout)
                raise
            if rollout.record.wants:
                _warn_of_lost_counts(record, registration.record)
            _drain(reconciler, rollout, settings.shutdown_timeout)
        finally:
            signals.ignore()


def _warn_of_lost_counts(first: HostRecord, now: HostRecord) -> None:
    if (counts := (now.prefill, now.decode)) != (first.prefill, first.decode):
        _log.warning(
            "This host was scaled to %d prefill and %d decode nodes, and starts again with its command's counts",
            *counts,
        )


def _drain(reconciler: "Reconciler", rollout: HostRollout, timeout_s: float) -> None:
    in_background(rollout.update(state="leaving"))
    _log.info("Stopping. Requests get %g s to finish; Ctrl-C again ends them now.", timeout_s)
    reconciler.drain()


def _wait_until_routed(network: Network, any_of: list[str], reconciler: "Reconciler") -> None:
    deadline = time.monotonic() + _JOIN_TIMEOUT_S
    for admin in cycle(any_of):
        try:
            status = in_background(call_admin(network, admin, "Status", admin_pb2.StatusRequest())).result()
            seen = {node.id: node for node in status.nodes}
            unrouted = [name for name in reconciler.node_ids() if name not in seen or seen[name].state == "starting"]
            if not unrouted:
                return
            name = unrouted[0]
            cause = f"{name}: {seen[name].problem or 'it does not answer' if name in seen else 'etcd does not list it'}"
        except BatonError as error:
            cause = str(error).rstrip(".")
        if time.monotonic() > deadline:
            raise StartupError(f"The nodes started, but did not join {admin} in {_JOIN_TIMEOUT_S} s. {cause}.")
        time.sleep(0.1)
