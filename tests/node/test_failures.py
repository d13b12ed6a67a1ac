"""Node processes and links fail, and the client notices only a pause."""

import asyncio
import signal
from types import SimpleNamespace

import msgspec
import pytest

from baton.cluster import LEASE_TTL_S
from baton.core import AttemptId
from baton.protocol import transfer_pb2 as pb
from kv_transfer.link import Sender, _wire
from tests.client import answer, until
from tests.records import FINGERPRINT, count_members
from tests.rig import prompt


async def in_mid_transfer(rig, name="prefill-0", length=200):
    """Start a request, and return its task once some of its KV has been sent."""
    dials = rig.dials[name]
    dials.frame_s.value, before = 0.01, dials.frames_sent.value
    client = asyncio.create_task(rig.matches_reference(prompt(length, before), 8))
    await until(lambda: dials.frames_sent.value > before + 2)
    return client


async def test_a_node_with_other_weights_gets_no_request_and_status_says_why(rig):
    rig.start_node("prefill-1", fingerprint=msgspec.structs.replace(FINGERPRINT, weights="tuned"))
    odd = await rig.node_where("prefill-1", lambda node: node["kernel"])
    assert (odd["state"], odd["problem"].rpartition(": ")[2]) == ("starting", "weights")
    for name in range(4):
        await rig.matches_reference(prompt(9, name), 3)
    assert rig.dials["prefill-1"].steps.value == 0


async def test_a_corrupt_frame_fails_only_its_own_transfer(rig):
    rig.dials["prefill-0"].frames_to_corrupt.value = 1
    await rig.matches_reference(prompt(20, 0), 5)
    await rig.matches_reference(prompt(20, 1), 5)
    await rig.until_idle()
    assert (await rig.nodes())["prefill-0"]["requests_served"] == 3  # The first was retried.


@pytest.mark.parametrize("spare", [True, False])
async def test_a_request_outlives_a_prefill_node_that_dies_after_the_grant(make_rig, spare):
    async with make_rig(prefill=1 + spare) as rig:
        rig.dials["prefill-0"].hold_steps.value = True
        client = asyncio.create_task(rig.matches_reference(prompt(40), 8, data_parallel_rank=0))
        await rig.node_where("decode", lambda node: node["blocks_held"])
        rig.kill("prefill-0")
        await client
        await rig.until_idle()
        assert bool((await rig.nodes())["decode-0"]["kv_bytes_received"]) == spare


async def test_no_block_leaks_when_the_client_leaves_and_the_prefill_node_dies_in_mid_transfer(make_rig):
    async with make_rig(decode_set={"num_blocks": 16}) as rig:
        for _ in range(50):
            (await in_mid_transfer(rig)).cancel()
            await rig.restart("prefill-0")
        await rig.until_idle()
        await rig.matches_reference(prompt(250, 99), 7)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
async def test_forks_and_a_held_back_stop_survive_the_loss_of_their_decode_node(make_rig, how):
    async with make_rig(decode=2) as rig:
        request = {"prompt": prompt(30), "max_tokens": 60, "n": 3, "seed": 4, "ignore_eos": True}
        text = (await rig.complete(**request))["choices"][0]["text"]
        request["stop"] = text[2:40]  # It is partly matched when the node fails.
        undisturbed = await rig.complete(**request)
        assert [choice["finish_reason"] for choice in undisturbed["choices"]] == ["stop", "length", "length"]
        for dials in rig.dials.values():
            dials.step_s.value = 0.02

        async def fail():
            rig.signal((await rig.node_where("decode", lambda node: node["running"]))["id"], how)

        assert answer(await rig.streamed(**request, after={30: fail})) == answer(undisturbed)
        await rig.until_idle()


async def test_a_sequence_far_past_its_window_survives_the_loss_of_its_decode_node(make_rig):
    async with make_rig(decode=2, window=9, prefill_chunk_size=16, block_size=4) as rig:
        for dials in rig.dials.values():
            dials.step_s.value = 0.02

        async def fail():
            rig.kill((await rig.node_where("decode", lambda node: node["running"]))["id"])

        await rig.matches_reference(prompt(50), 60, after={25: fail})


