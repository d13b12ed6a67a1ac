"""Costs and pools from a config and a GPU, and what `baton simulate` says of them."""

import json
import os
from pathlib import Path

import pytest

from baton.cli._simulate import simulate
from baton.launch.planning import Machine, make_plan
from baton.models import ModelSpec
from baton.planner import Testbed as Bed
from baton.planner import find_gpu
from baton.settings import SchedulingSettings, Settings
from baton.simulator import Costs, Profile, bare_slice, save_profile

LLAMA = json.loads((Path(__file__).parents[2] / "baton/planner/assumed_model.json").read_text())
MIXTRAL = LLAMA | {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "vocab_size": 32000}
MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2}
GEMMA = LLAMA | {"architectures": ["Gemma3ForCausalLM"], "model_type": "gemma3_text", "num_hidden_layers": 30}
GEMMA |= {"sliding_window": 1024, "head_dim": 128}


def saved(config):
    Path("config.json").write_text(json.dumps(config))
    return ModelSpec.read(Path())


def test_the_costs_of_an_8b_model_on_an_h100_follow_from_its_sizes():
    costs = Bed.calculate(find_gpu("h100")).profile.costs
    assert costs.step_s == pytest.approx(15.01e9 / 2680e9 + 32 * 30e-6, rel=1e-3)
    assert costs.token_s == pytest.approx(2 * 6.98e9 / 643e12, rel=1e-3)
    assert costs.decode_context_s == pytest.approx(128 * 1024 / 2680e9)
    assert costs.prefill_pair_s == pytest.approx(4 * 32 * 4096 / 643e12, rel=1e-3)


def test_one_token_reads_only_its_own_experts_and_a_large_step_reads_all(invoke):
    costs = Bed.calculate(find_gpu("H200"), spec=saved(MIXTRAL)).profile.costs
    one, many = (costs.of_step([bare_slice(0, 1)] * count) - count * costs.token_s for count in (1, 64))
    assert (one, many) == pytest.approx((2 * 12.75e9 / 3840e9 + 1e-3, 2 * 46.6e9 / 3840e9 + 1.2e-3), rel=0.02)


def test_unlike_heads_and_shared_kv_are_costed_by_each_layers_own(invoke):
    """Ten windowed layers have 8 heads of 128, two full ones have 1 of 512, and the last six only read KV."""
    config = GEMMA | {"architectures": ["Gemma4ForCausalLM"], "num_hidden_layers": 12, "num_kv_shared_layers": 6}
    config |= {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "vocab_size_per_layer_input": LLAMA["vocab_size"],
    }
    profile = Bed.calculate(find_gpu("h100"), spec=saved(config)).profile
    costs = profile.costs
    assert profile.kv_token_bytes == 4 * (5 * 8 * 128 + 512)
    assert costs.decode_context_s == pytest.approx(2 * profile.kv_token_bytes / 2680e9)
    assert (costs.window_share, costs.window_pair_share, costs.experts_s) == pytest.approx((10 / 11, 5 / 9, 0))


def test_windowed_layers_shorten_a_step_and_a_hand_off(invoke):
    def gaps_ms(config):
        saved(config)
        flags = "--model . --local-prefill never --link-rate 0.5 --num-prompts 1 --random-input-len 30000"
        result = invoke(simulate, f"{flags} --random-output-len 9").result
        return result["usage"][0]["link_busy_s"], result["median_itl_ms"]

    (sent, step), (all_sent, full_step) = gaps_ms(GEMMA), gaps_ms(GEMMA | {"sliding_window": 131072})
    assert sent / all_sent == pytest.approx(1 / 6 + 5 / 6 * 1024 / 30000, rel=0.1)
    assert full_step - step == pytest.approx(1000 * 5 / 6 * 29000 * 120 * 1024 / 2680e9, rel=0.02)


@pytest.mark.parametrize("size", [1, 4])
def test_a_pool_is_what_the_launcher_gives_on_a_host_of_that_gpu(invoke, size):
    spec, gpu = saved(LLAMA), find_gpu("l40s")
    machine = Machine([0], 1, 2**40, [int(gpu.memory_gib * 2**30)] * 8, {"cuda": ["triton"]}, has_nixl=True)
    launched = make_plan(Settings(tensor_parallel_size=size), spec, machine, on_loopback=True)
    for role, place in launched.first:
        assert Bed.calculate(gpu, spec=spec).config(SchedulingSettings(tensor_parallel_size=size), role) == place.config


