"""Random clusters keep every invariant. To replay a failure, call the scenario with the seed in its message."""

from collections import Counter
from dataclasses import replace

import pytest

from baton.core import Window
from baton.scheduling import Scheduler, State
from baton.scheduling._block_pool import BlockPool
from baton.scheduling._gate import Gate
from baton.scheduling._window_pool import WindowPool
from controller import ControllerCore
from kv_transfer import write_frame
from tests.marked_engine import MarkedEngine
from tests.simulator.scenarios import run_calm, run_with_faults, run_with_moves


@pytest.fixture(autouse=True)
def small_frames(monkeypatch):
    monkeypatch.setattr("kv_transfer._frames.FRAME_BYTES", 64)
    monkeypatch.setattr("baton.node._departures._LAST_ROUND_TOKENS", 2)


def run_seeds(scenario, seeds):
    """Count how the requests and the draft tokens ended."""
    ends = Counter()
    for seed in seeds:
        try:
            sim = scenario(seed)
            for drafter in filter(None, (node.core.drafter for node in sim.nodes.values())):
                accepted = sum(drafter.accepted_by_position)
                ends.update(accepted_drafts=accepted, rejected_drafts=drafter.draft_tokens - accepted)
            moved = sum(core.arrivals.sequences_moved for core in {node.core for node in sim.all_nodes})
            ends.update(moved=moved, switches=sim.cluster.fleet.switches)
            for client in sim.clients:
                ends["served" if not client.error else "gave up" if client.controller.alive else "controller died"] += 1
        except Exception as error:
            error.add_note(f"in {scenario.__name__}({seed})")
            raise
    return ends


@pytest.mark.parametrize("runs", [300, pytest.param(10_000, marks=pytest.mark.soak)])
@pytest.mark.parametrize("scenario", [run_calm, run_with_faults])
def test_random_clusters_answer_every_request_once_and_end_idle(scenario, runs, monkeypatch):
    retries, retry = [], ControllerCore._retry
    monkeypatch.setattr(ControllerCore, "_retry", lambda *args: retries.append(retry(*args)))
    ends = run_seeds(scenario, range(runs))
    print(f"{scenario.__name__}: {dict(ends)}, {len(retries)} retries")
    assert ends["served"] > 5 * runs
    assert min(ends["accepted_drafts"], ends["rejected_drafts"]) > runs / 3
    assert len(retries) > runs if scenario is run_with_faults else not retries


@pytest.mark.parametrize("runs", [120, pytest.param(10_000, marks=pytest.mark.soak)])
def test_random_clusters_that_move_switch_and_scale_answer_every_request_once_and_end_idle(runs):
    ends = run_seeds(run_with_moves, range(runs))
    print(f"run_with_moves: {dict(ends)}")
    assert ends["served"] > 5 * runs
    assert min(ends["moved"], ends["switches"]) > runs / 4


def test_the_runs_catch_a_move_that_loses_a_round(monkeypatch):
    monkeypatch.setattr("baton.simulator._node.write_frame", _write_all_but_second_rounds)
    with pytest.raises(AssertionError, match=r"the tokens are wrong|KV is wrong"):
        run_seeds(run_with_moves, range(120))


def _write_all_but_second_rounds(store, blocks, frame):
    if "round 2" not in frame.header.attempt.controller:
        write_frame(store, blocks, frame)


def test_one_seed_gives_one_run():
    assert run_with_faults(7).steps == run_with_faults(7).steps != run_with_faults(8).steps


def test_the_runs_catch_a_missing_gate(monkeypatch):
    shortfall = Gate.shortfall

    def of_asks_only(gate, sequence):
        """Grants stay gated, so that what is caught is the deadlock itself."""
        return shortfall(gate, sequence) if sequence.state is State.ASKING else 0

    monkeypatch.setattr(Gate, "shortfall", of_asks_only)
    with pytest.raises(AssertionError, match="the request ended 0 times"):
        run_seeds(run_calm, range(300))


