"""Runs the first host of a cluster, which for `baton up` is the only one."""

import logging
import os
import threading
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from msgspec import structs

from baton.cluster import (
    Network,
    Registry,
    Tls,
    read_tls,
    saved_or_new_token,
    token_path,
    with_https_files,
    with_key_file,
)
from baton.core import ROLES, Role, StartupError
from baton.launch._adapters import HostAdapters, check_adapters
from baton.launch._address import check_ports, checked_address, ip_of, is_loopback, own_address
from baton.launch._background import in_background
from baton.launch._download import Vet, find_model, is_local, name_for_others, spec_at_hand
from baton.launch._draft import DraftModel, draft_spec_at_hand, vet_with_draft, with_draft_folder
from baton.launch._fingerprint import Stamps, fingerprint, precision
from baton.launch._join_config import JoinConfig
from baton.launch._member_factory import MemberFactory
from baton.launch._scratch import scratch_folder
from baton.launch._signals import StopSignals
from baton.launch.etcd import PrivateEtcd, check_name_is_free, private_secret, private_tls, running_commit, users_etcd
from baton.launch.host._announce import announce, inspect_machine
from baton.launch.host._ready_file import ReadyFile
from baton.launch.host._run import host_rollout, model_source, run_host
from baton.launch.planning import check_devices, plan_host
from baton.launch.ssh import CHANGING
from baton.models import ModelSpec
from baton.settings import Settings

_MAX_TEMPLATE_BYTES = 1 << 20

_log = logging.getLogger(__name__)


def run_head(
    settings: Settings,
    on_ready: Callable[[Network], None],
    expected: dict[Role, int] | None = None,
    asked: threading.Event | None = None,
) -> None:
    """`expected` counts the nodes, on all hosts, that /health waits for. By default they are this host's.

    `baton launch` sets `asked` to have the head stop, so that it can start one with other settings.
    """
    signals = StopSignals()
    signals.install()
    ready_file = ReadyFile(settings.ready_file)
    settings.check_transport_honours_tls()
    settings.lora_sources()
    settings = with_https_files(with_key_file(settings))
    network = _make_network(settings)
    check_ports(settings, network)
    if registry := _users_registry(settings, network.tls, network.token):
        check_name_is_free(registry)
    template = settings.chat_template and _read_template(settings.chat_template)
    planned = partial(plan_host, settings, machine=inspect_machine(settings), on_loopback=is_loopback(network.address))
    folder, spec, draft = _fetch(settings, registry, partial(vet_with_draft, settings, planned))
    announce(shaped := planned(spec, draft=draft and draft.spec), network.address)
    settings, plan = with_draft_folder(shaped.settings, draft), shaped.plan
    decided = {
        "dtype": plan.dtype,
        "chat_template": template,
        "served_model_name": settings.given_model_names or (settings.model,),
        "model": name_for_others(settings.model),
        "tokenizer": settings.tokenizer and name_for_others(settings.tokenizer),
    }
    settings = settings.model_copy(update=decided)
    commit = None if is_local(settings.model) else folder.name
    stamps, dtype = Stamps.of(folder, reads_weights=settings.reads_weights), precision(plan.dtype, settings)
    own = fingerprint(folder, dtype, settings.dummy_seed, reads_weights=settings.reads_weights)
    if commit and not own.weights:
        own = structs.replace(own, commit=commit)
    with scratch_folder(signals) as scratch:
        if adapters := HostAdapters.of_head(settings, spec, scratch, own):
            own = structs.replace(own, adapters=adapters.first.id)
        etcd = secret = None
        if registry is None:
            secret = network.token and private_secret(network.token, network.tls)
            tls = private_tls(secret, scratch) if secret else None
            etcd = PrivateEtcd(scratch, ip_of(network.address), _etcd_port(settings), tls)
            etcd.start()
            registry = Registry(etcd.client, settings.cluster_name, network.token)
        join_config = JoinConfig(
            settings=JoinConfig.shared(settings),
            fingerprint=own,
            has_token=bool(network.token),
            private_etcd=etcd.client.endpoints[0] if etcd else None,
            etcd_secret=secret,
            kv_transport=plan.kv_transport,
            commit=commit,
        ).with_generation(network.token)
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
            stamps=stamps,
            draft=draft,
            adapters=adapters,
        )

        rollout = host_rollout(factory, is_head=True)

        def goes_on() -> bool:
            if etcd:
                etcd.revive()
            if is_asked := bool(asked and asked.is_set()):
                _log.info(CHANGING)
                in_background(rollout.leave()).result()
            return not is_asked

        run_host(factory, rollout, scratch, signals, ready_file, None, lambda: on_ready(network), goes_on)


