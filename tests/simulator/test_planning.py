"""The planner, and the routing that its targets bound, on the real cores."""

import random
from functools import partial

import pytest

from baton.cli._simulate import simulate
from baton.settings import SchedulingSettings
from baton.simulator import Costs, Replay, SimulatedCluster, SimulatedLeader
from baton.simulator._faults import inject
from baton.stress import Row, summarise
from controller._work import Retried
from tests.simulated import Sim, prompt

SLOW = Costs(step_s=2.0, token_s=0.01)  # So that a few steps span the planner's minutes.


def planned(seed, streams, **settings):
    rng = random.Random(seed)
    sim = Sim(SLOW, seed, controllers=2, prefill=2, decode=3, num_blocks=64, **settings)
    for name in range(streams):
        sim.send(prompt(rng.randint(4, 40), name), rng.randint(30, 45), choices=rng.choice([1, 1, 2]), at=3 * name)
    return sim, SimulatedLeader(sim.cluster, SchedulingSettings(**settings), until_s=70, startup_s=5), rng


@pytest.mark.parametrize("seed", range(3))
def test_shrinking_aborts_no_request_and_computes_none_again(seed, monkeypatch):
    sim, leader, _ = planned(seed, 6, autoscale="1:5", role_switching=bool(seed % 2))
    works, do = [], sim.controller._do
    monkeypatch.setattr(sim.controller, "_do", lambda work: (works.append(work), do(work)))
    sim.run()
    assert [decision.shape.total for _, decision in leader.decisions] == [1]
    assert sim.cluster.fleet.size == 1
    assert sum(node.last_report.sequences_moved_out for node in sim.cluster.fleet.departed)
    assert not [work for work in works if isinstance(work, Retried)]


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(each, marks=pytest.mark.slow) for each in range(4, 24))])
def test_no_request_is_lost_while_the_planner_an_operator_and_faults_all_change_the_cluster(seed):
    sim, leader, rng = planned(seed, 4, autoscale=f"{3 + seed % 5}:7", role_switching=bool(seed % 2))
    for _ in range(3):
        shape = {"prefill": rng.randint(0, 3), "decode": rng.randint(1, 4)}
        sim.clock.at(rng.uniform(0, 80), partial(sim.cluster.fleet.scale, shape, rng.uniform(0, 10)))
    for kind in rng.choices(["crash", "freeze", "reset", "etcd", "pause"], k=2):
        sim.clock.at(rng.uniform(0, 80), partial(inject, sim.cluster, kind, rng))
    sim.run()
    assert all(3 <= decision.shape.total <= 7 for _, decision in leader.decisions)


def replay(rows, due_s, costs, **settings):
    cluster = SimulatedCluster(SchedulingSettings(**settings), costs, seed=0)
    (run := Replay(cluster, rows, due_s)).run()
    return cluster, run


def test_a_node_tells_its_prompts_time_from_its_decodes_when_every_step_has_both():
    costs = Costs(step_s=0.1, token_s=1e-3, sample_s=2e-3, prefill_pair_s=0, decode_context_s=0)
    rng = random.Random(0)
    rows = [Row(rng.randint(2, 20), 30) for _ in range(100)]
    cluster, _ = replay(rows, [0.05 * index for index in range(100)], costs, prefill=0)
    report = cluster.nodes["decode-0"].last_report
    assert report.effort.prompts == 100
    assert report.effort.prompt_s == pytest.approx(report.prompt_tokens_computed * 1e-3 + 100 * 2e-3, rel=0.35)


def test_prompts_that_overflow_the_prefill_nodes_leave_streams_within_the_tpot_target():
    def streams_on_target(**settings):
        rows = [Row(10, 150)] * 2 + [Row(1000, 2)] * 40
        _, run = replay(rows, [0, 0, *(1 + 0.1 * index for index in range(40))], Costs(0.04, 2e-4), **settings)
        assert run.prefilled["decode-0"] >= 1000
        return summarise(run.timings[:2], {"tpot": 55})["attainment"]

    assert (streams_on_target(), streams_on_target(latency_targets="tpot:55")) == (0, 1)


def test_simulate_prints_and_saves_each_decision_and_counts_a_nodes_start_up(invoke):
    outcome = invoke(simulate, "--num-prompts 2 --random-output-len 2 --autoscale 3:4 --startup-time 1800")
    (decision,) = outcome.result["planner"]["decisions"]
    assert (decision["prefill"], decision["decode"]) == (1, 2)
    assert "since --autoscale asks for 3" in decision["reason"]
    assert decision["reason"] in outcome.printed
    assert outcome.result["node_hours"] == pytest.approx(1.5, abs=0.01)
    assert "outside --autoscale 3:4" in invoke(simulate, "--decode 5 --autoscale 3:4").error
