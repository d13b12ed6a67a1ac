"""One prefill node and one decode node against two colocated ones, and the calibrated simulator against both."""

import asyncio
import os
from pathlib import Path

from baton.core import BatonError
from benchmarks.cluster import Cluster, baton_up
from benchmarks.command import BATON, run_baton, table

TRACE = "azure/AzureLLMInferenceTrace_conv.csv"
_WORKLOAD = "--num-prompts=100 --length-scale=0.25 --goodput ttft:4000 tpot:100"
_SPEEDS = "0.5", "1.5"  # Of the trace's own: one that two cores can serve, and one that they cannot.
_RESULTS = Path("build/split")
_PROFILE = Path("build/profile.json")
SHAPES = {
    "1+1-never": ["--local-prefill=never"],
    "1+1-auto": [],
    "colocated": ["--prefill=0", "--decode=2"],
}
_FIGURES = "request_goodput", "output_throughput", "median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_itl_ms"


async def run() -> None:
    if "TRACE_DATA" not in os.environ:
        print(f"Skipped: TRACE_DATA names no folder with {TRACE}")
        return
    workload = f"--dataset-path={Path(os.environ['TRACE_DATA'], TRACE)}", *_WORKLOAD.split()
    os.makedirs(_RESULTS, exist_ok=True)
    with table(["Cluster", "Speed", "Run"], _FIGURES) as results:
        for name, shape in SHAPES.items():
            async with baton_up("--no-enable-log-requests", *shape) as cluster:
                if not results:
                    await calibrate(cluster, _PROFILE)
                for speed in _SPEEDS:
                    paced = *workload, f"--time-scale={speed}"
                    real = "stress", f"--base-url={cluster.url}", "--ignore-eos", *paced
                    results[name, speed, "real"] = await run_baton(*real, keep=_RESULTS / f"{name}-at-{speed}.json")
                    simulated = "simulate", f"--profile={_PROFILE}", *shape, *paced
                    results[name, speed, "simulated"] = await run_baton(*simulated)
    print(f"\nFor plots: baton report {_RESULTS}/*.json")


async def calibrate(cluster: Cluster, profile: Path) -> None:
    flags = f"--base-url={cluster.url}", f"--address=127.0.0.1:{cluster.admin_port}", f"--output={profile}"
    if await (await asyncio.create_subprocess_exec(BATON, "calibrate", *flags)).wait():
        raise BatonError("`baton calibrate` failed.")
