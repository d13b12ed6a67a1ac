"""The slots of a recurrent model's states, and prefix hits from their snapshots."""

import pytest

from baton.simulator import Costs
from controller._cache_index import cached_on
from tests.marked_states import STATE
from tests.simulated import Sim, prompt

INTERVAL = 64


def cluster(slots=8, **settings):
    return Sim(state_slots={"prefill": slots, "decode": slots}, **{"block_size": 16} | settings)


def serve(sim, tokens, max_tokens=2, **fields):
    """Return the client, and the prompt tokens that were computed for it on all nodes."""
    client, before = sim.send(tokens, max_tokens, **fields), len(sim.steps)
    sim.run()
    return client, sum(sum(prefills.values()) for _, prefills, _ in sim.steps[before:])


def predicted(sim, node, tokens):
    return cached_on(node, sim.controller.core.budget.cache.holders(tokens, ""))


@pytest.mark.parametrize("prefill", [0, 1])
@pytest.mark.parametrize("block_size", [5, 16])
@pytest.mark.parametrize(("first", "answer"), [(10, 3), (300, 2), (303, 12), (320, 65), (47, 150), (500, 130)])
def test_a_chats_next_turn_computes_its_new_tokens_and_at_most_one_interval(prefill, block_size, first, answer):
    sim, history = cluster(prefill=prefill, block_size=block_size), prompt(first)
    client, _ = serve(sim, history, answer)
    for turn in 1, 2, 3:
        history = history + client.tokens[0] + prompt(20, turn)
        client, computed = serve(sim, history, answer)
        assert computed <= 20 + -(-INTERVAL // block_size) * block_size
        assert client.cached_tokens == len(history) - computed


@pytest.mark.parametrize("length", [320, 321, 323, 335])
def test_a_turn_hits_though_its_template_drops_the_last_thought_and_the_tokens_that_opened_it(length):
    sim = cluster()
    serve(sim, prompt(length), 100)
    later = prompt(length - 4) + prompt(50, 1)
    hit = predicted(sim, "prefill-0", later)
    assert predicted(sim, "decode-0", later) == 0  # It has the KV, but its only snapshot is within the thought.
    client, computed = serve(sim, later)
    assert client.cached_tokens == hit == len(later) - computed >= length - 32


def test_a_shared_prefix_gets_a_snapshot_where_the_second_prompt_parts_from_it():
    sim = cluster(prefill=0)
    hits = [serve(sim, prompt(200) + prompt(60, name))[0].cached_tokens for name in (1, 2, 3)]
    assert hits == [0, 0, 192]


def test_the_same_prompt_again_goes_on_from_a_snapshot_before_its_last_token():
    sim = cluster()
    assert [serve(sim, prompt(128))[0].cached_tokens for _ in range(3)] == [0, 112, 112]


@pytest.mark.parametrize("other", [{"cache_salt": "tenant"}, {"adapter": "a"}])
def test_salts_and_adapters_have_their_own_snapshots(other):
    sim = cluster(enable_lora=True)
    hits = [serve(sim, prompt(200), **fields)[0].cached_tokens for fields in ({}, other, other, {})]
    assert hits == [0, 0, 176, 176]


def test_a_long_answer_keeps_one_snapshot_and_evicts_no_others():
    sim = cluster(4, prefill=0)
    serve(sim, prompt(100), 1)
    serve(sim, prompt(10, 1), 500)
    assert len(sim.nodes["decode-0"].core.scheduler.ledger.hit_hashes()) == 2
    assert serve(sim, prompt(100), 1)[0].cached_tokens == 80


def test_the_controller_hears_of_snapshots_that_are_evicted_or_flushed():
    sim = cluster(3, prefill=0, load_balance_method="cache_aware")
    for name in range(3):
        serve(sim, prompt(100, name), 1)
    assert [predicted(sim, "decode-0", prompt(100, name)) for name in range(3)] == [0, 80, 80]
    node = sim.nodes["decode-0"]
    node.post(node.core.scheduler.ledger.flush_cache)
    sim.run()
    assert predicted(sim, "decode-0", prompt(100, 2)) == serve(sim, prompt(100, 2))[0].cached_tokens == 0


def test_a_hit_uses_up_its_snapshot_if_no_other_slot_is_free():
    sim = cluster(2, prefill=0, decode_prefill_tokens=200)
    serve(sim, prompt(100), 1)
    other, again = sim.send(prompt(2, 1), 10), sim.send(prompt(100), 1, at=0.01)
    other.on_token = lambda _: again.ends or len(other.tokens[0]) < 10 or pytest.fail("it waited for a second slot")
    sim.run()
    assert (again.cached_tokens, predicted(sim, "decode-0", prompt(100))) == (80, 0)


def test_no_more_sequences_run_than_there_are_slots():
    sim = cluster(3)
    for name in range(10):
        sim.send(prompt(70, name), 20, choices=1 + name % 3 * 2)
    sim.run()
    assert max(len(prefills) + len(decodes) for _, prefills, decodes in sim.steps) == 3


def test_a_hand_off_carries_one_state_however_long_its_prompt_is():
    sim = cluster(prefill_chunk_size=32, enable_prefix_caching=False)
    core = sim.nodes["decode-0"].core
    for length in 1, 300:
        before = core.kv_bytes_received
        serve(sim, prompt(length), choices=2)
        assert core.kv_bytes_received - before == length * core._shape.token_bytes + STATE.slot_bytes


def test_a_short_prompt_stays_on_its_decode_node_if_the_state_would_be_slow_to_cross():
    sim = cluster(costs=Costs(transfer_token_s=0.002))
    for name in range(3):
        serve(sim, prompt(1, name))
    assert (sim.served("prefill"), sim.served("decode")) == ([1], [3])
