"""A host's log, disk and Ray fail it. The tests share one cluster, and the last one stops it."""

import asyncio
import os
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.client import until
from tests.rig import prompt
from tests.up import BATON, Up

pytestmark = pytest.mark.slow

# It has a temporary folder of its own, and its output goes through a `cat`, which can be stopped.
WRAPPER = 'mount -t tmpfs -o size=200m none /mnt && export TMPDIR=/mnt && exec "$@" > >(trap "" INT; exec cat) 2>&1'
READY = "Baton is ready"


@pytest.fixture(scope="module")
def up(tiny_model):
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
        pytest.skip("a mount namespace cannot be made")
    command = "unshare", "-rm", "bash", "-c", WRAPPER, "bash", BATON
    with Up(tiny_model, "--prefill", 0, "--num-blocks", 128, command=command) as running:
        running.temporary = Path(f"/proc/{running.process.pid}/root/mnt")
        running.expected = asyncio.run(running.tokens(prompt(20)))
        yield running


async def serves(up):
    return await up.tokens(prompt(20)) == up.expected


async def kill_node(up):
    os.kill(pid := (await up.nodes())["decode-0"]["pid"], signal.SIGKILL)
    return pid


async def starts_afresh(up, fault, cause):
    """Whether, after `fault`, the same command says why, and serves again with none of its old processes."""
    starts, old = up.output.count(READY), set(up.descendants()) - {up.find("cat")}
    await fault()
    up.wait_for(READY, starts + 1)
    assert cause in up.output.split(READY)[-2]
    assert not old & set(up.survivors())
    return await serves(up)


async def test_a_node_is_replaced_and_requests_are_served_while_no_one_reads_the_log(up):
    names = [f"{number:x>128}" for number in range(600)]  # Their refusals are more than a pipe holds.
    (reader := up.find("cat")).suspend()
    try:
        for name in names:
            await up.call("POST", "/v1/completions", json={"prompt": []}, headers={"X-Request-Id": name})
        await kill_node(up)
        assert await serves(up)
    finally:
        reader.resume()
    up.wait_for("Restarting decode-0")
    assert up.output.count("x" * 120) == len(names)


async def test_with_a_full_temporary_folder_restarts_back_off_status_says_why_and_room_ends_the_wait(up):
    async def says_why():
        """Status can know the cause only if etcd lived to hear it. Otherwise it names etcd."""
        problem = (await up.nodes()).get("decode-0", {}).get("problem", "")
        return cause in problem or (await up.admin("Status"))["etcd_problems"]

    cause, filler = "the temporary folder /mnt is full. After", up.temporary / "filler"
    filler.mkdir()
    # etcd may die of it too. Its data is then deleted and its log emptied, and neither may make room for a node.
    (log,) = up.temporary.glob("baton-*/etcd.log")
    os.truncate(log, 0)
    for path in filter(Path.is_file, log.with_name("etcd").rglob("*")):
        (filler / path.name).hardlink_to(path)
    try:
        with pytest.raises(OSError, match="No space"):
            (filler / "zeros").write_bytes(bytes(200 << 20))
        await kill_node(up)
        up.wait_for(cause)
        await until(says_why)
    finally:
        shutil.rmtree(filler)
    await up.node_where("decode-0", lambda node: node["state"] == "ready")
    assert await serves(up)
    assert "afresh" not in up.output


# By default, Ray ends every worker a minute after it has lost the raylet or the head.
@pytest.mark.parametrize(
    ("name", "how", "cause", "lasts_s"),
    [
        ("raylet", signal.SIGSTOP, "Ray's raylet is frozen", 0),
        pytest.param("raylet", signal.SIGSTOP, "Ray's raylet is frozen", 90, marks=pytest.mark.soak),
        pytest.param("gcs_server", signal.SIGSTOP, "Ray's head is frozen", 90, marks=pytest.mark.soak),
        pytest.param("gcs_server", signal.SIGKILL, "Ray's head is down", 90, marks=pytest.mark.soak),
    ],
)
async def test_members_outlast_a_sick_ray_and_the_host_starts_afresh_once_one_is_lost(up, name, how, cause, lasts_s):
    said, pid = up.output.count(f"{cause}. Serving goes on"), (await up.nodes())["decode-0"]["pid"]
    up.find(name).send_signal(how)
    up.wait_for(f"{cause}. Serving goes on", said + 1)
    await asyncio.sleep(lasts_s)
    assert await serves(up)
    assert (await up.nodes())["decode-0"]["pid"] == pid
    assert await starts_afresh(up, lambda: kill_node(up), f"{cause}, so decode-0 cannot be started")


async def test_a_host_whose_temporary_folder_was_cleaned_out_starts_afresh_once_a_node_is_lost(up):
    async def clean_out():
        for folder in up.temporary.glob("baton-*"):
            shutil.rmtree(folder)
        await kill_node(up)

    assert await starts_afresh(up, clean_out, "temporary files have been deleted")


async def test_members_are_forked_and_when_the_fork_server_dies_they_go_on_and_are_still_replaced(up):
    starts, pid = up.output.count(READY), (await up.nodes())["decode-0"]["pid"]
    forks = psutil.Process(pid).parent()
    assert "baton.launch._fork_server" in forks.cmdline()
    forks.kill()
    await asyncio.sleep(2)  # Ray's workers look for their raylet every second.
    assert await serves(up)
    assert await kill_node(up) == pid
    assert await serves(up)
    assert up.output.count(READY) == starts


# A shell stands in for each agent.
@pytest.mark.parametrize("name", ["sh", pytest.param("raylet", marks=pytest.mark.soak)])
async def test_a_host_starts_afresh_when_the_raylet_or_one_of_its_agents_dies(up, name):
    async def kill():
        up.find(name).kill()

    assert await starts_afresh(up, kill, "Ray's raylet has died, or one of its agents")


async def test_ctrl_c_drains_and_ends_a_host_with_no_head_of_ray_and_a_frozen_raylet(up):
    said = up.output.count("Ray's head is down")
    up.find("gcs_server").kill()
    up.find("raylet").suspend()
    up.wait_for("Ray's head is down", said + 1)
    reply = await up.streamed(prompt(20), 500, ignore_eos=True, after={1: up.interrupt})
    assert (reply["usage"]["completion_tokens"], up.wait()) == (500, 0)
    await until(lambda: not up.survivors())
