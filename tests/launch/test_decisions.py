"""What the reconciler decides, with no Ray and no etcd."""

from dataclasses import replace
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from baton.core import KINDS, ROLES, StartupError
from baton.launch.planning.slots import Plan, Slot
from baton.launch.supervision._decisions import (
    AddController,
    AddNode,
    HostState,
    MemberState,
    Remove,
    Replace,
    Retire,
    Switch,
    check_first_start,
    reconcile,
)
from baton.launch.supervision._liveness import DIED, Liveness


def plan(gpus, decode_width):
    slots = [Slot(dict.fromkeys(ROLES), {role: [] for role in ROLES}, f"cuda:{index}") for index in range(gpus)]
    return Plan("float32", "triton", "grpc", 100, gpus, slots, {"prefill": 1, "decode": decode_width}, [])


def host(*members, prefill=0, decode=0, controller=0, gpus=3, decode_width=1, is_head=True):
    wanted = {"prefill": prefill, "decode": decode, "controller": controller}
    return HostState(plan(gpus, decode_width), wanted, members, is_head)


def member(name, slot, phase="running", reason="", is_draining=False, **flags):
    kind, index = name.split("-")
    return MemberState(kind, int(index), frozenset([slot]), Liveness(phase, 1, reason, is_draining), **flags)


def decided(*members, **shape):
    """An added node is shown as its role and its slots."""
    actions = reconcile(host(*members, **shape))
    return [(each.role, *sorted(each.placement.slots)) if isinstance(each, AddNode) else each for each in actions]


def test_an_empty_host_adds_its_nodes_in_slots_of_their_own_and_then_its_controllers():
    added = decided(prefill=1, decode=1, controller=2, decode_width=2)
    assert added == [("prefill", 0), ("decode", 1, 2), AddController(0, 0), AddController(1, 0)]


def test_a_joined_host_leaves_the_first_controllers_id_to_the_head():
    assert decided(controller=1, is_head=False) == [AddController(position=0, least_index=1)]


def test_members_that_run_or_are_starting_are_left_alone():
    members = member("decode-0", 0), member("decode-1", 1, "starting"), member("controller-0", 0, is_draining=True)
    assert decided(*members, decode=2, controller=1) == []


@pytest.mark.parametrize("phase", ["failed", "drained"])
def test_a_member_that_has_ended_is_replaced_in_its_own_slot(phase):
    ended = member("decode-0", 0, phase)
    assert decided(ended, decode=2) == [Replace(ended), ("decode", 1)]


def test_scaling_down_retires_the_newest():
    newest = member("decode-7", 0)
    assert decided(newest, member("decode-1", 1), member("decode-2", 2), decode=2) == [Retire(newest, "surplus")]


def test_scaling_down_retires_a_draining_node_before_a_newer_one_that_serves():
    draining = member("decode-0", 0, is_draining=True)
    assert decided(draining, member("decode-1", 1), decode=1) == [Retire(draining, "surplus")]


@pytest.mark.parametrize("phase", ["starting", "failed", "drained"])
def test_a_surplus_node_that_serves_no_one_is_removed_at_once(phase):
    idle = member("decode-0", 0, phase)
    assert decided(idle, member("decode-1", 1), decode=1) == [Retire(idle, "surplus"), Remove(idle)]


def test_a_retiring_node_keeps_its_slot_until_it_has_drained_and_then_another_role_takes_it():
    running, drained = (member("prefill-0", 0, phase, is_retiring=True) for phase in ("running", "drained"))
    assert decided(running, decode=1, gpus=1) == []
    assert decided(drained, decode=1, gpus=1) == [Remove(drained), ("decode", 0)]


def test_a_retiring_node_is_not_taken_back_when_the_count_rises_again():
    assert decided(member("decode-0", 0, is_retiring=True), decode=1) == [("decode", 1)]


def test_a_node_whose_id_was_taken_retires_and_makes_no_other_surplus():
    lost = member("decode-0", 0, holds_id=False)
    assert decided(lost, member("decode-1", 1), decode=1) == [Retire(lost, "id taken")]
    assert decided(lost, decode=1) == [Retire(lost, "id taken"), ("decode", 1)]


def test_a_controller_whose_id_was_taken_is_followed_only_once_its_ports_are_free():
    lost, other = member("controller-1", 0, holds_id=False), member("controller-2", 1)
    assert decided(lost, other, controller=2) == [Retire(lost, "id taken")]
    drained = member("controller-1", 0, "drained", is_retiring=True, holds_id=False)
    assert decided(drained, other, controller=2) == [Remove(drained), AddController(0, 0)]


def test_a_node_that_finds_no_room_holds_up_no_other_member():
    added = decided(prefill=2, decode=1, controller=1, decode_width=2)
    assert added == [("prefill", 0), ("prefill", 1), AddController(0, 0)]
    cramped = host(decode=1, prefill=1, gpus=1)
    cramped = replace(cramped, plan=replace(cramped.plan, widths={"prefill": 2, "decode": 1}))
    assert [each.role for each in reconcile(cramped)] == ["decode"]