def test_a_real_pool_fills_where_an_unlimited_one_flatters_and_warns(invoke):
    flags = "--prefill 0 --num-prompts 24 --random-input-len 30000 --random-output-len 800 --goodput ttft:90000"
    unlimited, real = invoke(simulate, flags), invoke(simulate, f"{flags} --gpu L40S")
    assert "Warning: KV pools are unlimited" in unlimited.printed
    assert (unlimited.result["attainment"], unlimited.result["usage"][0]["pool_tokens"]) == (1, None)
    (node,) = real.result["usage"]
    assert 0.8 * node["pool_tokens"] < node["peak_kv_tokens"] <= node["pool_tokens"] < 250_000
    assert (real.result["warnings"], real.result["costs"], real.result["attainment"] < 0.5) == ([], "calculated", True)
    assert "calculated, not measured" in real.printed
    assert "Peak KV tokens  Preemptions" in real.printed


def test_a_profiles_pools_hold_and_its_doubts_are_repeated(invoke):
    profile = Profile("m", "cpu", Costs(decode_context_s=0), pool_tokens={"decode": 320}, warnings=["It is odd."])
    save_profile(Path("p.json"), profile)
    result, printed, _ = invoke(simulate, "--profile p.json --num-prompts 8 --random-input-len 30 --prefill 0")
    assert (result["costs"], result["usage"][0]["pool_tokens"]) == ("measured", 320)
    assert result["usage"][0]["preemptions"] > 0
    assert "doubtful. It is odd." in printed
    assert "It gives context no cost" in result["warnings"][1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu V100", "'V100' is not known. Use one of H200, H100, A100-80GB, A100-40GB, L40S, L4"),
        ("--gpu H100 --profile p.json", "--profile has its own costs, and --gpu"),
        ("--model ./none", "./none does not exist"),
        ("--model . --gpu L4", "too little GPU memory"),
        ("--model . --tensor-parallel-size 3", "does not divide the model's 32 attention heads"),
    ],
)
def test_hardware_that_would_not_do_is_refused(invoke, flags, message):
    saved(MIXTRAL)
    assert message in invoke(simulate, flags).error


@pytest.mark.skipif("TRACE_DATA" not in os.environ, reason="TRACE_DATA names no folder of published configs")
@pytest.mark.parametrize("name", ["Qwen--Qwen3-30B-A3B", "Qwen--Qwen3-8B", "openai--gpt-oss-20b"])
def test_published_configs_are_simulated(invoke, name):
    config = Path(os.environ["TRACE_DATA"], "configs", f"{name}_config.json")
    result = invoke(simulate, f"--model {config} --gpu H200 --num-prompts 2 --random-output-len 9").result
    assert result["completed"] == 2
    assert 2 < result["median_itl_ms"] < 8


def test_4_bit_weights_shorten_a_step_and_leave_their_room_to_the_pool(invoke):
    flags = "--gpu L4 --num-prompts 1 --random-input-len 9"
    plain, coded = (invoke(simulate, f"{flags} {more}").result for more in ("", "--quantization int4"))
    assert 0.25 < coded["median_itl_ms"] / plain["median_itl_ms"] < 0.35
    gained_bytes = (coded["usage"][1]["pool_tokens"] - plain["usage"][1]["pool_tokens"]) * 128 * 1024
    assert gained_bytes == pytest.approx(11.3e9, rel=0.1)


def test_8_bit_kv_nearly_doubles_a_pool_and_halves_a_hand_off(invoke):
    saved(LLAMA)
    flags = "--model . --local-prefill never --link-rate 0.5 --num-prompts 1 --random-input-len 30000"
    narrow, full = (invoke(simulate, f"{flags} --kv-cache-dtype {each}").result["usage"][0] for each in ("fp8", "auto"))
    assert narrow["pool_tokens"] / full["pool_tokens"] == pytest.approx(256 / 132, rel=1e-3)
    assert full["link_busy_s"] / narrow["link_busy_s"] == pytest.approx(256 / 132, rel=0.01)


def test_8_bit_kv_is_refused_for_a_family_whose_keys_it_would_spoil(invoke):
    saved(LLAMA | {"architectures": ["Qwen2ForCausalLM"], "model_type": "qwen2"})
    assert "Drop --kv-cache-dtype" in invoke(simulate, "--model . --kv-cache-dtype fp8").error


def test_8_bit_kv_is_refused_where_the_costs_are_not_calculated(invoke):
    assert "Give --gpu or --model" in invoke(simulate, "--kv-cache-dtype int8").error
