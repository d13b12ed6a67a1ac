import asyncio
import contextlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from baton.cli._calibrate import _sizes, calibrate
from baton.cli._simulate import simulate
from baton.core import BatonError
from baton.simulator import Costs, Profile, bare_slice, load_profile, prompt_steps, save_profile
from baton.simulator._fit import Observation, doubts, fit, typical
from baton.simulator.calibration import Calibration
from baton.stress import Timing
from baton.stress.client import Client
from baton.v1 import admin_pb2
from tests.marked_engine import MarkedEngine

TRUE = Costs(step_s=0.02, token_s=2e-3, prefill_pair_s=1e-6, decode_context_s=3e-6, sample_s=1e-3, latency_s=2e-3)
TRUE = replace(TRUE, all_reduce_s=0, all_reduce_token_s=0, kv_heads=0)


def observed(costs, prefill_size=1, decode_size=1):
    prefills = [Observation("", prompt_steps(0, tokens, 512), 4, 0) for tokens in (32, 256, 1024, 2048)]
    decodes = [
        Observation("", [[bare_slice(n - 1, n)] * streams], 0, 0) for streams, n in ((1, 40), (16, 40), (4, 1000))
    ]
    sized = [each._replace(size=prefill_size) for each in prefills] + [e._replace(size=decode_size) for e in decodes]
    return [each._replace(seconds=each.predict_s(costs)) for each in sized]


@pytest.mark.parametrize("sizes", [(1, 1), (2, 8)])
def test_the_fit_recovers_the_costs_behind_its_observations(sizes):
    assert asdict(fit(observed(TRUE, *sizes))) == pytest.approx(asdict(TRUE))


def test_slow_spells_in_two_rounds_of_five_change_nothing():
    calm = [each._replace(what=str(number)) for number, each in enumerate(observed(TRUE))]
    slow = [each._replace(seconds=each.seconds * (1 + number % 3)) for number, each in enumerate(calm)]
    assert typical([*slow, *calm, *calm, *slow, *calm]) == calm


async def test_tokens_that_were_read_all_at_once_time_nothing():
    class Stalled(Calibration):
        is_crowded = False

        async def _stream(self, prompt_len, tokens, on_text=None):
            return Timing(2, prompt_len, [4 if self.is_crowded else 3])

        @contextlib.asynccontextmanager
        async def _streaming(self, streams, prompt_len):
            self.is_crowded = True
            yield [Timing(0, prompt_len, [1] * 30 + [2.5, 3] * (streams > 2))] * streams

    calibration = Stalled(SimpleNamespace(max_model_len=None), 1, 1, 512, print)
    assert await calibration._crowding() == (1, 1)
    assert await calibration._decode_step(2, 8) is None


async def test_a_hand_offs_cost_is_what_it_adds_to_a_burst_even_on_a_machine_that_is_slowing_down():
    class Slowing(Calibration):
        requests = 0

        async def _stream(self, prompt_len, tokens, on_text=None):
            burst, place = divmod(self.requests, 16)
            self.requests += 1
            return Timing(0, prompt_len, [(1 + place) * (0.01 + 0.001 * burst + 0.004 * (tokens > 1))])

        def _streaming(self, streams, prompt_len):
            return contextlib.nullcontext()

    calibration = Slowing(SimpleNamespace(max_model_len=None), 1, 1, 512, print)
    assert await calibration._handoff_s(most_streams=32) == pytest.approx(0.004)
    assert await calibration._handoff_s(most_streams=4) == 0


def test_the_fit_makes_no_cost_negative():
    costs = fit(observed(replace(TRUE, sample_s=-5e-4)))
    assert min(asdict(costs).values()) == costs.sample_s == 0
    assert costs.token_s == pytest.approx(TRUE.token_s, rel=0.3)