def test_a_controller_that_drains_is_followed_at_once_unless_it_was_retired_but_a_node_keeps_its_slot():
    controller, node = (
        replace(member(name, 0), liveness=Liveness("running", 1, is_leaving=True))
        for name in ("controller-0", "decode-0")
    )
    assert decided(controller, node, controller=1, decode=1) == [Replace(controller)]
    assert decided(replace(controller, is_retiring=True), controller=1) == []


def switched(state):
    """A switch is shown as its node's slot and its new role. Other actions are shown as their kind."""
    actions = reconcile(state)
    return [(*each.member.slots, each.role) if isinstance(each, Switch) else type(each) for each in actions]


def test_a_change_of_ratio_switches_the_newest_nodes_before_any_starts_or_stops():
    nodes = [member(f"decode-{index}", index) for index in range(3)]
    assert switched(host(*nodes, prefill=1, decode=2)) == [(2, "prefill")]
    assert switched(host(*nodes, prefill=1, decode=1)) == [Retire, (1, "prefill")]
    assert switched(host(*nodes, prefill=2, decode=2, gpus=4)) == [(2, "prefill"), AddNode]


def test_nodes_of_another_size_and_nodes_that_are_starting_do_not_switch():
    assert switched(host(member("prefill-0", 0), decode=1, decode_width=2)) == [Retire, AddNode]
    assert switched(host(member("prefill-0", 0, "starting"), decode=1)) == [Retire, Remove, AddNode]


def test_the_nodes_that_an_operator_names_switch_even_if_the_counts_come_out_the_same():
    nodes = [
        replace(member(name, slot), liveness=Liveness("running", 1, incarnation=name))
        for slot, name in enumerate(["prefill-0", "decode-0", "decode-1"])
    ]
    assert switched(replace(host(*nodes, prefill=2, decode=1), told_to_switch=["decode-0"])) == [(1, "prefill")]
    both = replace(host(*nodes, prefill=1, decode=2), told_to_switch=["prefill-0", "decode-0"])
    assert switched(both) == [(0, "decode"), (1, "prefill")]


def test_a_node_that_must_switch_back_first_ends_the_switch_that_it_is_in():
    assert switched(host(member("prefill-0", 0, is_switching=True), member("prefill-1", 1), prefill=1, decode=1)) == []


def carry_out(state):
    """Do the actions, and let every member finish its start or its drain."""
    members = {each: each for each in state.members}

    def add(kind, slots):
        peers = [each for each in members.values() if (each.kind == "controller") == (kind == "controller")]
        assert not any(slots & each.slots for each in peers)
        index = next(n for n in count() if all((each.kind, each.index) != (kind, n) for each in peers))
        members[object()] = MemberState(kind, index, slots, Liveness("running", 1))

    for action in reconcile(state):
        match action:
            case Retire(old):
                members[old] = replace(old, is_retiring=True, liveness=Liveness("drained", 1))
            case Remove(old):
                del members[old]
            case Replace(old):
                members[old] = replace(old, liveness=Liveness("running", 1))
            case Switch(old, role, placement):
                del members[old]
                add(role, placement.slots)
            case AddNode(role, placement):
                add(role, placement.slots)
            case AddController(position):
                add("controller", frozenset([position]))
    return replace(state, members=list(members.values()))


@settings(deadline=None, derandomize=True)
@given(st.data())
def test_after_any_scaling_and_mishaps_a_host_settles_on_its_counts_and_never_shares_a_slot(data):
    mishaps = st.sampled_from([{}, {"holds_id": False}, {"liveness": Liveness("failed", 1, DIED)}])
    state = host(gpus=6, decode_width=data.draw(st.integers(1, 2)))
    for decode in data.draw(st.lists(st.integers(0, 3), min_size=1, max_size=6)):
        wanted = {"prefill": data.draw(st.integers(0, 6 - 2 * decode)), "decode": decode, "controller": 2}
        members = [replace(each, **data.draw(mishaps)) for each in state.members]
        state = carry_out(replace(state, wanted=wanted, members=members))
    state = carry_out(state)
    assert reconcile(state) == []
    assert {kind: sum(each.kind == kind for each in state.members) for kind in KINDS} == wanted


def test_a_host_has_started_once_every_member_runs_however_long_that_takes():
    node = member("decode-0", 0)
    for phase, has_started in ("starting", False), ("running", True):
        state = host(node, member("controller-0", 0, phase), decode=1, controller=1)
        assert check_first_start(state, waited_s=3600) is has_started


def test_a_first_start_waits_a_minute_for_ids_and_then_names_etcd():
    assert not check_first_start(host(decode=1), waited_s=60)
    with pytest.raises(StartupError, match="etcd has taken no record of this host for 60 s"):
        check_first_start(host(decode=1), waited_s=61)


@pytest.mark.parametrize(
    ("phase", "reason", "advice"),
    [
        ("failed", "a file is damaged", ""),
        ("drained", "it was told to stop", ""),
        ("failed", DIED, ". The usual cause is too little memory: use fewer nodes."),
    ],
)
def test_a_member_that_ends_during_the_first_start_ends_the_start_with_its_reason(phase, reason, advice):
    state = host(member("prefill-0", 0, "starting"), member("decode-3", 1, phase, reason), prefill=1, decode=1)
    with pytest.raises(StartupError) as raised:
        check_first_start(state, waited_s=0)
    assert str(raised.value) == f"decode-3 did not start: {reason}{advice}"
