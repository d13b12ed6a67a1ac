import asyncio

import pytest

from baton.cluster._membership import Registry
from baton.core._errors import StartupError
from baton.launch import _etcd
from baton.launch._actors import Liveness
from baton.launch._reconciler import next_restart


def test_an_etcd_on_the_path_comes_first(tmp_path, monkeypatch):
    (own := tmp_path / "etcd").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert _etcd.find_etcd() == own


def test_when_etcd_cannot_be_fetched_the_message_says_how_to_install_it(tmp_path, monkeypatch):
    async def offline(scratch):
        raise OSError("no route")

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(_etcd, "_fetch", offline)
    with pytest.raises(StartupError, match=r"no route.*apt install etcd-server.*brew install etcd"):
        _etcd.find_etcd()


@pytest.mark.parametrize("address", ["https://127.0.0.1:1", "127.0.0.1:port", ":1", "127.0.0.1:1,127.0.0.1:2"])
def test_a_malformed_etcd_address_is_refused(address):
    with pytest.raises(StartupError, match="Write it as HOST:PORT"):
        _etcd.existing_etcd(address, "baton")


def test_two_clusters_share_an_etcd_only_under_different_names(etcd, monkeypatch):
    async def occupy():
        async with Registry("127.0.0.1", etcd.port, "taken").connect() as client:
            await client.put(b"taken/nodes/decode-0", b"")

    asyncio.run(occupy())
    monkeypatch.setattr(_etcd, "LEASE_TTL_S", 0)
    assert _etcd.existing_etcd(f"http://127.0.0.1:{etcd.port}", "take").port == etcd.port
    with pytest.raises(StartupError, match="Choose another --cluster-name"):
        _etcd.existing_etcd(f"127.0.0.1:{etcd.port}", "taken")


def test_restarts_back_off_up_to_a_minute_and_a_steady_run_or_a_drain_waits_for_nothing():
    crashed, restart, delays = Liveness("failed", 1, "it died"), None, []
    for _ in range(9):
        restart = next_restart(restart, crashed, ran_s=5)
        delays.append(restart.delay_s)
    assert delays == [0, 1, 2, 4, 8, 16, 32, 60, 60]
    assert next_restart(restart, crashed, ran_s=61).delay_s == 0
    assert next_restart(restart, Liveness("drained", 1), ran_s=5).delay_s == 0