@pytest.mark.slow
async def test_a_real_clusters_profile_drives_the_simulator(make_rig, invoke):
    async with make_rig(max_model_len=128) as rig:
        for dials in rig.dials.values():
            dials.step_s.value = 0.004
        flags = ["--base-url", rig.url, "--address", rig.admin_address]
        outcome = await asyncio.to_thread(CliRunner().invoke, calibrate, flags, catch_exceptions=False)
        await rig.until_idle()
    profile = json.loads(Path("baton-profile.json").read_text())
    assert (profile["version"], profile["model"], profile["device"]) == (1, "acme/rig", "cpu")
    assert profile["sizes"] == {"prefill": 1, "decode": 1}
    assert profile["kv_token_bytes"] == MarkedEngine.shape.token_bytes
    assert profile["costs"]["transfer_token_s"] > 0
    assert profile["pool_tokens"].keys() == {"prefill", "decode"}
    assert "A decode step of 32, after prompts of 1 tokens" in outcome.stdout
    result = invoke(simulate, "--profile baton-profile.json --num-prompts 4 --random-input-len 9").result
    assert result["median_itl_ms"] > 3


def test_a_profile_sets_the_costs_and_the_devices_defaults(invoke):
    costs = Costs(step_s=1, token_s=0, prefill_pair_s=0, decode_context_s=0, sample_s=0.25, crowding=0.5, latency_s=0)
    save_profile(Path("profile.json"), Profile("m", "cpu", costs))
    flags = "--profile profile.json --prefill 0 --decode 2 --random-input-len 1024 --random-output-len 1 --num-prompts"
    # Two steps of a CPU's 512 tokens, of which the second draws a token.
    assert invoke(simulate, f"{flags} 1").result["max_ttft_ms"] == pytest.approx(2250)
    assert invoke(simulate, f"{flags} 2").result["max_ttft_ms"] == pytest.approx(2250 * 1.5)


def test_ranks_divide_a_step_and_add_all_reduces_and_each_role_has_its_own_size(invoke):
    costs = Costs(step_s=1, token_s=0.01, prefill_pair_s=0, decode_context_s=0.02, latency_s=0, transfer_token_s=0.1)
    costs = replace(costs, all_reduce_s=0.05, all_reduce_token_s=0.002, kv_heads=4)
    save_profile(Path("profile.json"), Profile("m", "cuda", costs))
    flags = "--profile profile.json --local-prefill never --num-prompts 1 --random-input-len 100 --random-output-len 2"
    for prefill, decode, prompt_s, transfer_s, step_s in [
        (1, 1, 1 + 1 + 2, 10, 1 + 0.01 + 2.02),
        (2, 1, 0.55 + 0.7 + 1, 10, 1 + 0.01 + 2.02),
        (2, 8, 0.55 + 0.7 + 1, 5, 0.475 + 0.00475 + 0.505),
        (8, 8, 0.475 + 0.475 + 0.5, 2.5, 0.475 + 0.00475 + 0.505),  # Eight ranks have only four KV heads to divide.
    ]:
        sizes = f"--tensor-parallel-size {decode} --prefill-set tensor-parallel-size={prefill}"
        result = invoke(simulate, f"{flags} {sizes}").result
        assert result["max_ttft_ms"] == pytest.approx(1000 * prompt_s)
        # The link starts on the KV an eighth of the way through the prompt's step.
        assert result["max_itl_ms"] == pytest.approx(1000 * (transfer_s - 7 / 8 * prompt_s + step_s))


def test_a_profile_from_before_ranks_is_read_and_warns_when_it_is_scaled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    costs = dict.fromkeys(["token_s", "prefill_pair_s", "decode_context_s", "sample_s", "crowding", "jitter_s"], 0)
    costs |= {"step_s": 1, "transfer_token_s": 0, "latency_s": 0, "restart_s": 5}
    Path("profile.json").write_text(json.dumps({"version": 1, "model": "m", "device": "cpu", "costs": costs}))
    assert load_profile(Path("profile.json")).costs.split(4).step_s == 0.25
    for size in 1, 4:
        flags = f"--profile profile.json --num-prompts 1 --decode-set tensor-parallel-size={size}"
        outcome = CliRunner().invoke(simulate, flags.split(), catch_exceptions=False)
        assert ("decode nodes with --tensor-parallel-size 1" in outcome.stderr) == (size == 4)


