"""The controller that runs the planner, with a real etcd and a host that is only a record."""

import asyncio
import logging

import pytest

from baton.cluster import free_ports
from baton.protocol import HostRecord, PlannerRecord
from controller.admin import _leader
from tests.client import Api, until
from tests.controller.test_admin import command

HOST = HostRecord(id="host", address="127.0.0.1", prefill=1, decode=1, devices=8, max_nodes=4)


@pytest.fixture(autouse=True)
def _quickly(monkeypatch):
    monkeypatch.setattr(_leader, "PLAN_EVERY_S", 0.05)


async def add_host(rig):
    async with rig.registry.etcd.connect() as client:
        await client.put(*rig.registry.encode(HOST))


async def status_where(api, condition):
    async def look():
        status = await api.admin("Status")
        return status["planner"] and condition(status["planner"], status["hosts"]) and status

    return await until(look)


def total(hosts):
    return sum(host["prefill"] + host["decode"] for host in hosts)


async def wanted(api):
    async with api.open("GET", "/metrics") as reply:
        return [float(line.split()[-1]) for line in (await reply.text()).split("\n") if line.startswith("baton_wanted")]


async def test_one_controller_leads_all_show_its_decisions_and_another_takes_over(make_rig, caplog):
    caplog.set_level(logging.INFO)
    async with make_rig(autoscale="3:4") as rig:
        await add_host(rig)
        await status_where(rig, lambda planner, hosts: planner["decisions"] and total(hosts) == 3)
        port, admin_port = free_ports(2)
        second = rig.make_server(1, rig.settings.model_copy(update={"port": port, "admin_port": admin_port}))
        await second.start()
        other = Api(port, admin_port)
        first = (await status_where(other, lambda planner, _: planner["leader"] == "controller-0"))["planner"]
        reason = "Growing from 1 prefill + 1 decode to 1 prefill + 2 decode, since --autoscale asks for 3"
        assert [each["reason"][: len(reason)] for each in first["decisions"]] == [reason]
        assert reason in await command(other, "status")
        assert caplog.text.count(reason) == 1
        assert await wanted(other) == await wanted(rig) == [1, 2]
        await rig.server.stop()
        rig.server = second
        after = (await status_where(other, lambda planner, _: planner["leader"] == "controller-1"))["planner"]
        assert after["decisions"] == first["decisions"]


async def test_an_operators_counts_hold_and_the_decision_that_ends_them_says_so(make_rig, monkeypatch):
    async with make_rig(autoscale="4:4") as rig:
        await add_host(rig)
        await status_where(rig, lambda _, hosts: total(hosts) == 4)
        assert "leaves these counts for 10 minutes" in await command(rig, "scale", "--prefill=1", "--decode=1")
        await status_where(rig, lambda planner, _: "An operator has set the counts" in str(planner["notes"]))
        await asyncio.sleep(5 * _leader.PLAN_EVERY_S)
        assert total((await rig.admin("Status"))["hosts"]) == 2
        monkeypatch.setattr(_leader, "OPERATORS_HOLD_S", 0)
        status = await status_where(rig, lambda planner, hosts: len(planner["decisions"]) == 2 and total(hosts) == 4)
        assert "This replaces the counts that an operator set" in status["planner"]["decisions"][-1]["reason"]


@pytest.mark.parametrize(("autoscaler", "nodes"), [("external", 2), ("baton", 4)])
async def test_the_metric_has_what_is_wanted_whether_or_not_the_hosts_are_given_it(make_rig, autoscaler, nodes):
    async with make_rig(autoscale="6:8", autoscaler=autoscaler) as rig:
        await add_host(rig)
        status = await status_where(rig, lambda planner, hosts: planner["wanted_decode"] == 4 and total(hosts) == nodes)
        assert await wanted(rig) == [2, 4]
        assert ("no room" in str(status["planner"]["notes"])) == (autoscaler == "baton")


async def test_a_controller_with_no_planner_shows_nothing_of_one_that_is_being_rolled_away(make_rig):
    async with make_rig() as rig:
        async with rig.registry.etcd.connect() as client:
            await client.put(*rig.registry.encode(PlannerRecord(leader="controller-1", prefill=1, decode=3)))
        await add_host(rig)
        await until(lambda: rig.server.controller.hosts)
        assert not (await rig.admin("Status")).get("planner")
        assert await wanted(rig) == []
