"""Runs a further host of a cluster, with the config that its head gives."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from baton.cluster import (
    Etcd,
    Network,
    Registry,
    host_port,
    joined_http_host,
    read_tls,
    with_https_files,
    with_key_file,
)
from baton.core import ROLES, RestartNeeded, Role, StartupError
from baton.launch._adapters import HostAdapters
from baton.launch._address import address_toward, check_ports, checked_address, is_loopback, split_address
from baton.launch._background import in_background
from baton.launch._download import find_model
from baton.launch._draft import DraftModel, vet_with_draft
from baton.launch._fingerprint import Stamps, fingerprint, precision
from baton.launch._join_config import JoinConfig
from baton.launch._member_factory import MemberFactory
from baton.launch._scratch import scratch_folder
from baton.launch._signals import StopSignals
from baton.launch.etcd import has_head, private_tls, users_etcd
from baton.launch.host._announce import announce, inspect_machine
from baton.launch.host._follow_head import HeadFollower, wait_for_head
from baton.launch.host._ready_file import ReadyFile
from baton.launch.host._run import host_rollout, run_host
from baton.launch.logs import choose_log_format
from baton.launch.planning import Machine, ShapedPlan, plan_host
from baton.models import ModelSpec
from baton.protocol import Fingerprint
from baton.settings import JoinSettings, Settings


class _Model(NamedTuple):
    folder: Path
    spec: ModelSpec
    draft: DraftModel | None
    shaped: ShapedPlan
    stamps: Stamps
    own_fingerprint: Fingerprint | None


def run_joined(
    own: JoinSettings,
    given: str,
    on_ready: Callable[[], None],
    expected: dict[Role, int] | None,
    asked: threading.Event | None = None,
    *,
    waits_for_version: bool = False,
) -> None:
    """Raise RestartNeeded if the host has stopped to take the config of a new head.

    `given` is the head's address, and after commas those of other controllers, which are asked if it does not answer.
    `asked` is given under `baton launch`, which starts the host again, and may also ask it to take a turn.
    """
    signals = StopSignals()
    signals.install()
    ready_file = ReadyFile(own.ready_file)
    parts = [split_address(each.strip(), Settings().admin_port, "The head's address") for each in given.split(",")]
    admins, tls = [host_port(*each) for each in parts], read_tls(own)
    address = own.node_address and checked_address(own.node_address, tls)
    network = Network(token=own.cluster_token, tls=tls)
    network, message, answered = wait_for_head(network, admins, for_version=waits_for_version)
    join_config = JoinConfig.from_message(message)
    address = address or checked_address(address_toward(*parts[admins.index(answered)]), tls)
    network = replace(network, address=address, token=network.token if join_config.has_token else None)
    settings = with_https_files(with_key_file(_settings(join_config, own, address)))
    choose_log_format(settings.log_format)
    check_ports(settings, network)
    machine = inspect_machine(settings)
    folder, spec, draft, shaped, stamps, own_fingerprint = _find_model(join_config, settings, machine)
    announce(shaped, address)
    settings, plan, _ = shaped

    def prepare(config: JoinConfig) -> None:
        """With the machine as it was before this host's nodes took its memory."""
        _find_model(config, _settings(config, own, address), machine)

    with scratch_folder(signals) as scratch:
        if join_config.private_etcd:
            etcd = Etcd(
                (join_config.private_etcd,),
                private_tls(join_config.etcd_secret, scratch) if join_config.etcd_secret else None,
            )
        else:
            etcd = users_etcd(str(settings.etcd), tls)
        registry = Registry(etcd, settings.cluster_name, network.token)
        has_head(registry)
        expected = expected or {role: settings.count(role) for role in ROLES}
        factory = MemberFactory(
            settings,
            folder,
            spec,
            plan,
            registry,
            network,
            join_config,
            expected,
            own_fingerprint,
            stamps=stamps,
            draft=draft,
            adapters=HostAdapters.of_joined(settings, spec, scratch, join_config.fingerprint),
        )
        rollout = host_rollout(factory, is_head=False)
        follower = HeadFollower(network, admins[0], join_config, rollout, prepare, asked)
        turn = in_background(follower.run())
        try:
            run_host(
                factory, rollout, scratch, signals, ready_file, [answered, *admins], on_ready, lambda: not turn.done()
            )
        except StartupError as error:
            if follower.is_outdated:  # The head was replaced during the start, and so did not take the nodes.
                raise RestartNeeded(str(error)) from error
            raise
        if not turn.cancel():
            turn.result()
            if not asked:
                raise RestartNeeded("The head has been replaced.")


def _settings(join_config: JoinConfig, own: JoinSettings, address: str) -> Settings:
    if not join_config.has_token and not is_loopback(address):
        raise StartupError(f"The head has no cluster token, so {address} would be open to all. Give the head one.")
    settings = join_config.settings_for(own, on_loopback=is_loopback(address))
    return settings.model_copy(update={"host": own.host or joined_http_host(settings.host, address)})


def _find_model(join_config: JoinConfig, settings: Settings, machine: Machine) -> _Model:
    """Fetch the head's model, and check that it is the same and fits. This is safe while the host serves another."""
    has_nodes, needs_weights = bool(settings.prefill or settings.decode), settings.reads_weights
    planned = partial(plan_host, settings, machine=machine)
    # An older snapshot may stand in for the head's commit only if the head's weights can be compared with it.
    revision = (has_nodes and join_config.fingerprint.commit) or settings.revision
    vet = partial(vet_with_draft, settings, planned)
    folder, spec = find_model(
        settings.model,
        revision,
        needs_weights=needs_weights,
        vet=vet,
        commit=join_config.commit,
        tokenizer=settings.tokenizer,
    )
    draft = DraftModel.find(settings, needs_weights=needs_weights, model=folder) if has_nodes else None
    shaped = planned(spec, draft=draft and draft.spec)
    stamps = Stamps.of(folder, reads_weights=needs_weights)
    dtype = precision(shaped.plan.dtype, settings)
    found = fingerprint(folder, dtype, settings.dummy_seed, reads_weights=needs_weights)
    own_fingerprint = _compare(found, join_config.fingerprint, folder, has_controllers=bool(settings.controllers))
    return _Model(folder, spec, draft, shaped, stamps, own_fingerprint)


def _compare(own: Fingerprint, heads: Fingerprint, folder: Path, *, has_controllers: bool) -> Fingerprint | None:
    """Refuse another model. If the head has read no weights, return what the other hosts with nodes must agree with."""
    counts = {"weights": bool(own.weights and heads.weights), "chat_template": has_controllers}
    counts |= {"adapters": False, "commit": False, "generation": False}
    if differences := [field for field in heads.differences(own) if counts.get(field, True)]:
        raise StartupError(
            f"{folder} differs from the head's model in: {', '.join(differences)}. Fetch it anew on both."
        )
    return structs.replace(heads, weights=own.weights) if own.weights and not heads.weights else None