def test_nodes_of_one_role_with_unequal_sizes_are_not_calibrated():
    nodes = [admin_pb2.NodeStatus(role="decode", tensor_parallel_size=size) for size in (4, 2)]
    with pytest.raises(BatonError, match=r"decode nodes have unequal numbers of ranks, \[2, 4\]"):
        _sizes(admin_pb2.StatusResponse(nodes=nodes))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 7', "has version 7"),
        ('"step_s"', '"stepp_s"', "it has no step_s"),
        ('"step_s": ', '"step_s": -', "step_s is -0.007, and must be from 0"),
        ('"cuda"', '"tpu"', "device"),
        ('"all_reduce_s"', '"allreduce_s"', "'allreduce_s' is not one of the costs"),
        ('"sizes": {}', '"sizes": {"decode": 0}', "sizes"),
    ],
)
def test_a_wrong_profile_is_refused(invoke, old, new, message):
    save_profile(path := Path("profile.json"), Profile())
    path.write_text(path.read_text().replace(old, new))
    assert message in invoke(simulate, "--profile profile.json").error


@pytest.mark.parametrize(("kv_token_bytes", "rate", "transfer_s"), [(10**6, 0.1, 1), (10**6, 0.5, 0.2), (10**7, 1, 1)])
def test_a_link_rate_replaces_a_profiles_own(invoke, kv_token_bytes, rate, transfer_s):
    costs = Costs(step_s=1e-6, token_s=0, prefill_pair_s=0, decode_context_s=0, latency_s=0)
    save_profile(Path("profile.json"), Profile("m", "cuda", costs, kv_token_bytes=kv_token_bytes))
    flags = f"--profile profile.json --link-rate {rate} --num-prompts 1 --random-input-len 100 --random-output-len 2"
    assert invoke(simulate, flags).result["max_itl_ms"] == pytest.approx(1000 * transfer_s, rel=1e-3)


def test_a_link_rate_is_refused_with_a_profile_that_lacks_the_size_of_kv(invoke):
    save_profile(path := Path("profile.json"), Profile())
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "kv_token_bytes"}))
    assert "--link-rate needs the size of a token's KV" in invoke(simulate, f"--profile {path} --link-rate 1").error


@pytest.mark.parametrize("rate", ["0", "-1", "nan", "inf", "1e-300", "12500000000"])
def test_an_impossible_link_rate_is_refused(invoke, rate):
    assert "must be from 0.001 to 10000 gigabytes a second" in invoke(simulate, f"--link-rate {rate}").error


@pytest.mark.parametrize(
    ("flags", "said"), [("", True), ("--link-rate 1", False), ("--profile p.json", False), ("--prefill 0", False)]
)
def test_a_simulation_says_when_its_link_is_only_assumed(invoke, flags, said):
    save_profile(Path("p.json"), Profile())
    assert ("14 times as fast as gRPC's" in invoke(simulate, f"--num-prompts 1 {flags}").printed) == said


def test_a_poor_fit_and_unsteady_rounds_are_each_doubted():
    calm = [each._replace(what=str(number)) for number, each in enumerate(observed(TRUE))]
    unsteady = [each._replace(seconds=each.seconds * factor) for factor in (0.5, 0.8, 1, 1.2, 2) for each in calm]
    assert doubts(calm * 5, TRUE) == []
    assert doubts(unsteady, TRUE) == ["Its measurements varied by 50% between rounds. Calibrate on a quiet machine."]
    assert "Its fit is off" in doubts(calm * 5, replace(TRUE, step_s=1))[0]


class Exact(Calibration):
    async def _stream(self, prompt_len, tokens, on_text=None):
        assert prompt_len + tokens <= self.pool_tokens
        first_s = Observation("", prompt_steps(0, prompt_len, 512), 2, 0).predict_s(TRUE)
        return Timing(0, prompt_len, [first_s])

    @contextlib.asynccontextmanager
    async def _streaming(self, streams, prompt_len):
        assert streams * (prompt_len + 30) <= self.pool_tokens
        step_s = TRUE.of_step([bare_slice(prompt_len + 14, prompt_len + 15)] * streams)
        yield [Timing(0, prompt_len, [step_s * at for at in range(30)])] * streams


