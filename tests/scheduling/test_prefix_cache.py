import pytest

from baton.scheduling import prompt_hashes
from tests.simulated import EXAMPLE, Sim, prompt


def hits(sim, *prompts, **fields):
    """Serve the prompts one after another."""
    found = []
    for tokens in prompts:
        client = sim.send(tokens, 1, **fields)
        sim.run()
        found.append(client.cached_tokens)
    return found


def test_a_hit_covers_whole_blocks_and_never_the_last_token():
    assert hits(Sim(**EXAMPLE), prompt(12), prompt(12), prompt(13), prompt(7), prompt(4)) == [0, 8, 12, 4, 0]


def test_a_block_matches_only_after_the_same_prefix():
    a, b, c = (prompt(4, name) for name in range(3))
    assert hits(Sim(**EXAMPLE), a + b + [1], c + b + [1], a + c + [1], [*b, 1]) == [0, 0, 4, 0]


def test_another_salt_shares_nothing():
    sim = Sim(**EXAMPLE)
    assert [hits(sim, prompt(9), cache_salt=salt)[0] for salt in ("a", "b", "", "a")] == [0, 0, 0, 8]


def test_with_caching_off_nothing_hits():
    assert hits(Sim(**EXAMPLE, enable_prefix_caching=False), prompt(9), prompt(9)) == [0, 0]


def test_the_least_recently_used_chain_is_evicted_from_its_end():
    a, b, c = (prompt(9, name) for name in range(3))
    assert hits(Sim(**EXAMPLE, num_blocks=6), a, b, a, c, a, b) == [0, 0, 8, 0, 8, 4]


def test_a_decode_node_caches_its_output_for_the_next_turn():
    sim = Sim(**EXAMPLE, prefill=0)
    first = sim.send(prompt(6), 8)
    sim.run()
    assert hits(sim, prompt(6) + first.tokens[0]) == [12]


@pytest.mark.parametrize("weak_hash", [lambda parent, content: 0, lambda parent, content: content[0] % 2])
def test_hash_collisions_never_give_a_wrong_answer(monkeypatch, weak_hash):
    monkeypatch.setattr("baton.scheduling._prefix_cache.block_hash", weak_hash)
    sim = Sim(**EXAMPLE)
    a, b = [0] * 4, [1] * 4
    found = hits(sim, [*a, 9], [*a, 9], [0, 0, 0, 1, 9], b + a + [9], a + a + [9], a + b + [9], b + b + [9])
    assert found[:4] == [0, 4, 0, 0]  # `Sim.run` has compared every answer with the reference.
    assert hits(sim, [*b, 9]) + hits(sim, [*b, 9], cache_salt="other") in ([0, 0], [4, 0])


def test_the_controller_and_the_nodes_name_blocks_alike():
    sim = Sim(**EXAMPLE)
    hits(sim, prompt(13), cache_salt="tenant")
    assert list(sim.nodes["prefill-0"].core.scheduler.ledger.cache.hashes()) == list(
        prompt_hashes(prompt(13), 4, sim.clients[0].request.cache_key)
    )


@pytest.mark.parametrize("first_ends_first", [True, False])
def test_a_prefix_that_two_prompts_computed_in_one_step_stays_cached_while_either_holds_it(first_ends_first):
    sim = Sim(**EXAMPLE | {"prefill_chunk_size": 50}, prefill=0, num_blocks=28)
    lengths = (1, 40) if first_ends_first else (40, 1)
    both = [sim.send([*prompt(32), name], max_tokens) for name, max_tokens in enumerate(lengths)]
    sim.send(prompt(60, 1), 1, at=0.05)  # It takes every block that the short one has left.
    sim.run()
    assert sim.steps[0][1] == {0: 33, 1: 33}
    long = both[first_ends_first]
    assert hits(sim, long.request.prompt + long.tokens[0]) == [72]


def test_a_block_that_is_computed_again_keeps_what_follows_it_within_reach():
    sim = Sim(**EXAMPLE, prefill=0, num_blocks=6)
    hits(sim, prompt(8))
    again = sim.send(prompt(8), 17)  # Its hit cannot cover its second block, and it grows to fill the pool.
    sim.run()
    assert hits(sim, prompt(8) + again.tokens[0][:13]) == [20]
