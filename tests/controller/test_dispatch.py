"""The worked examples of dispatch in docs/scheduling.md, and what surrounds them."""

import random
from collections import Counter
from functools import partial

import pytest

from baton.protocol.node_pb2 import LoadReport
from baton.scheduling import prompt_hashes
from baton.simulator import Costs
from controller._budget import DPBudget
from controller._cache_index import CacheIndex
from tests.records import record
from tests.simulated import Sim, prompt


def budget_of(method, nodes, role="prefill"):
    budget = DPBudget(method)
    for index in range(nodes):
        budget.add(record(role, index))
    return budget


def report(serial=1, incarnation="first", **figures):
    return LoadReport(incarnation=incarnation, serial=serial, **figures)


def dispatch(budget, count, tokens, first_number=1, role="prefill"):
    picked = []
    for number in range(first_number, first_number + count):
        node = budget.pick(role, tokens, budget.cache.holders(prompt(tokens), ""))
        budget.charge(node, number, tokens, prefills=role == "prefill")
        picked.append(node.record.index)
    return picked


def test_dispatches_count_at_once_so_that_paused_reports_do_not_herd():
    budget = budget_of("total_tokens", 2)
    budget.update("prefill-0", report(prefill_tokens=100))
    budget.update("prefill-1", report(prefill_tokens=101))
    assert Counter(dispatch(budget, 10, 50)) == {0: 5, 1: 5}


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize("method", ["total_tokens", "total_requests", "round_robin", "cache_aware"])
def test_equal_requests_spread_evenly_before_any_report(method, role):
    assert dispatch(budget_of(method, 4, role), 64, 50, role=role) == [0, 1, 2, 3] * 16


@pytest.mark.parametrize(("method", "picked"), [("total_tokens", 2), ("total_requests", 1), ("round_robin", 0)])
def test_each_method_looks_at_its_own_figure(method, picked):
    budget = budget_of(method, 4)
    for index, (tokens, requests) in enumerate([(500, 5), (900, 1), (100, 3), (100, 4)]):
        budget.update(f"prefill-{index}", report(prefill_tokens=tokens, waiting=requests))
    assert dispatch(budget, 1, 50) == [picked]


def test_kv_that_waits_for_the_link_is_a_prefill_nodes_load():
    budget = budget_of("total_tokens", 2)
    budget.update("prefill-0", report(unsent_tokens=500))
    budget.update("prefill-1", report(prefill_tokens=100))
    assert dispatch(budget, 1, 50) == [1]


def test_a_report_written_before_two_dispatches_leaves_both_counted():
    budget = budget_of("total_tokens", 1)
    dispatch(budget, 3, 50, first_number=6)
    budget.update("prefill-0", report(last_dispatch=6, running=1, prefill_tokens=20))
    node = budget.nodes["prefill-0"]
    assert (node.requests, node.tokens) == (3, 120)


@pytest.mark.parametrize("stale", [report(serial=4), report(serial=9, incarnation="earlier")])
def test_an_older_report_is_ignored(stale):
    budget = budget_of("total_tokens", 1)
    budget.update("prefill-0", report(serial=5, prefill_tokens=70))
    budget.update("prefill-0", stale)
    assert budget.nodes["prefill-0"].tokens == 70


def test_only_a_node_whose_pool_holds_the_request_is_picked():
    budget = budget_of("total_tokens", 1)
    budget.add(record("prefill", 1, num_blocks=2))
    budget.update("prefill-0", report(prefill_tokens=5000))
    assert dispatch(budget, 1, 33) + dispatch(budget, 1, 32) == [0, 1]


def cancel_200(sim):
    rng = random.Random(0)
    for name in range(200):
        client = sim.send(prompt(rng.randint(1, 60), name), 30, at=name / 100)
        sim.clock.after(name / 100 + rng.uniform(0, 0.6) ** 3, partial(sim.cancel, client))
    sim.run()  # It asserts that every estimate is back at 0.