async def test_a_prefill_node_that_freezes_in_mid_transfer_loses_its_grant(rig):
    client = await in_mid_transfer(rig)
    rig.signal("prefill-0", signal.SIGSTOP)
    await client
    rig.signal("prefill-0", signal.SIGCONT)
    await rig.node_where("prefill", lambda node: node["state"] == "ready")
    await rig.until_idle()


@pytest.mark.parametrize("role", ["prefill", "decode"])
async def test_a_stream_leaves_a_frozen_node_before_that_is_given_up_and_the_node_may_come_back(make_rig, role, caplog):
    async with make_rig(decode=2) as rig:
        held = rig.dials[name := f"{role}-0"].hold_steps
        held.value = True
        client = asyncio.create_task(rig.matches_reference(prompt(20), 8))
        await until(lambda: rig.dials[name].steps.value)
        rig.signal(name, signal.SIGSTOP)
        await client
        assert f"because {name} has fallen silent" in caplog.text
        assert (await rig.nodes())[name]["state"] == "starting"
        held.value = False
        rig.signal(name, signal.SIGCONT)
        await rig.node_where(name, lambda node: (node["state"], node["problem"]) == ("ready", ""))
        await rig.until_idle()


async def test_a_kv_link_notices_a_frozen_receiver_by_itself(rig):
    node, breaks = rig.server.controller.core.budget.nodes["decode-0"].record, []
    listener = SimpleNamespace(
        answered=lambda *_: breaks.append("refused"), broke=lambda _, reason: breaks.append(reason)
    )
    sender, attempt = (
        Sender(None, None, range(1), listener, rig.network, rig.server.tasks),
        AttemptId("unknown to the node", 1),
    )
    sender.open(attempt, node.address, pb.Ask(controller=attempt.controller, number=1, incarnation=node.incarnation))
    await asyncio.sleep(1)  # The ask is parked.
    rig.signal("decode-0", signal.SIGSTOP)
    assert (await until(lambda: breaks))[0].startswith("UNAVAILABLE")
    sender.close(attempt)


async def test_a_node_restarted_on_its_address_serves_at_once_and_refuses_old_grants(rig):
    await rig.matches_reference(prompt(20), 3)
    old = rig.server.controller.core.budget.nodes["decode-0"].record
    await rig.restart("decode-0", port=await rig.port_of("decode-0"))
    async with rig.network.open_channel(old.address) as channel:
        transfer = channel.stream_stream(f"/{_wire.SERVICE}/{_wire.TRANSFER}", _wire.encode, pb.Answer.FromString)()
        await transfer.write(
            pb.Ask(controller=rig.server.controller.incarnation, number=99, incarnation=old.incarnation)
        )
        assert "another incarnation" in (await transfer.read()).refusal
    await rig.matches_reference(prompt(20, 1), 3)
    await rig.node_where("decode-0", lambda node: node["address"] == old.address and node["kv_bytes_received"])


async def test_after_a_reset_the_request_is_retried_and_the_pair_is_used_again(rig):
    dials = rig.dials["prefill-0"]
    dials.reset_port.value = await rig.port_of("decode-0")
    client = await in_mid_transfer(rig)
    rig.signal("prefill-0", signal.SIGUSR1)
    await client
    await rig.until_idle()
    nodes = await rig.nodes()
    assert nodes["prefill-0"]["requests_served"] == 2
    assert nodes["decode-0"]["kv_bytes_received"] > 200 * 16


async def test_a_long_step_keeps_health_the_lease_and_the_grant(rig):
    rig.dials["prefill-0"].step_s.value = LEASE_TTL_S + 2
    client = asyncio.create_task(rig.matches_reference(prompt(20), 3))
    while not client.done():
        assert await rig.is_healthy()
        assert await count_members(rig.registry) == 3
        await asyncio.wait([client], timeout=0.5)
    await client
    assert (rig.dials["prefill-0"].steps.value, (await rig.nodes())["decode-0"]["kv_bytes_received"]) == (1, 20 * 16)


async def test_a_step_that_hangs_takes_its_node_out_and_the_request_moves_on(make_rig):
    async with make_rig(step_timeout=1) as rig:
        rig.dials["prefill-0"].hold_steps.value = True
        await rig.matches_reference(prompt(20), 3)
        assert await until(lambda: rig.processes["prefill-0"].exitcode) == 1  # Its liveness is "failed".