def test_the_runs_catch_a_skipped_release(monkeypatch):
    release = Scheduler.release

    def keep_grants(scheduler, sequence):
        if sequence.state is not State.GRANTED:
            release(scheduler, sequence)

    monkeypatch.setattr(Scheduler, "release", keep_grants)
    with pytest.raises(AssertionError, match="outlived its attempt"):
        run_seeds(run_calm, range(300))


def test_the_runs_catch_a_wrong_block(monkeypatch):
    copy_block = MarkedEngine.copy_block
    monkeypatch.setattr(
        MarkedEngine, "copy_block", lambda engine, source, target, pool: copy_block(engine, target, source, pool)
    )
    with pytest.raises(AssertionError, match=r"the tokens are wrong|KV is wrong"):
        run_seeds(run_calm, range(300))


def test_the_runs_catch_a_lost_guide(monkeypatch):
    fork = Scheduler._fork

    def fork_without_guide(*arguments):
        (sequence := fork(*arguments)).guide = None
        return sequence

    monkeypatch.setattr(Scheduler, "_fork", fork_without_guide)
    with pytest.raises(AssertionError, match="the tokens are wrong"):
        run_seeds(run_calm, range(300))


def test_the_runs_catch_a_rejected_draft_in_the_prefix_cache(monkeypatch):
    apply = Scheduler.apply

    def cache_drafts(scheduler, now):
        drafted = [(sequence, piece) for sequence, piece in scheduler._step.items() if piece.draft]
        apply(scheduler, now)
        for sequence, piece in drafted:
            if sequence.state is State.DECODING:
                hasty = replace(sequence, tokens=piece.between(0, piece.stop), computed=piece.stop)
                scheduler.ledger.cache_full_blocks(hasty)
                sequence.cache_tip = hasty.cache_tip

    monkeypatch.setattr(Scheduler, "apply", cache_drafts)
    with pytest.raises(AssertionError, match="a rejected draft's KV is cached"):
        run_seeds(run_calm, range(300))


def test_the_runs_catch_a_draft_models_stale_kv(monkeypatch):
    take = BlockPool.take

    def keep_the_mark(pool):
        drafted, block = set(pool.drafted), take(pool)
        pool.drafted = drafted
        return block

    monkeypatch.setattr(BlockPool, "take", keep_the_mark)
    with pytest.raises(AssertionError, match="the draft model's KV is wrong"):
        run_seeds(run_calm, range(300))


def test_the_runs_catch_a_token_that_outruns_its_prompts_scores(monkeypatch):
    monkeypatch.setattr("controller._core._RequestState.lacks_scores", False)
    with pytest.raises(AssertionError, match="the prompt's scores are wrong"):
        run_seeds(run_calm, range(300))


@pytest.fixture
def only_marks(monkeypatch):
    """Leave it to the marked KV to notice."""
    for check in "_check_window_pool", "_check_window_of_step":
        monkeypatch.setattr(f"tests.simulated.{check}", lambda *_: None)


@pytest.mark.usefixtures("only_marks")
def test_the_runs_catch_a_window_that_is_sent_one_token_short(monkeypatch):
    monkeypatch.setattr(Window, "start", lambda window, length: max(0, length - max(1, window.tokens - 2)))
    with pytest.raises(AssertionError, match="a windowed layer's KV is wrong"):
        run_seeds(run_calm, range(300))


@pytest.mark.usefixtures("only_marks")
def test_the_runs_catch_a_window_block_that_is_freed_too_soon(monkeypatch):
    slide = WindowPool.slide

    def slide_further(windows, sequence):
        if sequence.state is State.DECODING:
            slide(windows, ahead := replace(sequence, computed=sequence.computed + windows._window.tokens - 1))
            sequence.window_start = ahead.window_start
        slide(windows, sequence)

    monkeypatch.setattr(WindowPool, "slide", slide_further)
    with pytest.raises(AssertionError, match="a windowed layer's KV is wrong"):
        run_seeds(run_calm, range(300))
