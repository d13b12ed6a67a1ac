"""Random clusters of a recurrent model, with as few as one slot for its states."""

from collections import Counter
from functools import partial

import pytest

from baton.scheduling import Scheduler, Sequence, State
from baton.scheduling._ledger import Ledger
from baton.scheduling._state_pool import StatePool
from tests.marked_states import MarkedStates
from tests.simulator.scenarios import random_sim, run_with_faults, run_with_moves
from tests.simulator.test_properties import run_seeds, small_frames  # noqa: F401


@pytest.fixture(autouse=True)
def short_interval(monkeypatch):
    monkeypatch.setattr("baton.scheduling._state_pool._INTERVAL_TOKENS", 1)


def run_with_states(seed):
    """A third each are calm, have faults, and have moves, switches and scaling, half of those with faults too."""
    make, (own_seed, kind) = partial(random_sim, recurrent=True), divmod(seed, 3)
    if kind:
        return (run_with_faults, run_with_moves)[kind - 1](own_seed, make)
    (sim := make(own_seed)).run()
    return sim


@pytest.mark.parametrize("runs", [60, pytest.param(10_000, marks=pytest.mark.soak)])
def test_random_clusters_with_states_answer_every_request_once_and_end_idle(runs, monkeypatch):
    seen, admit = Counter(), StatePool.admit

    def count_hits(states, sequence, hit=None):
        admit(states, sequence, hit)
        seen.update(hits=bool(hit))

    monkeypatch.setattr(StatePool, "admit", count_hits)
    ends = run_seeds(run_with_states, range(runs))
    print(f"run_with_states: {dict(ends)}, snapshots: {dict(seen)}")
    assert ends["served"] > 5 * runs
    assert min(ends["moved"], seen["hits"]) > runs / 10


def caught(message):
    with pytest.raises(AssertionError, match=message):
        run_seeds(run_with_states, range(300))


@pytest.fixture
def only_marks(monkeypatch):
    monkeypatch.setattr("tests.simulated.check_state_pool", lambda _: None)


@pytest.mark.usefixtures("only_marks")
class TestTheMarksCatch:
    def test_forks_that_share_a_state(self, monkeypatch):
        fork = StatePool.fork

        def share(states, root, other):
            copy = fork(states, root, other)
            states.release(other)
            states.pool.share([root.state_slot])
            other.state_slot = root.state_slot
            return copy

        monkeypatch.setattr(StatePool, "fork", share)
        caught("a state is shared")

    def test_a_fork_that_starts_from_a_stale_slot(self, monkeypatch):
        monkeypatch.setattr(MarkedStates, "copy", lambda *_: None)
        caught("a state is wrong")

    def test_a_hand_off_that_loses_a_layer_of_the_state(self, monkeypatch):
        write = MarkedStates.write
        monkeypatch.setattr(
            MarkedStates, "write", lambda own, slot, layers, *rest: 2 in layers or write(own, slot, layers, *rest)
        )
        caught("a state is wrong")

    @pytest.mark.slow
    def test_a_move_that_sends_the_slot_of_the_next_step(self, monkeypatch):
        current = Sequence.current_state.fget
        own_if_moving = property(lambda each: each.state_slot if each.state is State.MOVING else current(each))
        monkeypatch.setattr(Sequence, "current_state", own_if_moving)
        caught("a state is wrong")

    def test_a_snapshot_that_its_sequence_goes_on_writing(self, monkeypatch):
        monkeypatch.setattr(StatePool, "_keep", lambda states, each, tip: states._snapshots.add(tip, each.state_slot))
        caught("a state is (wrong|shared)")

    @pytest.mark.slow
    def test_a_token_that_is_computed_again_on_its_own_state(self, monkeypatch):
        add_chunk = Scheduler._add_chunk

        def go_back(scheduler, sequence, budget):
            sequence.computed -= sequence.computed % scheduler.config.block_size > 1
            return add_chunk(scheduler, sequence, budget and max(2, budget))

        monkeypatch.setattr(Scheduler, "_add_chunk", go_back)
        monkeypatch.setattr("tests.simulated.Sim._note_step", lambda *_: None)
        caught("a state is wrong")


def test_the_runs_catch_a_slot_that_is_never_freed(monkeypatch):
    move = Ledger.move

    def keep_a_grants(ledger, sequence, state):
        if (sequence.state, state) == (State.GRANTED, State.DONE):
            sequence.state_slot = None
        move(ledger, sequence, state)

    monkeypatch.setattr(Ledger, "move", keep_a_grants)
    caught("counts differ|still has load")
