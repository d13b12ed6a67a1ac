"""Properties of the planner. The first six are faults that users of other planners have reported."""

import math
import random

import pytest

from baton.cli._up import _load
from baton.core import StartupError
from baton.launch.ssh import HostAssignment
from baton.settings import Settings
from controller.elasticity import Planner, Shape, View
from controller.elasticity._planner import STARTUP_S
from tests.controller.fluid import LONG_ANSWERS, LONG_PROMPTS, Fluid, Traffic

seeds = pytest.mark.parametrize("seed", [3, *(pytest.param(each, marks=pytest.mark.slow) for each in range(3))])


def random_traffic(rng, most_rate=30):
    return Traffic(rng.uniform(0, most_rate), rng.choice([50, 1000, 4000]), rng.choice([2, 200, 1000]))


@seeds
def test_an_idle_cluster_shrinks_to_its_least_with_or_without_past_traffic(seed):
    rng = random.Random(seed)
    least = rng.randint(1, 3)
    world = Fluid(seed, rng.randint(0, 4), rng.randint(4, 8), autoscale=f"{least}:12", role_switching=seed % 4 > 1)
    world.run(60 * (seed % 2), random_traffic(rng, 5))
    world.run(400, Traffic())
    assert world.shape.total == least
    assert world.shape.decode


@seeds
def test_a_steady_load_at_the_limit_of_a_node_does_not_swing_the_count(seed):
    # These rates lie on both sides of the one at which a second node is needed.
    world = Fluid(seed, 0, 1, autoscale="1:8", role_switching=bool(seed % 2))
    shapes = world.run(1500, Traffic(4.6 + 0.4 * seed))
    assert len(shapes) <= 3, shapes
    assert world.shape.total <= 2


@seeds
@pytest.mark.parametrize("fault", ["no room", "never starts"])
def test_a_node_that_cannot_be_placed_stops_no_other_planning(seed, fault):
    world = Fluid(seed, 1, 3, autoscale="2:8", role_switching=True)
    if fault == "no room":
        world.has_room = lambda shape: shape.total <= 4
    else:
        world.startup_s = math.inf
    world.run(300, Traffic(16, 4000, 100))
    assert (len(world.running("prefill")), len(world.running("decode"))) == (3, 1)
    assert any("no room" in note for note in world.notes) == (fault == "no room")
    assert (world.planner.unplaced or world.shape).total > 4
    world.run(400, Traffic())
    assert world.shape.total == 2


@seeds
def test_the_slow_first_steps_of_a_cold_node_cause_no_overshoot(seed):
    def peak(coldness):
        world = Fluid(seed, 1, 1, autoscale="2:64", role_switching=bool(seed % 2))
        world.coldness = coldness
        return max(shape.total for shape in world.run(300, Traffic(20 + seed)))

    assert peak(20) <= peak(1) + 1


@seeds
def test_no_decision_leaves_the_bounds_or_the_cluster_without_a_decode_node(seed):
    rng = random.Random(seed)
    least, most = rng.randint(2, 4), rng.randint(4, 7)
    scales, switches = rng.choice([(True, True), (True, False), (False, True)])
    world = Fluid(
        seed,
        2,
        2,
        autoscale=f"{least}:{most}" if scales else None,
        role_switching=switches,
        local_prefill=(local := rng.choice(["auto", "never"])),
    )
    shapes = [shape for _ in range(10) for shape in world.run(rng.randint(5, 200), random_traffic(rng))]
    assert shapes
    for shape in shapes:
        assert least <= shape.total <= most if scales else shape.total == 4
        assert shape.decode
        assert shape.prefill or local == "auto"


@seeds
@pytest.mark.parametrize("targets", ["ttft:1000,tpot:5", "ttft:10,tpot:25", "ttft:1,tpot:1"])
def test_a_target_that_cannot_be_met_is_reported_and_holds_few_nodes(seed, targets):
    world = Fluid(seed, 10, 10, autoscale="1:20", latency_targets=targets, role_switching=bool(seed % 2))
    world.run(300, Traffic(1 + 2 * seed))
    assert world.shape.total <= 4
    assert any("target" in note for note in world.planner.notes)


