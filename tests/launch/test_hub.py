"""Downloads, against a hub on loopback."""

import asyncio
import json
import os
import shutil
import signal
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http
from safetensors.numpy import save

from baton.core import StartupError
from baton.launch._adapters import check_adapters
from baton.launch._download import find_model
from baton.launch.ssh import READY
from baton.models import ADAPTER_FILES, ModelSpec
from baton.settings import Settings
from tests.adapters import tiny_adapter
from tests.launch.hub import MODEL, Hub
from tests.up import Command, Up


@pytest.fixture
def files(tiny_model):
    return {path.name: path.read_bytes() for path in tiny_model.iterdir()}


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def hub(files, cache, monkeypatch):
    """This process and its children know no other hub, no proxy and no token."""
    with Hub() as hub:
        hub.push(files)
        for name in [name for name in os.environ if name.startswith("HF_") or name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in {"ENDPOINT": hub.url, "HOME": cache, "HUB_CACHE": cache}.items():
            monkeypatch.setenv(f"HF_{name}", str(value))
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for module in file_download, _http:  # They pause between retries.
            monkeypatch.setattr(module, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))
        huggingface_hub.close_session()
        yield hub
        huggingface_hub.close_session()


def fetch(revision=None, **options):
    return find_model(MODEL, revision, **{"needs_weights": True} | options)[0]


def refusal(revision=None):
    with pytest.raises(StartupError) as caught:
        fetch(revision)
    assert "spelling" not in str(caught.value)
    return str(caught.value)


def retrained(files):
    weights = files["model.safetensors"]
    return files | {"model.safetensors": weights[:-4] + bytes(4)}


@pytest.mark.slow
def test_a_head_with_no_nodes_fetches_no_weights_and_its_hosts_must_agree_on_those_of_its_commit(
    hub, files, cache, tmp_path
):
    fetch()
    heads, hub.fetched = hub.push(retrained(files)), []
    flags = "--node-address=127.0.0.1", "--prefill=0", "--decode=0"
    with Up(MODEL, *flags, verb="head", ready="baton join", variables={"HF_HUB_CACHE": str(tmp_path / "new")}) as head:
        assert "model.safetensors" not in hub.fetched
        hub.push(files)
        with Command("join", head.admin_address, "--decode=1", ready=READY):
            assert len(asyncio.run(head.tokens("Hello", 4))) == 4
            damaged = shutil.copytree(cache, tmp_path / "damaged")
            next(damaged.glob(f"*/snapshots/{heads}/model.safetensors")).write_bytes(files["model.safetensors"])
            refused = "weights differ from those of the host 127.0.0.1"
            own_cache = {"HF_HUB_CACHE": str(damaged)}
            with Command("join", head.admin_address, "--prefill=1", ready=refused, variables=own_cache) as other:
                assert other.wait() == 1


def test_a_host_that_cannot_fetch_the_heads_commit_says_so_and_offers_the_snapshot_that_it_has(hub, files, caplog):
    older = fetch()
    heads, hub.status = hub.push(files | {"README.md": b"New"}), 503
    assert fetch(commit=heads) == older
    assert "503" in caplog.text
    with pytest.raises(StartupError, match="503"):  # As when the head has no weights to compare them with.
        fetch(heads, commit=heads)


def test_all_files_are_of_one_commit_though_main_moves_during_the_download(hub, files):
    hub.after_fetch = lambda name: name == "config.json" and hub.push(retrained(files))
    assert (fetch() / "model.safetensors").read_bytes() == files["model.safetensors"]


def test_the_shards_that_the_index_names_are_fetched_and_no_others(hub, files):
    shards = {"weights-1.safetensors": files.pop("model.safetensors"), "more/part[2].safetensors": save({})}
    index = json.dumps({"weight_map": dict(zip("ab", shards, strict=True))}).encode()
    hub.push(files | shards | {"model.safetensors.index.json": index, "model.fp32.safetensors": b"3"})
    folder = fetch()
    assert {name for name in hub.fetched if name.endswith(".safetensors")} == set(shards)
    hub.status = 503
    assert fetch() == folder


def test_further_chat_templates_are_fetched(hub, files):
    hub.push(files | {"additional_chat_templates/tool_use.jinja": b"Tools"})
    assert (fetch(needs_weights=False) / "additional_chat_templates/tool_use.jinja").read_text() == "Tools"


def test_a_model_with_no_safetensors_is_refused_by_the_files_name(hub, files):
    del files["model.safetensors"]
    assert "has no model.safetensors" in refusal()


