"""Requests leave a node that has fallen silent, long before its stream is given up."""

from functools import partial
from itertools import pairwise

import pytest

from baton.simulator import Costs
from baton.simulator._faults import freeze
from controller import ControllerCore
from controller._budget import DPBudget
from controller._core import MAX_MOVES
from tests.simulated import Sim, prompt

STEP = Costs(step_s=0.1)


@pytest.fixture
def moves(monkeypatch):
    causes, move = [], ControllerCore._redispatch
    monkeypatch.setattr(ControllerCore, "_redispatch", lambda *args: causes.append(args[2]) or move(*args))
    return causes


def timed(sim, *arguments, at=0, **fields):
    """Send a request, and return when it is sent and when each token comes."""
    times_s = [at]
    sim.send(*arguments, at=at, **fields).on_token = lambda _: times_s.append(sim.clock.now)
    return times_s


def longest_pause_s(times_s):
    return max(later - earlier for earlier, later in pairwise(times_s))


def freeze_at(sim, time_s, host, duration_s):
    sim.clock.at(time_s, partial(freeze, sim.cluster, host, duration_s))


@pytest.mark.parametrize("duration_s", [5, 15, 25])
@pytest.mark.parametrize(("name", "at_s"), [("decode-0", 0), ("decode-0", 1.3), ("prefill-0", 0), ("prefill-0", 0.05)])
def test_a_frozen_nodes_streams_pause_for_under_4_s(name, at_s, duration_s):
    sim = Sim(STEP, decode=2, local_prefill="never")
    times_s = timed(sim, prompt(20), 40, index=0)
    freeze_at(sim, at_s, sim.nodes[name], duration_s)
    sim.run()
    assert 2 < longest_pause_s(times_s) < 4


def test_a_silent_node_gets_no_requests_until_it_answers():
    sim = Sim(STEP, prefill=0, decode=2)
    freeze_at(sim, 0, sim.nodes["decode-1"], 6)
    sim.send(prompt(20), 100)
    meanwhile = timed(sim, prompt(20, 1), 2, at=4)
    sim.send(prompt(20, 2), 2, at=7)
    sim.run()
    assert longest_pause_s(meanwhile) < 1
    assert sim.served("decode") == [2, 1]


def test_a_request_with_nowhere_to_go_stays_and_is_not_computed_again(moves):
    sim = Sim(STEP, prefill=0, decode=2, pools={"decode-1": 1})
    sim.send(prompt(20), 40)
    freeze_at(sim, 1, sim.nodes["decode-0"], 6)
    sim.run()
    assert (moves, sim.served("decode")) == ([], [1, 0])


def test_a_step_of_a_minute_is_no_freeze(moves):
    sim = Sim(Costs(step_s=60), prefill=2, decode=2, local_prefill="never")
    sim.send(prompt(20), 3)
    sim.run()
    assert (moves, len(sim.steps)) == ([], 3)


def test_a_frozen_prefill_node_does_not_disturb_what_it_has_handed_off(moves):
    sim = Sim(STEP, decode=2, local_prefill="never")
    sim.send(prompt(20), 100)
    freeze_at(sim, 1, sim.nodes["prefill-0"], 6)
    sim.run()
    assert not moves


def test_a_controller_that_was_paused_suspects_no_one(monkeypatch):
    suspects = []
    monkeypatch.setattr(DPBudget, "suspect", lambda _, node_id: suspects.append(node_id))
    sim = Sim(STEP, decode=3)
    for name in range(3):
        sim.send(prompt(20, name), 100)
    freeze_at(sim, 1, sim.controller, 6)
    sim.run()
    assert not suspects


@pytest.mark.parametrize("sent_s", [0, 2])
def test_streams_that_break_because_the_controller_was_paused_use_up_no_retries(sent_s):
    sim = Sim(Costs(step_s=0.1, jitter_s=0), prefill=0, decode=6)
    client = sim.send(prompt(20), 200, at=sent_s)
    freeze_at(sim, 1, sim.controller, 15)
    sim.run(errors_allowed=True)
    assert client.error is None


def test_nodes_that_keep_stalling_use_up_no_retries_and_a_request_soon_stops_moving(moves):
    sim = Sim(STEP, prefill=0, decode=2)
    sim.send(prompt(20), 300)
    for turn in range(12):
        freeze_at(sim, 1 + 5 * turn, sim.nodes[f"decode-{turn % 2}"], 4)
    sim.run()
    assert len(moves) == MAX_MOVES


def test_a_host_whose_nodes_fall_silent_one_by_one_costs_a_request_one_move():
    sim = Sim(Costs(step_s=0.45), prefill=0, decode=6)
    # Steps end at different times, and so were last heard of at different times. The busiest node stays well.
    times_s = [timed(sim, prompt(999 if name == 5 else 20, name), 30, at=0.15 + name * 0.08) for name in range(6)]
    for index in range(5):
        freeze_at(sim, 1.49, sim.nodes[f"decode-{index}"], 15)
    for tick in range(100):  # A real controller looks this often.
        sim.clock.at(tick / 20, partial(sim.controller.post, sim.controller.check_silence))
    sim.run()
    assert max(map(longest_pause_s, times_s)) < 4


def test_a_prefill_node_that_froze_in_a_step_is_not_taken_for_a_slow_one():
    sim = Sim(STEP)
    for name, at in enumerate([0, 7, 8, 9]):
        sim.send(prompt(200, name), 100, at=at)
    freeze_at(sim, 0.05, sim.nodes["prefill-0"], 6)
    sim.run()
    assert [node for node, prefills, _ in sim.steps if prefills.keys() - {0}] == ["prefill-0"] * 3
