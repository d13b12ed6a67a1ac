"""The hosts' side of a rolling change, against a real etcd: generations, the lock, and following the head."""

import asyncio
import contextlib
import threading

import pytest
from msgspec.structs import replace

from baton.cluster import Network, Registry, Rollout
from baton.core import StartupError
from baton.launch._background import in_background
from baton.launch._join_config import VERSION, JoinConfig
from baton.launch.etcd import HostRollout, _host_rollout, running_commit
from baton.launch.host import _follow_head, prepare_host
from baton.launch.host._follow_head import HeadFollower, wait_for_head
from baton.models import ModelSpec
from baton.protocol import RolloutRecord, head_pb2
from baton.settings import Settings
from tests.client import until
from tests.records import FINGERPRINT


def config(token="sesame", etcd="a:1", **settings):
    return JoinConfig(settings, FINGERPRINT, bool(token), etcd, None).with_generation(token)


OLD, NEW = config(), config(block_size=32)


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    for name in "_POLL_S", "_SETTLE_S":
        monkeypatch.setattr(_host_rollout, name, 0.05)
    for name in "_WATCH_S", "_ASK_AGAIN_S", "_PREPARE_AGAIN_S":
        monkeypatch.setattr(_follow_head, name, 0.02)


@pytest.fixture
def heads(monkeypatch):
    """What the head answers is the last of these."""

    async def get_terms(*_):
        return messages[-1]

    messages = [OLD.to_message()]
    monkeypatch.setattr(_follow_head, "_get_terms", get_terms)
    return messages


@pytest.fixture
def stack():
    with contextlib.ExitStack() as ending:
        yield ending


def host(registry, name, config, **fields):
    generation, address = config.fingerprint.generation, name[0]
    return HostRollout(
        registry, RolloutRecord(id=name, address=address, generation=generation, state="serving", **fields)
    )


def follow(stack, rollout, prepare=lambda _: None, asked=None):
    turn = in_background(HeadFollower(Network(), "head", OLD, rollout, prepare, asked).run())
    stack.callback(turn.cancel)
    return turn


async def until_obstacle(registry, words):
    async def look():
        async with registry.etcd.connect() as client:
            return words in Rollout(await registry.list_all(client)).obstacle()

    await until(look, words)


def test_a_generation_depends_on_the_settings_but_not_on_their_order_or_on_a_commit_with_the_same_files():
    def generation(of):
        return of.fingerprint.generation

    assert generation(config(seed=1, dtype="float32")) == generation(config(dtype="float32", seed=1))
    assert generation(replace(OLD, fingerprint=FINGERPRINT, commit="b").with_generation("sesame")) == generation(OLD)
    assert len({generation(each) for each in (OLD, NEW, config(api_key="k"), config("other", api_key="k"))}) == 4
    assert generation(config(None, api_key="k")) == generation(config(None)), "it could be used to guess the key"


async def test_the_lock_of_a_host_that_does_not_come_back_outlasts_it_and_an_empty_etcd(own_etcd, heads, stack):
    registry = Registry(own_etcd.client, "baton")
    second = stack.enter_context(host(registry, "b1", OLD))
    with host(registry, "a1", OLD) as first:
        turns = follow(stack, first), follow(stack, second)
        heads.append(NEW.to_message())
        await until(lambda: first.record.wants and second.record.wants)
        stack.enter_context(host(registry, "head", NEW, is_head=True))
        await until(turns[0].done)
        await until(lambda: second._open_turn)
    await until_obstacle(registry, "a has left to change")
    own_etcd.stop()
    await asyncio.to_thread(own_etcd.revive)
    await until_obstacle(registry, "a has left to change")
    assert not turns[1].done()
    with host(registry, "a2", NEW):
        await until(turns[1].done)
    assert [turn.result() for turn in turns] == [None, None]