async def test_a_decode_node_that_gets_sigterm_moves_its_stream_away_and_takes_no_more(make_rig):
    async with make_rig(decode=2) as rig:
        rig.dials["decode-0"].step_s.value = rig.dials["decode-1"].step_s.value = 0.02
        client = asyncio.create_task(rig.matches_reference(prompt(20), 150))
        leaving = (await rig.node_where("decode", lambda node: node["requests_served"]))["id"]
        rig.signal(leaving, signal.SIGTERM)
        await rig.node_where("decode", lambda node: node["sequences_moved_in"])
        await asyncio.gather(*(rig.matches_reference(prompt(20, name), 3) for name in range(1, 5)))
        await client
        await until(lambda: not rig.processes[leaving].is_alive())
        assert rig.processes[leaving].exitcode == 0
        staying = await rig.node_where("decode", lambda node: node["requests_served"] == 4)
        assert staying["prompt_tokens_computed"] == 0


async def test_the_only_decode_node_finishes_its_stream_after_sigterm(rig):
    rig.dials["decode-0"].step_s.value = 0.01
    await rig.matches_reference(prompt(20), 60, after={3: lambda: rig.signal("decode-0", signal.SIGTERM)})
    await until(lambda: not rig.processes["decode-0"].is_alive())
    assert (rig.dials["decode-0"].steps.value, rig.processes["decode-0"].exitcode) == (59, 0)


async def test_a_draining_prefill_node_finishes_its_transfer(rig):
    client = await in_mid_transfer(rig)
    rig.signal("prefill-0", signal.SIGTERM)
    await client
    await until(lambda: not rig.processes["prefill-0"].is_alive())
    assert (await rig.nodes())["decode-0"]["kv_bytes_received"] == 200 * 16


async def test_streams_that_remain_at_the_shutdown_timeout_continue_elsewhere(make_rig):
    async with make_rig(shutdown_timeout=0.3) as rig:
        rig.dials["decode-0"].step_s.value = 0.05

        def replace_the_node():
            rig.start_node("decode-1")
            rig.signal("decode-0", signal.SIGTERM)

        await rig.matches_reference(prompt(20), 400, after={5: replace_the_node})
        assert rig.dials["decode-1"].steps.value > 200


async def test_a_request_waits_for_the_only_decode_node_to_come_back(rig):
    rig.dials["decode-0"].step_s.value = 0.02

    async def die_for_a_while():
        rig.kill("decode-0")
        await rig.node_where("decode", lambda node: node["state"] != "ready")
        assert not await rig.is_healthy()
        assert (await rig.call("GET", "/live"))[0] == 200
        rig.start_node("decode-0")

    await rig.matches_reference(prompt(20), 100, after={10: die_for_a_while})


async def test_a_request_that_kills_every_node_it_meets_fails_after_three_retries(make_rig):
    async with make_rig(prefill=0, decode=5) as rig:
        for dials in rig.dials.values():
            dials.hold_steps.value = True
        client = asyncio.create_task(rig.post(prompt(20)))

        def victim():
            return next(
                (name for name in rig.dials if rig.dials[name].steps.value and rig.processes[name].is_alive()), None
            )

        for _ in range(4):
            rig.kill(await until(victim))
        status, reply = await client
        assert (status, "failed 4 times" in reply["error"]["message"]) == (503, True)
        assert await rig.is_healthy()


@pytest.mark.parametrize("survives", [True, False])
async def test_a_layers_kv_arrives_while_its_step_still_runs_whether_or_not_the_step_ends(rig, survives):
    held = rig.dials["prefill-0"].hold_after_layers
    held.value = 1
    client = asyncio.create_task(rig.matches_reference(prompt(40), 4))
    await rig.node_where("decode", lambda node: node["kv_bytes_received"] == 40 * 8)  # One layer of two.
    assert (await rig.nodes())["prefill-0"]["requests_served"] == 0
    if survives:
        held.value = 0
    else:
        rig.kill("prefill-0")
    await client
    await rig.until_idle()