@seeds
@pytest.mark.parametrize("ranks", [1, 4])
def test_nodes_switch_both_ways_and_then_stay(seed, ranks):
    world = Fluid(seed, 2, 2, role_switching=True, ranks=ranks)
    for traffic, fits in [(LONG_PROMPTS, {3}), (LONG_ANSWERS, {0, 1})] * 2:
        world.run(60, traffic)
        assert world.shape.prefill in fits
        assert len(world.run(120, traffic)) <= 1
    assert "nodes' worth of prefill" in world.decisions[-1].reason


@seeds
def test_a_rising_load_gets_its_nodes_before_it_needs_them(seed):
    def size_at(rates):
        world = Fluid(seed, 3, 3, autoscale="1:64", role_switching=True, startup_s=120)
        for rate in rates:
            world.run(10, Traffic(rate))
        return world.shape.total

    assert size_at(range(40, 120, 2)) > size_at([100] * 40)


@seeds
def test_a_drained_node_is_replaced_and_never_taken(seed):
    world = Fluid(seed, 1, 3, autoscale="1:8", role_switching=True)
    drained = world.running("decode")[seed % 3]
    drained.report.draining = True
    for traffic in LONG_ANSWERS, LONG_PROMPTS, Traffic():
        world.run(200, traffic)
        assert drained in world.running("decode")
    assert max(decision.shape.total for decision in world.decisions) > 4
    assert "A decode node is drained" in world.planner.notes[0]


def test_nothing_changes_during_a_hold_and_planning_goes_on_after_it():
    world = Fluid(0, 1, 3, autoscale="1:8", role_switching=True)
    world.hold = "An operator said so."
    assert world.run(200, LONG_PROMPTS) + world.run(200, Traffic()) == []
    assert world.planner.notes == [world.hold]
    world.hold = ""
    assert world.run(30, Traffic()) == []
    assert world.run(60, Traffic()) == [Shape(0, 1)]


def test_a_cluster_under_its_least_grows_to_it_at_once():
    assert Fluid(0, 1, 1, autoscale="6:8").run(2, Traffic()) == [Shape(2, 4)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"autoscale": "4:2"}, "MIN exceeds its MAX"),
        ({"autoscale": "0:2"}, "from 1 to 1024"),
        ({"autoscale": "4"}, "MIN:MAX"),
        ({"autoscale": "1:2", "decode": "2"}, "come to 3 in all"),
        ({"autoscale": "3:4", "decode": "1"}, "come to 2 in all"),
        ({"latency_targets": "ttft:0"}, "above 0"),
        ({"latency_targets": "e2el:100"}, "ttft:MS,tpot:MS"),
        ({"latency_targets": "ttft:100,ttft:200"}, "ttft twice"),
        ({"latency_targets": "ttft:5000", "request_timeout": "2"}, "--request-timeout"),
        ({"role_switching": True, "prefill": "0"}, "two nodes or more"),
        ({"role_switching": True, "decode_set": "tensor-parallel-size=2"}, "nodes of one size"),
        ({"autoscaler": "external"}, "needs --autoscale"),
        ({"autoscaler": "external", "autoscale": "2:4", "role_switching": True}, "contradicts --role-switching"),
    ],
)
def test_bounds_and_targets_that_contradict_are_refused(flags, cause):
    with pytest.raises(StartupError, match=cause):
        _load(Settings, None, None, {"model": None} | flags, HostAssignment())


@pytest.mark.parametrize("hold", ["", "An operator has set the counts."])
def test_growth_that_the_hosts_never_met_is_not_taken_for_a_quick_start(hold):
    planner, nodes = Planner(Settings(autoscale="3:4")), Fluid(0, 1, 1).running()
    assert planner.plan(View(Shape(1, 1), nodes), 0).shape.total == 3
    planner.plan(View(Shape(1, 1), nodes, hold=hold), 1)
    assert planner._startup_s == STARTUP_S
