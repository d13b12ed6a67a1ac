"""What an operator's switch does to the hosts' records."""

import msgspec
import pytest

from baton.core import BatonError
from baton.protocol import HostRecord, NodeRecord
from controller.admin._spread import spread
from controller.admin._switching import with_switch
from tests.records import FINGERPRINT


def host(name="a", prefill=1, decode=2, **fields):
    return HostRecord(id=name, address="", prefill=prefill, decode=decode, devices=8, max_nodes=8, **fields)


def node(index):
    unused = {"address": "", "pid": 1, "kernel": "", "block_size": 1, "num_blocks": 1, "fingerprint": FINGERPRINT}
    return NodeRecord(role="decode", index=index, incarnation=f"i{index}", state="ready", **unused)


def test_a_switch_names_its_node_and_changes_its_hosts_counts_once():
    hosts = [host(switching=("long gone",)), host("b")]
    for _ in range(2):
        hosts = with_switch(node(0), "a", [node(0), node(1)], 7, hosts)
        assert hosts == [host(prefill=2, decode=1, switching=("i0",), scaled_at_s=7), host("b")]


@pytest.mark.parametrize(
    ("hosts", "reason"),
    [
        ([host(decode=1)], "the last decode node"),
        ([host(sizes=(1, 2))], "--tensor-parallel-size of 1, and decode nodes of 2"),
        ([host(widths=(0, 1))], "too little memory for a prefill node"),
        ([host(decode=1), host("b")], "still giving up decode nodes"),
        ([host("b")], "no record in etcd"),
    ],
)
def test_a_switch_is_refused_with_its_reason(hosts, reason):
    with pytest.raises(BatonError, match=reason):
        with_switch(node(0), "a", [node(0), node(1)], 7, hosts)


def test_a_change_of_ratio_stays_on_one_host_if_that_can_switch():
    hosts = [host(prefill=0, decode=3), host("b", prefill=1, decode=0)]
    wanted = {"prefill": 2, "decode": 2}
    assert [(each.prefill, each.decode) for each in spread(hosts, wanted)] == [(1, 2), (1, 0)]
    hosts[0] = msgspec.structs.replace(hosts[0], sizes=(2, 1))
    assert [(each.prefill, each.decode) for each in spread(hosts, wanted)] == [(0, 2), (2, 0)]