def prepare_host(settings: Settings) -> str:
    """Fetch the model, and do the checks that need neither the ports nor the memory, which a running host holds."""
    tls = read_tls(settings)
    with_https_files(with_key_file(settings))
    _, spec, _ = _fetch(settings, _users_registry(settings, tls, settings.cluster_token))
    check_adapters(settings, spec)
    return "Prepared for the change."


def check_host(settings: Settings) -> str:
    """Do the checks that need neither a download nor another host, and describe what was found."""
    tls = read_tls(settings)
    with_https_files(with_key_file(settings))
    check_ports(settings, Network(checked_address(settings.node_address or own_address(), tls)))
    machine = inspect_machine(settings)
    on_gpu, _ = check_devices(settings, machine)
    if spec := spec_at_hand(settings.model, settings.revision):
        settings = plan_host(settings, spec, machine, draft=draft_spec_at_hand(settings)).settings
    devices, ranks = len(machine.gpu_bytes) if on_gpu else machine.core_quota, settings.ranks
    noun = "nodes" if ranks == sum(map(settings.count, ROLES)) else "ranks"
    sharing = f" Its {ranks} {noun} will share them, and be slow." * (ranks > devices)
    return (
        f"Checked. Memory: {machine.memory_bytes / 2**30:.0f} GiB. {'GPUs' if on_gpu else 'Cores'}: {devices}.{sharing}"
    )


def _users_registry(settings: Settings, tls: Tls | None, token: str | None) -> Registry | None:
    return Registry(users_etcd(settings.etcd, tls), settings.cluster_name, token) if settings.etcd else None


def _fetch(
    settings: Settings, registry: Registry | None, vet: Vet = lambda *_: None
) -> tuple[Path, ModelSpec, DraftModel | None]:
    # A head that is replaced, and has an empty cache, must not move the cluster to whatever the hub has now.
    commit = running_commit(registry, model_source(settings)) if registry else None
    folder, spec = find_model(
        settings.model,
        settings.revision,
        needs_weights=settings.reads_weights,
        vet=vet,
        commit=commit,
        tokenizer=settings.tokenizer,
    )
    return folder, spec, DraftModel.find(settings, needs_weights=settings.reads_weights, model=folder)


def _make_network(settings: Settings) -> Network:
    tls = read_tls(settings)
    address = checked_address(settings.node_address or own_address(), tls)
    token = settings.cluster_token
    if token is None and not is_loopback(address):
        token = saved_or_new_token()
        _log.info("The cluster token is in %s", token_path())
    if not (settings.api_key or settings.api_key_file) and not is_loopback(settings.host):
        _log.warning("Whoever reaches %s can use the model. Set BATON_API_KEY to ask for a key.", settings.host)
    return Network(address, token, tls)


def _etcd_port(settings: Settings) -> int:
    """The same after a restart, so that the other hosts' members find the new etcd where the old one was."""
    taken = {port for index in range(settings.controllers) for port in settings.ports(index)}
    return next(port for port in count(10000 + settings.admin_port % 10000) if port not in taken)


def _read_template(given: str) -> str:
    """As in vLLM, the setting is a file's name or the template itself."""
    if "{{" in given or "{%" in given:
        return given
    path = Path(os.path.expanduser(given))
    try:
        if path.stat().st_size > _MAX_TEMPLATE_BYTES:
            raise StartupError(f"--chat-template {given} is over the limit of {_MAX_TEMPLATE_BYTES >> 20} MiB.")
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"--chat-template is neither a template nor a UTF-8 file that can be read: {error}."
        ) from error
