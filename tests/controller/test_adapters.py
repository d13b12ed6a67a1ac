"""The catalogue and the copies of adapters, with real etcd and gRPC. Each keeper stands for a host."""

import asyncio
import contextlib
import uuid
from dataclasses import replace

import msgspec
import pytest

from baton.cluster import Network, free_ports, pull_adapter
from baton.core import BatonError, StartupError
from baton.launch._adapters import AdapterKeeper, HostAdapters
from baton.models import ModelSpec
from baton.protocol import Adapter, Catalogue
from baton.settings import Settings
from tests.adapters import MAX_RANK, three_adapters
from tests.client import Api, until
from tests.records import FINGERPRINT
from tests.rig import prompt


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    return {name: str(each) for name, each in three_adapters(tmp_path_factory.mktemp("lora"), tiny_model).items()}


@pytest.fixture
def host_of(tiny_model, tmp_path):
    def make(*modules, joins=None, model=FINGERPRINT, **changes):
        settings = Settings(**{"enable_lora": True, "max_lora_rank": MAX_RANK, "lora_modules": modules} | changes)
        (scratch := tmp_path / uuid.uuid4().hex).mkdir()
        kind = HostAdapters.of_joined if joins else HostAdapters.of_head
        return kind(settings, ModelSpec.read(tiny_model), scratch, joins or model)

    return make


@contextlib.asynccontextmanager
async def keeping(rig, host):
    keeper = AdapterKeeper(host, rig.registry, rig.network)
    try:
        await keeper.start()
        yield keeper
    finally:
        await keeper.tasks.cancel()


@pytest.fixture
async def cluster(make_rig, host_of, folders):
    """The controller is on the head, and the nodes are on a second host."""
    rig, head = make_rig(cluster_token="secret"), host_of(f"whole={folders['whole']}")
    rig.fingerprint = msgspec.structs.replace(FINGERPRINT, adapters=head.first.id)
    rig.head, rig.joined, identity, make_server = head, host_of(joins=rig.fingerprint), rig.identity, rig.make_server
    rig.identity = lambda name, _: replace(identity(name, rig.fingerprint), adapters=rig.joined.store)
    rig.make_server = lambda *arguments: make_server(*arguments, adapters=head.store)
    async with keeping(rig, head), rig:
        yield rig


async def names(api):
    return [each["name"] for each in (await api.admin("Loras"))["loras"]]


async def test_a_load_reaches_the_nodes_host_before_any_controller_lists_it(cluster, folders):
    port, admin_port = free_ports(2)
    other = Api(port, admin_port)
    other.network, settings = (
        cluster.network,
        cluster.settings.model_copy(update={"port": port, "admin_port": admin_port}),
    )
    await (server := cluster.make_server(1, settings)).start()
    try:
        loaded = await cluster.admin("LoadLora", name="a/b", path=folders["scaled"])
        assert cluster.joined.store.keep(loaded["digest"])
        assert (await cluster.complete(prompt(9), model="a/b"))["model"] == "a/b"
        await until(lambda: "a/b" in server.controller.adapters)
        assert (await other.call("GET", "/v1/models/a/b"))[1]["parent"] == "acme/rig"
        # Both change the one record at once, and neither change is lost.
        await asyncio.gather(
            other.admin("UnloadLora", name="a/b"), cluster.admin("LoadLora", name="c", path=folders["patterned"])
        )
        await until(
            lambda: list(server.controller.adapters) == list(cluster.server.controller.adapters) == ["whole", "c"]
        )
        assert (await cluster.post(prompt(9), model="a/b"))[0] == 404
    finally:
        await server.stop()


async def test_a_load_that_is_refused_names_the_cause_and_changes_nothing(cluster, folders, tmp_path):
    for words, name, path in [
        ("ALREADY_EXISTS", "whole", folders["scaled"]),
        ("acme/rig is taken", "acme/rig", folders["scaled"]),
        ("must be printable", "a\nb", folders["scaled"]),
        ("absolute path", "a", "scaled"),
        ("has no adapter_config.json", "a", str(tmp_path)),
    ]:
        with pytest.raises(BatonError, match=words):
            await cluster.admin("LoadLora", name=name, path=path)
    cluster.joined.store.folder.write_text("in the way")
    with pytest.raises(BatonError, match=r"-0 cannot get it\. It cannot be copied"):
        await cluster.admin("LoadLora", name="a", path=folders["scaled"])
    with pytest.raises(BatonError, match="NOT_FOUND"):
        await cluster.admin("UnloadLora", name="a")
    assert await names(cluster) == ["whole"]
    await cluster.matches_reference(prompt(9), 4)


async def test_without_enable_lora_a_load_says_so(rig, folders):
    with pytest.raises(BatonError, match="without --enable-lora"):
        await rig.admin("LoadLora", name="a", path=folders["whole"])
    assert await names(rig) == []


async def test_a_request_waits_for_a_host_that_lacks_its_adapter_and_hosts_restore_the_catalogue(cluster, folders):
    request, controller = asyncio.create_task(cluster.complete(prompt(9), model="whole")), cluster.server.controller
    await until(lambda: any(state.retries for state in controller.core.requests.values()))
    await cluster.admin("LoadLora", name="later", path=folders["scaled"])
    async with keeping(cluster, cluster.joined), cluster.registry.etcd.connect() as client:
        await client.delete(key := cluster.registry.key(Catalogue, cluster.head.first.id))
        assert cluster.registry.decode(key, (await until(lambda: client.get(key))).value) == controller.catalogue
        await request
    with pytest.raises(StartupError, match="token is missing"):
        await pull_adapter(cluster.joined.store, Network(), cluster.admin_address, "0" * 32)


async def test_a_catalogue_that_outlives_every_copy_of_an_adapter_does_not_keep_a_head_from_starting(make_rig, host_of):
    rig, head = make_rig(), host_of()
    stale = Catalogue(id=head.first.id, version=5, adapters=(Adapter("lost", "0" * 32, "/lost"),))
    key, value = rig.registry.encode(stale)
    async with rig.registry.etcd.connect() as client:
        await client.put(key, value, lease=(await client.lease(2)).id)
        async with keeping(rig, head):
            assert rig.registry.decode(key, (await client.get(key)).value) == head.first


def test_heads_pair_only_if_their_adapters_have_the_same_names_and_contents(host_of, folders):
    a, b = f"a={folders['whole']}", f"b={folders['scaled']}"
    others = host_of(a), host_of(a, f"b={folders['patterned']}"), host_of(a, f"c={folders['scaled']}")
    assert host_of(a, b).first.id == host_of(b, a).first.id not in [each.first.id for each in others]


def test_loaded_adapters_outlast_a_change_of_precision_or_tokenizer_but_not_of_weights(host_of):
    def is_kept(field):
        return host_of(model=msgspec.structs.replace(FINGERPRINT, **{field: "other"})).first.id == host_of().first.id

    assert all(map(is_kept, ["dtype", "tokenizer", "chat_template", "generation_config"]))
    assert not any(map(is_kept, ["weights", "config", "commit"]))


def test_a_start_with_adapters_that_cannot_be_served_is_refused(host_of, folders):
    whole = f"a={folders['whole']}"
    with pytest.raises(StartupError, match=r"adapter a of --lora-modules cannot be used\. It has the rank 8"):
        host_of(whole, max_lora_rank=4)
    with pytest.raises(StartupError, match="name a in --lora-modules is taken"):
        host_of(whole, whole)
    with pytest.raises(StartupError, match="needs --enable-lora"):
        Settings(lora_modules=whole).lora_sources()
