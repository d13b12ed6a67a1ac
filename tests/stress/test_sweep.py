import numpy as np
import pytest

from baton.cli._simulate import simulate
from baton.stress import Row, Workload, due_times, pack_ids

QUEUE = "--num-prompts 40 --random-input-len 1000 --random-output-len 1 --local-prefill never"


@pytest.mark.parametrize("start", [2, 200])
def test_a_sweep_finds_a_known_capacity_from_below_and_from_above(invoke, start):
    # Evenly spaced prompts of 37.7 ms each, one a step: above 26.5 a second a queue builds.
    flags = f"{QUEUE} --max-num-seqs 1 --burstiness 1e9 --sweep --goodput ttft:39 --request-rate {start}"
    result, printed, _ = invoke(simulate, flags)
    assert 26.5 / 1.06 < result["sweep"]["max_rate"] < 26.5 < result["sweep"]["missed_rate"] * 1.02
    assert result["request_throughput"] == pytest.approx(result["sweep"]["max_rate"], rel=0.01)
    assert f"is {result['sweep']['max_rate']:.3f} requests/s" in printed


@pytest.mark.parametrize("target_ms", [pytest.param(150, marks=pytest.mark.slow), 1500])
def test_a_swept_rate_holds_for_ten_times_as_long_with_other_arrivals(invoke, target_ms):
    # The cluster serves 26.5 a second. At twice that, 60 prompts are over before any has waited for 1.5 s.
    flags = f"{QUEUE} --max-num-seqs 1 --goodput ttft:{target_ms}"
    sweep = invoke(simulate, f"{flags} --num-prompts 60 --sweep --request-rate 20").result["sweep"]
    assert sweep["confirmed"]
    assert {150: 14, 1500: 23}[target_ms] < sweep["max_rate"] < 27
    longer = invoke(simulate, f"{flags} --num-prompts 600 --seed 1 --request-rate {0.95 * sweep['max_rate']}").result
    assert longer["attainment"] >= 0.9


def test_without_long_runs_a_growing_queue_still_rules_a_rate_out(invoke):
    flags = f"{QUEUE} --max-num-seqs 1 --burstiness 1e9 --goodput ttft:9000 --sweep --request-rate 20 --confirm 1"
    result, printed, _ = invoke(simulate, flags)
    assert result["sweep"]["max_rate"] == pytest.approx(26.5, rel=0.09)
    assert "100.0% of 40 met" in next(line for line in printed.splitlines() if "the queue kept growing" in line)
    assert "No longer run has confirmed it" in printed


def test_the_laps_of_a_repeated_workload_follow_each_other_and_share_no_prefix():
    rows = Workload([Row(512, 1, 0.0, pack_ids([7])), Row(512, 1, 3.0, pack_ids([7]))], "").repeated(2).rows
    first, second, third, fourth = (next(row.pieces(512)) for row in rows)
    assert first == second != third == fourth
    assert [row.time_s for row in rows] == [0, 3, 6, 9]


def test_a_sweep_stretches_a_traces_own_times_and_leaves_out_rows_that_cannot_run(invoke):
    file = "time_s,input_len,output_len\n0,1000,1\n1,1000,1\n5,9,0\n10,1000,1\n"
    result = invoke(simulate, "--sweep --attainment 1 --goodput ttft:39", file).result
    assert (result["sweep"]["trials"][0]["rate"], result["skipped"]) == (0.2, 1)
    # The first two rows must stay one prefill apart.
    assert result["sweep"]["max_rate"] == pytest.approx(0.2 / 0.0377, rel=0.06)


def test_a_run_too_short_to_queue_claims_no_limit(invoke):
    result, printed, _ = invoke(simulate, "--num-prompts 3 --sweep --goodput ttft:9000")
    assert result["sweep"]["missed_rate"] is None
    assert "the limit was not found" in printed


@pytest.mark.parametrize("burstiness", [0.25, 1, 4])
def test_arrivals_have_the_rate_and_the_burstiness_asked_for(burstiness):
    gaps = np.diff(due_times([Row(1, 1)] * 20_000, 50, burstiness, 1, seed=3))
    assert (gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx((1 / 50, burstiness**-0.5), rel=0.05)
