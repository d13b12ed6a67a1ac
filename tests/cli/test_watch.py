"""What `baton launch --watch` makes of each change to its file. A script stands in for ssh and for the hosts."""

import asyncio
import json
import sys

import pytest

from baton.cli import _launch
from baton.cli._hosts_file import read_hosts_file
from baton.launch._join_config import VERSION
from baton.launch.ssh import CHANGING, READY
from baton.launch.ssh._fleet import Fleet
from tests.client import until

# It takes its turn at once. A host named "bad" cannot start, nor can a head with the seed 13.
SSH = f"""#!{sys.executable} -S
import os, sys
host, command = sys.argv[-2:]
def note(what):
    with open(os.path.dirname(sys.argv[0]) + "/events", "a") as events:
        events.write(host + " " + what + "\\n")
if '"check_only":true' in sys.stdin.readline():
    sys.exit(print("baton, version", "9.0" if "/next/baton" in command else "{VERSION}"))
if host == "bad" or "--seed=13" in command:
    sys.exit("Error: It does not fit.")
note(" ".join(["starts", *(word for word in command.split() if word.startswith(("--seed", "--decode=2", "/next")))]))
print({READY!r}, flush=True)
said = next(filter(str.strip, iter(lambda: sys.stdin.read(1) or "s", None)))
note("changes" if said == "!" else "stops")
print({CHANGING!r} * (said == "!"))
"""


class Cluster:
    def __init__(self, folder):
        self.fleet, self.path, self._events = Fleet(30), folder / "hosts.yaml", folder / "events"

    def write(self, *hosts, ssh=None, **settings):
        entries = [{"address": name, "decode": 1} if isinstance(name, str) else name for name in hosts]
        self.path.write_text(json.dumps({"version": 1, "ssh": ssh or {}, "settings": settings, "hosts": entries}))
        return _launch.host_plans(read_hosts_file(self.path, {}), "token")

    async def after(self, *hosts, **settings):
        """What a change brings about."""
        self._events.write_text("")
        await self.fleet.change(self.write(*hosts, **settings))
        await asyncio.gather(*(host.outcome for host in self.fleet.hosts))
        return self._events.read_text().splitlines()


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    running = Cluster(tmp_path)
    await running.fleet.start(running.write("a", "b"))
    yield running
    await running.fleet.stop(asyncio.Queue())


async def test_only_the_hosts_whose_commands_change_are_started_again(cluster):
    assert await cluster.after("a", "b") == []
    assert await cluster.after("a", {"address": "b", "decode": 2}) == ["b changes", "b starts --decode=2"]
    assert await cluster.after("a", {"address": "b", "decode": 2}, seed=1) == ["a changes", "a starts --seed=1"]


async def test_hosts_are_added_before_any_is_removed_and_the_head_changes_before_the_rest(cluster):
    assert await cluster.after("a", "c", seed=1) == ["c starts", "b stops", "a changes", "a starts --seed=1"]
    events = await cluster.after("a", "c", ssh={"command": "/next/baton"})
    assert events == ["a changes", "a starts /next/baton", "c changes", "c starts /next/baton"]


async def test_a_head_that_cannot_start_goes_back_and_no_other_host_changes(cluster, caplog):
    assert await cluster.after("a", {"address": "b", "decode": 2}, seed=13) == ["a changes", "a starts"]
    assert "a: It does not fit.\nThe head starts again as it was." in caplog.text


async def test_a_new_host_that_cannot_start_leaves_the_cluster_as_it_was(cluster, caplog):
    assert await cluster.after("a", "bad", seed=1) == []
    assert ([host.name for host in cluster.fleet.hosts], "bad: It does not fit." in caplog.text) == (["a", "b"], True)


async def test_a_file_that_is_wrong_missing_or_moves_the_head_is_passed_over(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(_launch, "_WATCH_S", 0.01)
    cluster = Cluster(tmp_path)
    cluster.write("a", "b")
    changes = _launch.changed_plans(cluster.path, read_hosts_file(cluster.path, {}), "token")
    await anext(changes)  # The file may have been saved while the cluster started.
    waiting = asyncio.create_task(anext(changes))
    for fault, words in (
        (lambda: cluster.path.write_text("version: 1\nhosts: ["), "line 2"),
        (cluster.path.unlink, "No such file"),
        (lambda: cluster.write("b", "a"), "a change of the first host's address"),
        (lambda: cluster.write("a", "b", admin_port=9001), "a change of the head's admin-port"),
    ):
        fault()
        await until(lambda words=words: words in caplog.text, words)
    plans = cluster.write("a", "b", seed=1)
    assert await waiting == plans