def test_an_unknown_name_or_revision_is_refused_as_such(hub):
    with pytest.raises(StartupError, match=r"neither a folder nor on the Hugging Face hub.*spelling"):
        find_model("acme/smal", None, needs_weights=True)
    assert "has no revision 'v2'" in refusal("v2")


@pytest.mark.parametrize(("status", "cause"), [(503, "503 Service Unavailable. Try again"), (403, "403 Forbidden")])
def test_a_hub_that_refuses_is_quoted(hub, status, cause):
    hub.status = status
    assert cause in refusal()


def test_a_hub_that_refuses_is_quoted_where_the_cache_has_all_but_the_weights(hub, cache):
    fetch(needs_weights=False)
    for listing in cache.glob("*/trees"):  # Older releases of the hub's library keep none.
        shutil.rmtree(listing)
    hub.status = 403
    assert "403 Forbidden" in refusal()


def test_a_proxy_that_refuses_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", hub.url.replace("http", "https"))
    monkeypatch.setenv("HTTPS_PROXY", hub.url)
    hub.status = 403
    assert "proxy refused the connection (403 Forbidden)" in refusal()


def test_a_cut_download_is_named_and_the_next_start_completes_it(hub, files, cache):
    hub.weights = "cut"
    assert "closed connection" in refusal()
    assert list(cache.rglob("*.incomplete")) == []
    hub.weights = "sent"
    assert (fetch() / "model.safetensors").read_bytes() == files["model.safetensors"]


def test_a_cache_that_cannot_be_written_is_named(hub, cache):
    cache.touch()  # Permissions would not stop root.
    assert f"the cache {cache} cannot be used (Not a directory)" in refusal()


def test_a_revision_that_is_not_cached_is_named_when_offline(hub, monkeypatch):
    folder = fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == folder
    message = refusal("v2")
    assert "revision 'v2'" in message
    assert "HF_HUB_OFFLINE" in message


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_one_signal_stops_a_download_and_leaves_only_the_partial_files_of_others(hub, files, cache, number):
    shards = {f"{index}.safetensors": bytes([index]) * 100 for index in range(20)}  # More than are fetched at once.
    del files["model.safetensors"]
    index = json.dumps({"weight_map": {name: name for name in shards}}).encode()
    hub.push(files | shards | {"model.safetensors.index.json": index})
    hub.weights = "stalled"
    others = cache / "models--acme--small/blobs/abc.01234567.incomplete"
    others.parent.mkdir(parents=True)
    others.touch()
    up = Up(MODEL, variables={"HF_HUB_DOWNLOAD_TIMEOUT": "60"})
    try:
        while len(shards.keys() & hub.fetched) < 8:  # Every thread of the library has stalled.
            assert up.process.poll() is None, up.output
            time.sleep(0.05)
        up.interrupt(number)
        assert up.process.wait(20) == 130
    finally:
        up.process.kill()
    assert "Traceback" not in up.output
    assert list(cache.rglob("*.incomplete")) == [others]


def test_a_download_removes_what_a_killed_one_left_long_ago(hub, cache):
    left = cache / "models--acme--small/blobs/abc.01234567.incomplete"
    left.parent.mkdir(parents=True)
    left.touch()
    os.utime(left, (0, 0))
    fetch()
    assert not left.exists()


def test_a_tensor_that_baton_would_not_read_is_refused_before_any_shard_is_fetched(hub, files):
    index = {"weight_map": {"model.layers.0.self_attn.sinks": "shard.safetensors"}}
    files["shard.safetensors"] = files.pop("model.safetensors")
    hub.push(files | {"model.safetensors.index.json": json.dumps(index).encode()})
    assert "holds the tensor model.layers.0.self_attn.sinks" in refusal()
    assert "shard.safetensors" not in hub.fetched


def test_of_an_adapter_only_its_two_files_are_fetched(hub, tiny_model, tmp_path):
    adapter = tiny_adapter(tmp_path / "adapter", tiny_model, target_modules=["q_proj"])
    hub.push({path.name: path.read_bytes() for path in adapter.iterdir()} | {"optimizer.pt": b"large"})
    check_adapters(Settings(enable_lora=True, lora_modules=f"a={MODEL}"), spec := ModelSpec.read(tiny_model))
    assert sorted(hub.fetched) == list(ADAPTER_FILES)
    with pytest.raises(StartupError, match=r"The adapter a .* neither a folder nor on the Hugging Face hub"):
        check_adapters(Settings(enable_lora=True, lora_modules="a=acme/absent"), spec)
