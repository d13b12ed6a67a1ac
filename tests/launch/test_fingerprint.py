import asyncio
import os
import shutil
from dataclasses import replace
from itertools import combinations

import pytest

from baton.cluster import Etcd, Network, Registry, free_ports
from baton.core import Shard, StartupError
from baton.launch import _fingerprint
from baton.launch._fingerprint import Stamps, fingerprint, precision
from baton.launch._join_config import JoinConfig
from baton.launch._member_factory import MemberFactory
from baton.launch.host._announce import inspect_machine
from baton.launch.planning import plan_host
from baton.models import ModelSpec
from baton.settings import Settings


@pytest.mark.parametrize(
    ("name", "field"), [("model.safetensors", "weights"), ("tokenizer.json", "tokenizer"), ("config.json", "config")]
)
def test_one_changed_bit_is_named_and_a_copy_elsewhere_is_not(tiny_model, tmp_path, name, field):
    copy, original = shutil.copytree(tiny_model, tmp_path / "copy"), fingerprint(tiny_model, "float32", None)
    assert fingerprint(copy, "float32", None) == original
    content = bytearray((copy / name).read_bytes())
    content[len(content) // 2] ^= 1
    (copy / name).write_bytes(content)
    assert fingerprint(copy, "float32", None).differences(original) == [field]


def test_nodes_that_round_their_weights_or_their_kv_otherwise_never_agree():
    choices = [{}, *({"kv_cache_dtype": each} for each in ("int8", "fp8")), {"quantization": "int8"}]
    assert len({precision("float32", Settings(**each)) for each in choices}) == len(choices)
    assert precision("float32", Settings(quantization="awq")) == "float32"  # That only names the checkpoint's own.


def test_a_large_file_is_hashed_again_only_once_it_has_changed(tiny_model, tmp_path, monkeypatch, caplog):
    def hashed():
        caplog.clear()
        return fingerprint(folder, "float32", None).weights, "Hashing model.safetensors" in caplog.text

    folder = shutil.copytree(tiny_model, tmp_path / "copy")
    weights, (original, _) = folder / "model.safetensors", hashed()
    before = weights.stat()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("baton.launch._fingerprint._LARGE_BYTES", before.st_size)
    caplog.set_level("INFO")
    assert [hashed(), hashed()] == [(original, True), (original, False)]
    while weights.stat().st_ctime_ns == before.st_ctime_ns:  # The kernel's clock for files is coarse.
        weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    changed, _ = hashed()
    assert changed != original
    monkeypatch.setenv("XDG_CACHE_HOME", str(weights))  # No folder can be made there.
    assert hashed() == (changed, True)
    assert "will be hashed at every start" in caplog.text


def test_weights_that_cannot_be_read_are_named(tiny_model, tmp_path):
    weights = shutil.copytree(tiny_model, tmp_path / "copy") / "model.safetensors"
    weights.unlink()
    weights.symlink_to("x" * 300)  # Permissions would not stop root.
    with pytest.raises(StartupError, match=r"model\.safetensors cannot be read: File name too long"):
        fingerprint(weights.parent, "float32", None)


def test_dummy_weights_differ_by_seed(tiny_model):
    assert len({fingerprint(tiny_model, "float32", seed) for seed in (None, 0, 1)}) == 3


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("chat_template.jinja", "chat_template"),
        ("tokenizer_config.json", "chat_template"),
        ("additional_chat_templates/tool_use.jinja", "chat_template"),
        ("generation_config.json", "generation_config"),
    ],
)
def test_a_template_or_generation_config_that_is_changed_or_missing_is_named(tiny_model, tmp_path, name, field):
    path = shutil.copytree(tiny_model, tmp_path / "copy") / name
    path.parent.mkdir(exist_ok=True)
    found = []
    for text in "one", "another":
        path.write_text(text)
        found.append(fingerprint(tmp_path / "copy", "float32", None))
    path.unlink()
    found.append(fingerprint(tmp_path / "copy", "float32", None))
    assert [first.differences(second) for first, second in combinations(found, 2)] == [[field]] * 3


@pytest.fixture
def factory(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "copy")
    spec, stamps = ModelSpec.read(folder), Stamps.of(folder, reads_weights=True)
    settings, plan, _ = plan_host(asked := Settings(dtype="float32"), spec, machine=inspect_machine(asked))
    terms = JoinConfig({}, fingerprint(folder, "float32", None), False, None, None)
    return MemberFactory(settings, folder, spec, plan, Registry(Etcd(()), "baton"), Network(), terms, {}, stamps=stamps)


async def new_node(factory, rank=0, size=1):
    return factory.build_rank("decode", factory.plan.place("decode", ()), 0, None, Shard(rank, size))


def test_after_a_template_is_edited_a_new_controller_does_not_pair_but_a_new_node_does(factory):
    async def differences():
        port, admin_port = free_ports(2)
        own = replace(factory, settings=factory.settings.model_copy(update={"port": port, "admin_port": admin_port}))
        members = own.build_controller(0, 0, [], None, Shard()).controller.identity, (await new_node(own))._identity
        return [factory.join_config.fingerprint.differences(member.fingerprint) for member in members]

    assert asyncio.run(differences()) == [[], []]
    (factory.folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert asyncio.run(differences()) == [["chat_template"], []]


def test_a_new_node_hashes_the_weights_only_if_their_files_were_touched(factory, monkeypatch):
    hashed, digest, weights = [], _fingerprint._file_digest, factory.folder / "model.safetensors"
    monkeypatch.setattr(_fingerprint, "_file_digest", lambda path: hashed.append(path) or digest(path))
    for times in 0, 1:
        assert asyncio.run(new_node(factory))._identity.fingerprint == factory.join_config.fingerprint
        assert hashed.count(weights) == times
        os.utime(weights, (0, 0))
    with pytest.raises(StartupError, match=r"model\.safetensors changed while the model was loading"):
        factory.stamps.check()


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(("name", "field"), [("model.safetensors", "weights"), ("config.json", "config")])
def test_no_rank_starts_on_other_weights_than_its_hosts(factory, rank, name, field):
    with (factory.folder / name).open("a") as file:
        file.write(" ")
    with pytest.raises(StartupError, match=f"has changed since this host started, in: {field}\\. Put the files back"):
        asyncio.run(new_node(factory, rank, 2))