async def test_calibration_asks_for_no_more_than_a_small_pool_holds():
    measured = await Exact(Client(None, "", "m", 8192), 0, 1, 512, lambda *_: None, pool_tokens=256).run()
    assert (measured.costs.step_s, measured.warnings) == (pytest.approx(TRUE.step_s, rel=0.02), [])


async def test_a_profile_is_doubted_if_the_long_streams_never_ran_together():
    class Apart(Exact):
        async def _decode_step(self, streams, prompt_len):
            return await super()._decode_step(streams, prompt_len) if prompt_len < 2048 else None

    measured = await Apart(Client(None, "", "m", 8192), 0, 1, 512, lambda *_: None).run()
    assert measured.warnings == ["No decode step was timed after prompts of over 256 tokens. Use fewer decode nodes."]


@pytest.mark.parametrize(("length", "context", "longest"), [(8192, None, 2048), (1000, None, 500), (8192, 6000, 6000)])
async def test_calibration_times_long_contexts_and_so_finds_their_cost(length, context, longest):
    measured = await Exact(Client(None, "", "m", length), 0, 1, 512, lambda *_: None, context=context).run()
    assert f"A decode step of 4, after prompts of {longest} tokens" in [each.what for each in measured.observations]
    assert measured.costs.decode_context_s == pytest.approx(TRUE.decode_context_s, rel=0.02)


def test_a_step_is_crowded_only_while_another_node_works(invoke):
    costs = Costs(step_s=0, token_s=0.01, prefill_pair_s=0, decode_context_s=0, crowding=1, latency_s=0)
    save_profile(Path("profile.json"), Profile("m", "cpu", costs))
    file = "time_s,input_len,output_len\n0,400,1\n1,50,1\n"
    result = invoke(simulate, "--profile profile.json --prefill 0 --decode 2", file).result
    # The short prompt takes a second, in which the long one gets half a second's work done.
    assert result["max_ttft_ms"] == pytest.approx(4500, abs=260)
    save_profile(Path("profile.json"), Profile("m", "cpu", replace(costs, step_s=1, uncrowded_share=0.75)))
    flags = "--profile profile.json --prefill 0 --decode 2 --num-prompts 2 --random-input-len 100 --random-output-len 1"
    assert invoke(simulate, flags).result["max_ttft_ms"] == pytest.approx(1000 * (0.75 + 2 * 1.25))


@pytest.mark.parametrize(
    ("shape", "ttft_s", "longest_gap_s"), [("--local-prefill never", 1.25, 1.25), ("--prefill 0 --decode 2", 1, 1)]
)
def test_a_hand_off_lengthens_the_running_step_of_each_of_its_nodes(invoke, shape, ttft_s, longest_gap_s):
    costs = Costs(step_s=1, token_s=0, prefill_pair_s=0, decode_context_s=0, transfer_token_s=0, latency_s=0)
    save_profile(Path("profile.json"), Profile("m", "cpu", replace(costs, handoff_s=0.25)))
    # The decode node is idle during the first hand-off, and runs the first request's eight steps during the second.
    result = invoke(simulate, f"--profile profile.json {shape}", "time_s,input_len,output_len\n0,9,9\n3.3,9,2\n").result
    assert result["mean_ttft_ms"] == pytest.approx(1000 * ttft_s)
    assert result["duration"] == pytest.approx(ttft_s + 7 + longest_gap_s)


def test_a_request_lengthens_the_running_step_of_the_node_that_it_goes_to(invoke):
    costs = Costs(step_s=1, token_s=0, prefill_pair_s=0, decode_context_s=0, latency_s=0, dispatch_s=0.25)
    save_profile(Path("profile.json"), Profile("m", "cpu", costs))
    file = "time_s,input_len,output_len\n0,9,5\n2.5,9,1\n"
    result = invoke(simulate, "--profile profile.json --prefill 0", file).result
    assert (result["duration"], result["max_itl_ms"]) == pytest.approx((5.25, 1250))
