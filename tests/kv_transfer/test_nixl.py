"""The NIXL transport. UCX chooses its own network devices, so every test runs on a network of its own."""

import asyncio
import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from tests.checkpoints import assert_same_tokens
from tests.namespaces import own_network
from tests.rig import prompt
from tests.up import BATON, Up

pytestmark = pytest.mark.skipif(not find_spec("nixl"), reason="the nixl extra is not installed")


@pytest.mark.parametrize(
    "path",
    [
        "tests/kv_transfer/nixl_faults.py",
        pytest.param("tests/node/test_moves.py", marks=pytest.mark.slow),
        pytest.param("tests/node/test_ranks.py", marks=pytest.mark.slow),
        pytest.param("tests/node/test_states.py", marks=pytest.mark.slow),
        pytest.param("tests/node/test_failures.py", marks=pytest.mark.slow),
    ],
)
def test_the_hand_offs_fault_tests_pass_over_nixl(path):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not soak", path]
    with own_network():
        ended = subprocess.run(
            command, cwd=Path(__file__).parents[2], env=os.environ | {"TEST_KV_TRANSPORT": "nixl"}, capture_output=True
        )
    assert ended.returncode == 0, ended.stdout.decode()


@pytest.mark.slow
def test_a_real_cluster_gives_the_same_tokens_over_nixl_and_listens_only_on_loopback(tiny_model):
    async def check(up):
        for length in 20, 150:
            assert_same_tokens(tiny_model, prompt(length), await up.tokens(prompt(length), 8))
        # From a process of its own, since this one's gRPC may have threads that stayed on the usual network.
        command = [BATON, "admin", "--address", up.admin_address, "status", "--json"]
        nodes = json.loads(subprocess.check_output(command))["nodes"]
        assert any(node["kv_bytes_received"] for node in nodes)
        assert {node["kv_transport"] for node in nodes} == {"nixl"}
        sockets = [
            each for node in nodes for pid in node["rank_pids"] for each in psutil.Process(pid).net_connections()
        ]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}

    flags = ["--dtype", "float32", "--kv-transport", "nixl", "--local-prefill", "never"]
    unequal = ["--prefill-set", "block-size=8", "--decode-set", "tensor-parallel-size=2"]
    with own_network():
        for line in (
            "link add bait type veth peer name end",
            "addr add 10.77.0.1/24 dev bait",
            "link set bait up",
            "link set end up",
        ):
            subprocess.run(["ip", *line.split()], check=True)
        with Up(tiny_model, *flags, *unequal) as up:
            asyncio.run(check(up))