async def test_a_host_that_cannot_prepare_says_why_tries_again_and_forgets_a_change_that_is_undone(etcd, heads, stack):
    def prepare(_):
        if faults:
            raise faults[0]

    faults, rollout = [StartupError("It does not fit.")], host(Registry(etcd.client, "prepare"), "a", OLD)
    turn = follow(stack, stack.enter_context(rollout), prepare)
    heads.append(NEW.to_message())
    await until(lambda: (rollout.record.wants, rollout.record.problem) == ("", "It does not fit."))
    faults.clear()
    await until(lambda: (rollout.record.wants, rollout.record.problem) == (NEW.fingerprint.generation, ""))
    heads.append(OLD.to_message())
    await until(lambda: not rollout.record.wants)
    assert not turn.done()
    heads.append(config(etcd="b:1").to_message())  # No lock can be had in the etcd that has gone.
    await until(turn.done)
    assert turn.result() is None


async def test_a_model_that_fits_only_a_hosts_new_command_does_not_hold_up_the_roll(etcd, heads, stack):
    def prepare(_):
        raise StartupError("Four nodes do not fit.")

    asked, rollout = threading.Event(), host(Registry(etcd.client, "command"), "a", OLD)
    follow(stack, stack.enter_context(rollout), prepare, asked)
    heads.append(NEW.to_message())
    await until(lambda: rollout.record.problem)
    asked.set()
    await until(lambda: (rollout.record.wants, rollout.record.problem) == (NEW.fingerprint.generation, ""))


async def test_a_host_of_another_version_serves_on_until_the_heads_is_installed(etcd, heads, stack, monkeypatch):
    rollout = stack.enter_context(host(Registry(etcd.client, "version"), "a", OLD))
    turn = follow(stack, rollout)
    heads.append(head_pb2.Terms(version="9.0", content=b"unreadable"))
    await until(lambda: f"The head runs Baton 9.0, and this host {VERSION}" in rollout.record.problem)
    assert not turn.done()
    monkeypatch.setattr(_follow_head, "installed_version", lambda: "9.0")
    await until(lambda: rollout.record.wants == "9.0-")
    stack.enter_context(host(Registry(etcd.client, "version"), "head", NEW, is_head=True))
    await until_obstacle(Registry(etcd.client, "version"), "a is preparing")  # That head is not of version 9.0.


async def test_a_pod_waits_for_a_head_of_its_own_version(heads, caplog):
    heads.append(head_pb2.Terms(version="9.0"))
    assert wait_for_head(Network(token="t"), ["head"], for_version=False)[1].version == "9.0"
    waiting = asyncio.create_task(asyncio.to_thread(wait_for_head, Network(token="t"), ["head"], for_version=True))
    try:
        await until(lambda: "head runs Baton 9.0, so this host waits" in caplog.text)
    finally:
        heads.append(OLD.to_message())
    assert (await waiting)[1].version == VERSION


async def test_a_new_head_finds_the_commit_that_the_hosts_serve_unless_it_asks_for_another_revision(etcd):
    registry = Registry(etcd.client, "commit")
    with host(registry, "a", OLD, source="acme/tiny@", commit="first"):
        assert await until(lambda: running_commit(registry, "acme/tiny@")) == "first"
        assert running_commit(registry, "acme/tiny@v2") is None


async def test_a_host_prepares_for_a_change_with_the_commit_that_the_cluster_serves(etcd, tiny_model, monkeypatch):
    asked = []

    def find_model(*_, commit, **__):
        asked.append(commit)
        return tiny_model, ModelSpec.read(tiny_model)

    monkeypatch.setattr("baton.launch.host._head.find_model", find_model)
    registry = Registry(etcd.client, "prepare")
    settings = Settings(model="acme/tiny", etcd=etcd.client.endpoints[0], cluster_name="prepare")
    with host(registry, "a", OLD, source="acme/tiny@", commit="first"):
        await until(lambda: running_commit(registry, "acme/tiny@"))
        await asyncio.to_thread(prepare_host, settings)
    assert asked == ["first"]
