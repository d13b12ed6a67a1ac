"""Real recurrent models behind the scheduler and the hand-off give the logprobs of transformers."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from baton.core import ROLES, Shard
from baton.models import ModelSpec
from baton.settings import Settings
from baton.simulator import Costs, SimulatedCluster
from decode_node import ExpectKV
from kv_transfer import StateSource, write_frame
from kv_transfer._states import state_lanes
from tests.checkpoints import reference_logits
from tests.engine.driving import make_engine, piece, random_tokens, scattered_tables
from tests.engine.serving import serve_forks
from tests.engine.test_sharding import Ranks
from tests.engine.test_unlike_layers import ATTEMPT, hand_off
from tests.families import RECURRENT_FAMILIES, family_checkpoint

DENSE, *MIXTURES = RECURRENT_FAMILIES


def hand_off_state(senders, receivers, slots, length):
    """As the ranks' links do, a few heads at a time."""
    expected = ExpectKV(ATTEMPT, "d", [], range(length, length), [], state_slot=slots[1])
    landings = [expected.landing(engine.cache.shape, rank=rank) for rank, engine in enumerate(receivers)]
    for rank, engine in enumerate(senders):
        source = StateSource(states := engine.cache.states, slots[0], length, ATTEMPT, "d")
        for heads, (target,) in state_lanes(Shard(rank, len(senders)), states.shape, len(receivers)):
            for part in source.pieces(heads, 3 * states.shape.head_bytes):
                landings[target].accept(frame := source.read(part, memoryview(bytearray(source.nbytes(part)))))
                write_frame(receivers[target].cache, [slots[1]], frame)
                landings[target].written()
    assert all(landing.complete for landing in landings)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "prefill", "decode"), [(DENSE, 1, 4), (MIXTURES[0], 4, 2), (MIXTURES[1], 2, 4)])
def test_logprobs_equal_transformers_after_a_hand_off_between_unequal_ranks(tmp_path_factory, name, prefill, decode):
    folder, tokens = family_checkpoint(tmp_path_factory, name), random_tokens(50)
    nodes = [Ranks(folder, size, block_size=block) for size, block in ((prefill, 4), (decode, 3))]
    tables = [scattered_tables(node.cache, [50])[0] for node in nodes]
    nodes[0].logits([piece(tokens, 0, 41, tables[0], choices=())])
    hand_off(ModelSpec.read(folder).kv_shape("float32"), nodes[0].engines, nodes[1].engines, tables, range(41))
    hand_off_state(nodes[0].engines, nodes[1].engines, [table[0] for table in tables], 41)
    actual = nodes[1].logits([replace(piece(tokens, 41, 50, tables[1]), scored=range(42, 50))]).log_softmax(1)
    torch.testing.assert_close(actual, reference_logits(folder, tokens)[41:].log_softmax(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", [DENSE, *(pytest.param(each, marks=pytest.mark.slow) for each in MIXTURES)])
@pytest.mark.parametrize("event", ["prompt hit", "answer hit", "preemption", "move", "recovery"])
def test_the_logprobs_of_forks_equal_transformers_after_each_event(tmp_path_factory, name, event):
    folder, prompt = family_checkpoint(tmp_path_factory, name), random_tokens(81)

    def engine_for(config):
        return make_engine(folder, **{key: getattr(config, key) for key in ("block_size", "num_blocks", "state_slots")})

    def serve(tokens):
        return serve_forks(cluster, folder, tokens)

    sizes = {"num_blocks": 32 if event == "preemption" else 64, "block_size": 4, "prefill_chunk_size": 20}
    settings = Settings(decode=2, local_prefill="auto" if event == "answer hit" else "never", **sizes)
    configs = {
        role: replace(settings.scheduler_config(role, on_gpu=True, default_blocks=0), state_slots=5) for role in ROLES
    }
    cluster = SimulatedCluster(settings, Costs(step_s=0.02), 0, make_engine=engine_for, configs=configs)
    decoders = [node for node_id, node in cluster.nodes.items() if "decode" in node_id]

    def disturb():
        (busy,) = (node for node in decoders if node.core.attempts)
        (cluster.crash if event == "recovery" else lambda node: node.post(partial(node.core.drain, moves=True)))(busy)

    if event in ("move", "recovery"):
        cluster.clock.at(0.3, disturb)
    _, answer = serve(prompt)
    if event.endswith("hit"):
        assert serve(prompt + answer + random_tokens(9, seed=1))[0] == (64 if event == "prompt hit" else 84)
    elif event == "preemption":
        assert any(node.core.scheduler.preemptions for node in decoders)
    else:
        assert all(node.core.steps for node in decoders)
        assert sum(node.core.arrivals.sequences_moved for node in decoders) == 2 * (event == "move")