def test_requests_cancelled_at_random_stages_leave_no_load():
    sim = Sim(Costs(jitter_s=0.01), prefill=2, decode=2, local_prefill="never", prefill_chunk_size=16)
    cancel_200(sim)
    assert {0, 1, 2} <= {len(client.tokens[0]) for client in sim.clients}


def test_after_200_cancellations_a_new_node_gets_its_share_and_no_more():
    sim = Sim(prefill=2, decode=1, local_prefill="never")
    cancel_200(sim)
    sim.cluster.fleet.add("prefill", load_s=1)
    sim.run()
    before = sim.served("prefill")
    for name in range(60):
        sim.send(prompt(50, 500 + name))
    sim.run()
    assert [after - earlier for after, earlier in zip(sim.served("prefill"), before, strict=True)] == [20, 20, 20]


def test_a_short_shared_prefix_does_not_herd_onto_its_node():
    sim = Sim(prefill=4, local_prefill="never", load_balance_method="cache_aware")
    sim.send(prompt(33))
    sim.run()
    for name in range(40):
        sim.send(prompt(32) + prompt(500, 1 + name))
    sim.run()
    assert max(sim.served("prefill")) <= 1.5 * 41 / 4


@pytest.mark.parametrize(("method", "cached"), [("cache_aware", [96] * 3), ("total_tokens", [0] * 3)])
def test_cache_aware_sends_a_prompt_back_to_the_node_that_holds_it(method, cached):
    sim = Sim(prefill=4, local_prefill="never", load_balance_method=method)
    clients = [sim.send(prompt(100), at=turn) for turn in range(4)]
    sim.run()
    assert [client.cached_tokens for client in clients[1:]] == cached


@pytest.mark.parametrize("seed", range(20))
def test_cache_aware_picks_the_least_of_load_plus_what_is_not_cached(seed):
    rng, budget, costs = random.Random(seed), budget_of("cache_aware", 8), []
    hashes = list(prompt_hashes(prompt(100), 16, ""))
    for index in range(8):
        load, depth = rng.randrange(100), rng.randrange(len(hashes) + 1)
        budget.update(f"prefill-{index}", report(prefill_tokens=load, cache_added=hashes[:depth]))
        costs.append(load + 100 - 16 * depth)
    assert dispatch(budget, 1, 100) == [costs.index(min(costs))]


def test_the_controller_forgets_evicted_blocks_and_relearns_a_cache_on_reconnecting():
    sim = Sim(num_blocks=3, local_prefill="never", load_balance_method="cache_aware")
    for name in 0, 1:
        sim.send(prompt(47, name), at=name)
    sim.clock.after(5, partial(sim.cluster.network.silence, {"controller-0", "prefill-0"}, 15))
    sim.run()
    index = sim.controller.core.budget.cache
    assert [index.holders(prompt(47, name), "") for name in (0, 1)] == [[], [(32, {"prefill-0", "decode-0"})]]


def test_a_rank_pins_the_prefill_node_and_an_unknown_one_is_refused():
    sim = Sim(prefill=3)
    for name in range(6):
        sim.send(prompt(50, name), index=1)
    unknown = sim.send(prompt(5), index=3)
    sim.run(errors_allowed=True)
    assert sim.served("prefill") == [0, 6, 0]
    assert (unknown.error.status, unknown.error.param) == (400, "data_parallel_rank")


def test_a_prompt_is_not_looked_up_again_and_again_while_it_waits_for_a_decode_node(monkeypatch):
    sim, lookups, holders = Sim(), [], CacheIndex.holders
    monkeypatch.setattr(CacheIndex, "holders", lambda *args: lookups.append(sim.clock.now) or holders(*args))
    sim.cluster.crash(sim.nodes["decode-0"])
    sim.send(prompt(100), at=1)
    sim.run()
    assert len(lookups) == 1
