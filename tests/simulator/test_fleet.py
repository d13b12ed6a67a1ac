"""Simulated nodes switch roles, come and go while requests run."""

from functools import partial

import pytest

from baton.core import BatonError
from baton.simulator import Costs
from tests.simulated import EXAMPLE, Sim, prompt


def test_a_switched_node_takes_a_free_id_and_keeps_its_prefix_cache():
    sim = Sim(prefill=1, decode=1, **EXAMPLE)
    sim.send(prompt(17), 3)
    sim.run()
    former = sim.nodes["prefill-0"]
    assert sim.cluster.fleet.switch("prefill-0") == "decode-1"
    sim.cluster.fleet.remove("decode-0")
    again = sim.send(prompt(17), 3, at=1)
    sim.run()
    assert list(sim.nodes) == ["decode-1"]
    assert sim.nodes["decode-1"].engine is former.engine
    assert again.cached_tokens == 16


def test_scaling_switches_before_it_starts_or_stops_a_node():
    sim = Sim(Costs(step_s=0.05), prefill=1, decode=3, **EXAMPLE)
    for name in range(6):
        sim.send(prompt(9, name), 40)
    fleet = sim.cluster.fleet
    sim.clock.at(0.5, partial(fleet.scale, {"prefill": 4, "decode": 1}, 10))
    sim.run()
    assert (fleet.switches, fleet.size) == (2, 5)
    assert sorted(sim.nodes) == ["decode-0", "prefill-0", "prefill-1", "prefill-2", "prefill-3"]
    assert fleet.node_seconds == pytest.approx(5 * sim.clock.now - 0.5)


def test_a_node_that_dies_while_it_switches_comes_back_in_its_new_role():
    sim = Sim(prefill=2, decode=1, **EXAMPLE)
    sim.cluster.fleet.switch("prefill-0")
    sim.cluster.crash(sim.nodes["prefill-0"])
    sim.run()
    assert sorted(sim.nodes) == ["decode-0", "decode-1", "prefill-1"]


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({}, "the last decode node"), ({"decode": 2, "decode_set": {"tensor_parallel_size": 2}}, "tensor-parallel-size")],
)
def test_a_switch_is_refused_with_its_reason(settings, reason):
    with pytest.raises(BatonError, match=reason):
        Sim(**settings).cluster.fleet.switch("decode-0")
