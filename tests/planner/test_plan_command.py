import json
import random
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

from baton.cli._plan import plan
from baton.cli._simulate import simulate
from baton.core import StartupError
from baton.planner._ladder import LISTED, Climb, Ladder
from baton.planner._shapes import Shape, shapes_within
from baton.simulator import Costs, Profile, save_profile
from tests.planner.test_testbed import LLAMA, saved
from tests.stress.test_report import MARKUP

SMALL = "--num-prompts 15 --random-input-len 3000 --random-output-len 6"
TARGETS = "--goodput ttft:500 tpot:12"
LARGE = LLAMA | {"num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}


@pytest.fixture
def planned(invoke):
    def run(flags, model="."):
        return CliRunner().invoke(plan, [*shlex.split(flags), model], catch_exceptions=False)

    save_profile(Path("p.json"), Profile(".", pool_tokens={"prefill": 500_000, "decode": 500_000}))
    saved(LLAMA)
    return run


@pytest.mark.parametrize("seed", range(30))
def test_the_ladder_lists_the_best_shapes_whatever_the_guesses_and_the_order(seed):
    rng = random.Random(seed)
    true = dict(enumerate(rng.sample(range(-30, 30), rng.randint(1, 25))))
    ladder = Ladder({key: Climb(rung + rng.randint(-15, 15), key % 4 > 0) for key, rung in true.items()})
    while trials := ladder.open_trials():
        key, rung = rng.choice(trials[:3])
        ladder.climbs[key].passed[rung] = rung <= true[key]
    ranked = sorted(true, key=true.get, reverse=True)
    kinds = [[key for key in ranked if (key % 4 > 0) == kind][:1] for kind in (True, False)]
    assert ladder.listed() == [key for key in ranked if key in ranked[:LISTED] + kinds[0] + kinds[1]]
    assert all(ladder.climbs[key].met == true[key] for key in ladder.listed())


def test_every_shape_that_fills_the_devices_is_a_candidate():
    found = set(shapes_within(5, {"prefill": [1, 2], "decode": [2]}))
    assert found == {Shape(0, 2, 2, 2), Shape(1, 2, 1, 2), Shape(3, 1, 1, 2), Shape(1, 1, 2, 2)}


@pytest.mark.slow
def test_a_plan_finds_what_a_sweep_of_every_shape_does(planned, invoke):
    shapes = json.loads(planned(f"--profile p.json --devices 4 {SMALL} {TARGETS} --json").stdout)["shapes"]
    rates = {}
    for prefill in range(4):
        flags = (
            f"--profile p.json --prefill {prefill} --decode {4 - prefill} {SMALL} {TARGETS} --sweep --request-rate 9"
        )
        rates[prefill] = invoke(simulate, flags).result["sweep"]["max_rate"]
    assert shapes[0]["prefill"] == max(rates, key=rates.get)
    for shape in shapes:
        assert shape["max_rate"] == pytest.approx(rates[shape["prefill"]], rel=0.11)


@pytest.mark.slow
def test_a_plan_finds_the_best_sizes_too(planned, invoke):
    best = json.loads(planned(f"--gpu H100 --devices 3 {SMALL} {TARGETS} --json").stdout)["shapes"][0]
    rates = {}
    for shape in shapes_within(3, {"prefill": [1, 2], "decode": [1, 2]}):
        flags = f"--gpu H100 --model . {shlex.join(shape.flags)} {SMALL} {TARGETS} --sweep --request-rate 9"
        rates[str(shape)] = invoke(simulate, flags).result["sweep"]["max_rate"]
    assert len(rates) > LISTED + 1
    assert rates[best["name"]] == pytest.approx(max(rates.values()), rel=0.05)


def test_a_plan_has_commands_and_flags_that_run_and_a_report(planned, invoke):
    flags = f"--gpu h100 --devices 2 {SMALL} {TARGETS} --link-rate 25 --no-enable-prefix-caching --json --report r.html"
    whole = json.loads(planned(flags, "config.json").stdout)
    assert (whole["version"], whole["costs"]) == (1, "calculated")
    assert {(each["prefill"], each["decode"], each["decode_size"]) for each in whole["shapes"]} == {
        (1, 1, 1),
        (0, 2, 1),
        (0, 1, 2),
    }
    assert (rates := [each["max_rate"] for each in whole["shapes"]]) == sorted(rates, reverse=True)
    split = next(each for each in whole["shapes"] if each["prefill"])
    assert split["command"] == "baton up . --prefill 1 --decode 1 --no-enable-prefix-caching --kv-transport nixl"
    again = f"{shlex.join(split['simulate_flags'])} {SMALL} {TARGETS} --num-prompts 150 --request-rate"
    met, missed = (invoke(simulate, f"{again} {share * split['max_rate']}").result["attainment"] for share in (0.9, 2))
    assert met >= 0.9 > missed
    assert 'aria-label="Goodput by shape"' in Path("r.html").read_text()


def test_a_slow_link_is_named_and_the_plan_says_not_to_split(planned):
    flags = f"--profile p.json --devices 2 {SMALL} --goodput ttft:900 tpot:300 --link-rate 0.5 --local-prefill never"
    printed = planned(f"{flags} --report r.html", MARKUP).output
    assert "the link" in next(line for line in printed.splitlines() if line.startswith("1 x 1 + 1 x 1"))
    assert "Do not split: the best split carries" in printed
    assert "The costs were measured" in printed
    assert "<script>" not in Path("r.html").read_text()


def test_a_slow_link_is_not_blamed_for_a_decode_node_that_cannot_keep_up(planned):
    flags = "--num-prompts 6 --random-input-len 20 --random-output-len 100 --goodput e2el:900"
    limited = "--link-rate 0.2 --local-prefill never --decode-set max-num-seqs=1 --burstiness 1e9"
    shapes = json.loads(planned(f"--profile p.json --devices 2 {flags} {limited} --json").stdout)["shapes"]
    assert [each["limit"] for each in shapes] == ["compute"] * 2


def test_a_small_pool_is_named(planned):
    flags = "--num-prompts 9 --random-input-len 900 --random-output-len 40 --goodput ttft:300 --num-blocks 64"
    assert "KV memory" in planned(f"--profile p.json --devices 1 {flags}").stdout


def test_without_devices_it_finds_the_fewest_for_the_rate(planned):
    # A node serves ten evenly spaced prompts a second.
    save_profile(Path("p.json"), Profile(".", costs=Costs(step_s=1e-6, token_s=1e-3, prefill_pair_s=0)))
    flags = "--num-prompts 12 --random-input-len 100 --random-output-len 1 --burstiness 1e9 --goodput ttft:150"
    printed = planned(f"--profile p.json {flags} --request-rate 25").stdout
    assert "The fewest devices that carry the workload's 25 requests a second: 3." in printed


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpu H100 --devices 1 --goodput ttft:9000", "needs at least 2 devices.* works is --devices 2"),
        ("--gpu L4 --num-blocks 40000 --devices 8 --goodput ttft:9", "fits no shape.* It fits with --gpu H200 or H100"),
        ("--gpu H100 --devices 2 --goodput tpot:20", r"tpot is 2\d ms.* --goodput tpot:3\d\. .* give --devices 4"),
        ("--gpu H100 --devices 2 --goodput tpot:99 --random-input-len 99000", "longer than a KV pool"),
        ("--gpu H100 --goodput tpot:99", "Give --devices, or a rate"),
        ("--gpu H100 --devices 8", "needs latency targets"),
        ("--devices 8 --goodput tpot:99", "Name the hardware"),
        ("--gpu H100 --devices 8 --goodput tpot:99 --decode-set tensor-parallel-size=2", "A plan chooses"),
    ],
)
def test_what_cannot_work_gets_the_reason_and_the_nearest_that_does(planned, flags, message):
    saved(LARGE)
    with pytest.raises(StartupError, match=message):
        planned(flags)
