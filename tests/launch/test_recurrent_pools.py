"""The pools of a model with recurrent layers, at the size of Qwen3.5-27B."""

import json

import pytest

from baton.core import Request, Sampling, Shard, StartupError
from baton.launch.planning import Machine, make_plan
from baton.models import ModelSpec
from baton.planner._gpus import calculate_costs, find_gpu
from baton.planner._testbed import Testbed as Bed
from baton.settings import SchedulingSettings, Settings
from baton.simulator._controller import Call
from baton.simulator._costs import bare_slice

GIB = 1 << 30
CONFIG = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
    "max_position_embeddings": 262144,
}
STATE_BYTES = 48 * 4 * (48 * 128 * 128 + 3 * (16 + 16 + 48) * 128)


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    return ModelSpec.read(tmp_path)


def config(spec, gpus=1, draft=None, **settings):
    machine = Machine([0], 1, 512 * GIB, [80 * GIB] * gpus, {"cuda": ["triton"]})
    plan = make_plan(Settings(prefill=0, tensor_parallel_size=gpus, **settings), spec, machine, draft=draft)
    return plan.slots[0].configs["decode"]


@pytest.mark.parametrize("gpus", [1, 2, 8])
def test_the_states_and_the_kv_share_what_the_weights_leave(spec, gpus):
    own, part = config(spec, gpus), spec.sharded(Shard(0, gpus))
    kv, states = own.capacity * part.kv_shape("bfloat16").token_bytes, own.state_slots * STATE_BYTES / gpus
    assert 64 * GIB < 2 * part.parameter_count + kv + states < 72 * GIB
    assert own.state_slots == 2 * own.max_num_seqs or 0 <= kv - states < STATE_BYTES


def test_what_few_sequences_need_not_have_goes_to_the_kv(spec):
    few = config(spec, max_num_seqs=8)
    assert (few.state_slots, config(spec, num_blocks=8).state_slots) == (16, 4)
    assert few.num_blocks > 1.5 * config(spec).num_blocks


def test_speculation_is_refused_by_name(spec, tiny_model):
    with pytest.raises(StartupError, match=r"--speculative-config is not supported with qwen3_5_text.*Leave it out"):
        config(spec, speculative_config={"method": "ngram", "num_speculative_tokens": 2})
    drafted = {"model": "a/b", "num_speculative_tokens": 2}
    with pytest.raises(StartupError, match="Use another draft model"):
        config(ModelSpec.read(tiny_model), draft=spec, speculative_config=drafted)


def test_each_sequence_of_a_step_pays_for_its_state(spec):
    costs = calculate_costs(spec, find_gpu("H100"), 25, spec.kv_shape("bfloat16").token_bytes)
    assert costs.state_s == pytest.approx(2 * STATE_BYTES / (0.8 * 3350e9))
    for size in 1, 2:
        one, two = (costs.split(size).of_step([bare_slice(0, 1)] * count) for count in (1, 2))
        assert costs.state_s / size < two - one < 2 * costs.state_s / size


def test_a_simulated_hand_off_waits_for_the_state_to_cross(spec):
    testbed, times = Bed.calculate(find_gpu("H100"), spec=spec), []
    cluster = testbed.cluster(SchedulingSettings(prefill=1, decode=1, local_prefill="never"), 0)
    cluster.submit(Call(Request([1] * 10, 3, Sampling()), 1, on_output=lambda _: times.append(cluster.clock.now)))
    cluster.clock.run()
    first_gap_s, usual_gap_s = times[1] - times[0], times[2] - times[1]
    assert first_gap_s - usual_gap_s == pytest.approx(STATE_BYTES / 1e9 / testbed.link_gb_per_s, rel=0.05)
