"""Moves of running requests between simulated decode nodes."""

from functools import partial
from itertools import pairwise

import pytest

from baton.core import Grammar
from baton.scheduling import State
from baton.simulator import Costs
from baton.simulator._faults import freeze
from tests.simulated import Sim, prompt

COSTS = Costs(step_s=0.02, transfer_token_s=0.001)


def moving(length=40, max_tokens=100, fields=None, **settings):
    """A request on decode-0, which is told to move it away after 1 s."""
    sim = Sim(COSTS, prefill=0, decode=2, block_size=4, **settings)
    client = sim.send(prompt(length), max_tokens, **fields or {})
    source, target = sim.nodes.values()
    sim.clock.at(1, lambda: source.post(partial(source.core.drain, moves=True)))
    return sim, client, source, target


def prefills(sim):
    return sum(sum(chunks.values()) for _, chunks, _ in sim.steps)


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"grammar": Grammar("3", ())}, {}),
        ({"choices": 4}, {"window": 8, "window_share": 1}),
        ({"priority": 5}, {"scheduling_policy": "priority", "enable_prefix_caching": False}),
        ({}, {"speculative_config": {"model": "marked", "num_speculative_tokens": 2}}),
    ],
)
def test_a_drained_nodes_request_moves_and_nothing_is_computed_again(fields, settings):
    sim, client, source, target = moving(max_tokens=200, fields=fields, **settings)
    sim.run()
    assert source.core.departures.sequences_moved == target.core.arrivals.sequences_moved == len(client.tokens)
    assert prefills(sim) == 40


def test_a_stream_goes_on_while_its_context_is_sent_and_stops_only_for_the_rest():
    sim, client, _, target = moving(length=600, max_tokens=120)
    times = []
    client.on_token = lambda _: times.append(sim.clock.now)
    sim.run()
    assert target.core.arrivals.sequences_moved == 1
    assert max(later - earlier for earlier, later in pairwise(times)) < 0.15  # The link takes 0.6 s for the prompt.


def test_what_was_decoded_during_a_long_copy_is_sent_before_the_stream_stops():
    sim, client, _, target = moving(length=2000, max_tokens=300)
    times = []
    client.on_token = lambda _: times.append(sim.clock.now)
    sim.run()
    assert target.core.arrivals.sequences_moved == 1
    assert max(later - earlier for earlier, later in pairwise(times)) < 2 * COSTS.step_s


def test_a_request_moves_as_soon_as_a_target_has_a_slot_however_long_it_had_none():
    sim, _, source, target = moving(max_tokens=900, max_num_seqs=1)
    sim.send(prompt(40, 1), 400, at=0.1)  # It ends after 8 s.
    moved = []
    sim.clock.at(10, lambda: moved.append(source.core.departures.sequences_moved))
    sim.run()
    assert moved == [target.core.arrivals.sequences_moved] == [1]


def test_choices_that_move_send_and_hold_their_prompt_once():
    sim, _, source, target = moving(length=400, max_tokens=90, fields={"choices": 3}, enable_prefix_caching=False)
    sim.run()
    assert target.core.arrivals.sequences_moved == 3
    assert source.core.kv_bytes_sent < 700 * source.engine.cache.shape.token_bytes
    assert target.peak_blocks * 4 < 700


def test_a_request_stays_where_no_other_node_has_room():
    sim, _, source, _ = moving(pools={"decode-1": 10})
    sim.run()
    assert (source.core.departures.sequences_moved, prefills(sim)) == (0, 40)


STAGES = {
    "dispatched": lambda source, target: target.core.attempts,
    "first round": lambda source, target: target.core.arrivals.transfers,
    "last round": lambda source, target: source.core.scheduler.ledger.by_state[State.MOVING],
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fault", ["crash", "freeze", "reset"])
def test_a_move_that_fails_at_any_stage_leaves_the_stream_running(stage, fault):
    sim, _, source, target = moving()
    hurt = []

    def watch():
        if not hurt and STAGES[stage](source, target):
            hurt.append(sim.clock.now)
            if fault == "crash":
                sim.cluster.crash(target)
            elif fault == "freeze":
                freeze(sim.cluster, target, 5)
            else:
                for end in [end for end in sim.cluster.network.open_ends if end.host is target]:
                    sim.cluster.network.reset(end)

    sim.run(after_event=watch)
    assert hurt
    assert prefills(sim) == 40


@pytest.mark.parametrize(("other_pool", "is_moved"), [(100, True), (24, False)])
def test_a_full_node_moves_a_sequence_that_it_would_preempt_if_another_has_room(other_pool, is_moved):
    sim = Sim(COSTS, prefill=0, decode=2, block_size=4, pools={"decode-0": 50, "decode-1": other_pool})
    full, other = sim.nodes.values()
    other.post(partial(other.core.drain, moves=False))
    sim.clock.at(0.5, lambda: other.post(other.core.resume))
    for name in range(2):
        sim.send(prompt(20, name), 150, at=0.1)
    sim.run()
    assert (full.core.departures.sequences_moved, full.core.scheduler.preemptions > 0) == (is_moved, not is_moved)
