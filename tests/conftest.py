import json
import os
import shlex
import shutil
from functools import partial
from typing import NamedTuple

import pytest
from click.testing import CliRunner

import tests.gpu.target  # noqa: F401 - Before anything imports Triton.
from baton.core import BatonError
from baton.launch.etcd import PrivateEtcd
from tests.certificates import Authority
from tests.rig import Rig
from tests.tokenizer import VOCAB_SIZE, save_tokenizer

_CHROMIUM_FLAGS = (
    "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
)


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.checkpoints import tiny_checkpoint

    return save_tokenizer(tiny_checkpoint(tmp_path_factory.mktemp("tiny"), vocab_size=VOCAB_SIZE))


def _running_etcd(folder):
    server = PrivateEtcd(folder)
    server.start()
    yield server
    server.stop()


@pytest.fixture(scope="session")
def etcd(tmp_path_factory):
    """Shared: use a cluster name of your own, and do not disturb it."""
    yield from _running_etcd(tmp_path_factory.mktemp("etcd"))


@pytest.fixture
def own_etcd(tmp_path):
    yield from _running_etcd(tmp_path)


@pytest.fixture
def make_rig(etcd, tokenizer_folder):
    return partial(Rig, etcd, tokenizer_folder)


@pytest.fixture
async def rig(make_rig):
    async with make_rig() as running:
        yield running


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path / "authority")


@pytest.fixture
def make_https_rig(make_rig, authority):
    return lambda **settings: make_rig(**authority.for_https(), **settings).over_https(authority.trust)


@pytest.fixture(scope="module")
def driver():
    from selenium import webdriver

    chromium, chromedriver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and chromedriver):
        pytest.skip("chromium and chromedriver are not both on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in [*_CHROMIUM_FLAGS.split(), "disable-sync", *["no-sandbox"] * (os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SE_OFFLINE", "true")
        patch.setenv("SE_AVOID_STATS", "true")
        with webdriver.Chrome(options, webdriver.ChromeService(chromedriver)) as running:
            yield running


class Outcome(NamedTuple):
    result: dict | None
    printed: str
    error: str | None


@pytest.fixture
def invoke(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)

    def invoke_with(command, flags, file=None):
        """`file` is the text of a data set."""
        saved = tmp_path / "result.json"
        saved.unlink(missing_ok=True)
        if file is not None:
            (tmp_path / "data").write_text(file)
            flags += " --dataset-path data"
        outcome = CliRunner().invoke(command, ["--result-filename", saved.name, *shlex.split(flags)])
        if outcome.exception and not isinstance(outcome.exception, BatonError | SystemExit):
            raise outcome.exception
        result = json.loads(saved.read_text()) if saved.exists() else None
        return Outcome(result, outcome.output, str(outcome.exception) if outcome.exception else None)

    return invoke_with


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    """Keeps the folders that stand for models out of the user's cache."""
    monkeypatch.setattr("baton.launch._derived.cache_folder", lambda: tmp_path / "baton-cache")
