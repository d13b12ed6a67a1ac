"""Random clusters, workloads and faults. One seed gives one run."""

import random
from functools import partial

from baton.core import ROLES, Grammar
from baton.simulator import Costs
from baton.simulator._faults import HARMS, RESHAPES, inject
from tests.marked_engine import VOCABULARY
from tests.simulated import Sim

LONGEST_PROMPT, LONGEST_OUTPUT = 24, 8
SPAN_S = 2.0

# The most attempts of one request that one fault can break: a cut between two nodes also breaks the first retry.
DAMAGE = dict.fromkeys(HARMS, 1) | {"partition": 2}


def _role_settings(rng, tokens):
    block_size, budget = rng.choice([1, 2, 4, 5]), rng.choice([2, 5, 16, 64])
    settings = {
        "block_size": block_size,
        "num_blocks": -(-tokens // block_size) * rng.choice([1, 1, 2, 6]) + rng.choice([0, 0, 1]),
        "max_num_batched_tokens": budget,
        "max_num_seqs": rng.randint(1, min(budget, 8)),
        "enable_prefix_caching": rng.random() < 0.7,
        "enable_chunked_prefill": rng.random() < 0.7,
        "decode_policy": rng.choice(["decode-first", "prefill-first"]),
        "decode_prefill_tokens": rng.choice([1, 3, 64]),
        "scheduler_delay_factor": rng.choice([0, 0, 2]),
    }
    if settings["enable_chunked_prefill"]:
        settings["prefill_chunk_size"] = rng.randint(1, budget)
    return settings


def _unequal_pools(rng, role, count, settings):
    """One node keeps its role's pool, which holds any request. The others may be too small for some."""
    sizes = [rng.randint(1, 2 * settings["num_blocks"]) for _ in range(count)]
    others = rng.sample(range(count), max(0, count - 1)) if rng.random() < 0.5 else []
    return {f"{role}-{index}": sizes[index] for index in others}


def _speculation(rng):
    """N-grams recur only in a small vocabulary."""
    count = {"num_speculative_tokens": rng.choice([1, 3, 8])}
    by_ngram = {"vocabulary": 3, "speculative_config": count | {"method": "ngram", "prompt_lookup_min": 1}}
    by_model = {"speculative_config": count | {"model": "marked", "max_model_len": rng.choice([None, None, 20])}}
    return rng.choice([{}, {}, by_ngram, by_model])


def _window(rng):
    """Most pools are the least that a node may have."""
    window = {"window": rng.choice([1, 2, 3, 5, 8, 11]), "window_share": rng.choice([0, 0, 0.25, 1])}
    return rng.choice([{}, window])


def _model(seed, recurrent):
    """A recurrent model has neither windows nor drafts."""
    if not recurrent:
        return _speculation(random.Random(f"drafts {seed}")) | _window(random.Random(f"windows {seed}"))
    rng = random.Random(f"states {seed}")
    return {"state_slots": {role: rng.choice([1, 2, 3, 4, 6, 16]) for role in ROLES}}


def random_sim(seed, timeout_s=None, *, for_moves=False, recurrent=False):
    """`for_moves` gives several decode nodes, and mostly answers that last long enough to be moved."""
    longest_output, decode_counts = (3 * LONGEST_OUTPUT, [2, 3, 4]) if for_moves else (LONGEST_OUTPUT, [1, 1, 2, 3, 4])
    rng, urgency = random.Random(seed), random.Random(f"priorities {seed}")
    priorities = urgency.choice([[0], [0], [0, 1], [-(2**63), 0, 2**63 - 1], range(-20, 20)])
    tuning = random.Random(f"adapters {seed}")
    adapters = tuning.choice([[""], [""], ["", "a", "b", "c"]])
    prefill, decode = _role_settings(rng, LONGEST_PROMPT), _role_settings(rng, LONGEST_PROMPT + longest_output - 1)
    caches = prefill["enable_prefix_caching"] and decode["enable_prefix_caching"]
    controllers, prefills, decodes = rng.choice([1, 1, 2]), rng.choice([0, 1, 1, 2, 3, 4]), rng.choice(decode_counts)
    sim = Sim(
        Costs(step_s=0.05, transfer_token_s=rng.choice([0, 0.02]), jitter_s=rng.choice([0, 0.05, 0.3])),
        seed,
        controllers,
        timeout_s,
        _unequal_pools(rng, "prefill", prefills, prefill) | _unequal_pools(rng, "decode", decodes, decode),
        prefill=prefills,
        decode=decodes,
        local_prefill=rng.choice(["auto", "never"]),
        load_balance_method=rng.choice(["total_tokens", "total_requests", "round_robin", *["cache_aware"] * caches]),
        scheduling_policy="priority" if len(priorities) > 1 else "fcfs",
        enable_lora=len(adapters) > 1,
        max_loras=tuning.choice([1, 2]),
        prefill_set=prefill,
        decode_set=decode,
        **_model(seed, recurrent),
    )
    sim.cluster.world.most_unreported = rng.choice([1, 4, 100])
    stems = [[rng.randrange(3) for _ in range(LONGEST_PROMPT)] for _ in range(2)]
    for _ in range(rng.randint(2, 12)):
        length = rng.choice([rng.randint(1, LONGEST_PROMPT), LONGEST_PROMPT])
        shared = rng.randint(0, length)
        at = rng.choice([0, rng.uniform(0, SPAN_S)])
        is_open_ended = rng.random() < 0.3
        max_tokens = rng.choice([1, 2, rng.randint(1, longest_output), longest_output])
        lasts = for_moves and rng.random() < 0.6
        max_tokens = longest_output if lasts else max_tokens
        client = sim.send(
            rng.choice(stems)[:shared] + [rng.randrange(3) for _ in range(length - shared)],
            2 * longest_output if is_open_ended else max_tokens,
            choices=rng.choice([1, 1, 1, 2, 4]),
            at=at,
            controller=f"controller-{rng.randrange(controllers)}",
            stop_token_ids=frozenset(() if lasts else range(0, VOCABULARY, rng.choice([3, 10, VOCABULARY]))),
            cache_salt=rng.choice(["", "", "tenant"]),
            grammar=rng.choice([None, None, Grammar(str(rng.randint(2, 5)), ())]),
            scores_prompt=rng.random() < 0.25,
            is_open_ended=is_open_ended,
            adapter=tuning.choice(adapters),
            priority=urgency.choice(priorities),
        )
        if rng.random() < 0.2:
            sim.clock.at(at + rng.uniform(0, 1), partial(sim.cancel, client))
        if rng.random() < 0.3:
            client.on_token = partial(_stop_at_some_tokens, sim, client)
    return sim


def _stop_at_some_tokens(sim, client, output):
    if output.token % 4 == 1 and not output.finish_reason:
        sim.stop_choice(client, output.choice)


def run_calm(seed):
    sim = random_sim(seed)
    sim.run()
    return sim


def run_with_moves(seed, make=random_sim):
    """Every other seed also has the faults of `run_with_faults`."""
    rng = random.Random(f"moves {seed}")

    def reshaped(*args, **options):
        sim = make(*args, **options, for_moves=True)
        sim.cluster.fleet.shutdown_timeout_s = rng.choice([0.3, 30])
        for kind in rng.choices(RESHAPES, [2, 1, 1], k=rng.randint(2, 8)):
            sim.clock.at(rng.uniform(0, SPAN_S), partial(inject, sim.cluster, kind, rng))
        return sim

    if seed % 2:
        return run_with_faults(seed // 2, reshaped)
    (sim := reshaped(seed)).run()
    return sim


def run_with_faults(seed, make=random_sim):
    """Three seeds in four stay within what three retries cover, and lose nothing. The fourth is a storm, in which a
    request may run out of retries or time, but must still end once, with no wrong token, and leave nothing held."""
    rng, is_storm = random.Random(f"faults {seed}"), seed % 4 == 3
    sim = make(seed, timeout_s=rng.choice([None, 1, 12]) if is_storm else None)
    damage_left, kinds = 12 if is_storm else 3, []
    while possible := [kind for kind in HARMS if DAMAGE[kind] <= damage_left]:
        # A controller's death ends its requests, which leaves the other faults less to hit.
        kinds += rng.choices(possible, [1 if kind == "controller" else 4 for kind in possible])
        damage_left -= DAMAGE[kinds[-1]]
        time_s = rng.uniform(0, rng.choice([SPAN_S, 6 * SPAN_S]) if is_storm else SPAN_S)
        sim.clock.at(time_s, partial(inject, sim.cluster, kinds[-1], rng))
    sim.run(errors_allowed=True)
    for client in sim.clients:
        if client.error:
            lost_its_controller = not client.controller.alive
            assert client.error.status in (503, 504)
            assert lost_its_controller or is_storm, client.error
    return sim
