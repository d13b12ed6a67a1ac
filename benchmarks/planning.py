"""How long `baton plan` takes, and whether its rates hold."""

import asyncio
import json
import os
import time
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any

from baton.core import BatonError
from benchmarks.command import BATON, run_baton
from benchmarks.split import TRACE

_CONFIG = "configs/meta-llama--Meta-Llama-3.1-70B_config.json"
_ROWS = 2000
_LONGER = Path("build/longer.csv")


async def large() -> None:
    if "TRACE_DATA" not in os.environ:
        print(f"Skipped: TRACE_DATA names no folder with {TRACE} and {_CONFIG}")
        return
    data, targets = Path(os.environ["TRACE_DATA"]), ["--goodput", "ttft:1000", "tpot:50"]
    started_s = time.perf_counter()
    flags = f"--dataset-path={data / TRACE}", f"--num-prompts={_ROWS}", *targets
    shapes = await _plan(str(data / _CONFIG), "--gpu=H100", "--devices=16", *flags)
    print(f"Planning a 70B model on 16 H100s took {time.perf_counter() - started_s:.0f} s")
    own_rate = _ten_times(data / TRACE)

    async def check(shape: dict[str, Any]) -> None:
        paced = f"--dataset-path={_LONGER}", f"--time-scale={0.95 * shape['max_rate'] / own_rate}", *targets
        result = await run_baton("simulate", *shape["simulate_flags"], *paced)
        print(f"{shape['name']}: {shape['max_rate']:.1f} a second. In the long run, {result['attainment']:.1%} met")

    await asyncio.gather(check(shapes[0]), check(next(each for each in shapes if not each["prefill"])))


def _ten_times(trace: Path) -> float:
    """Write the planned rows ten times over, with their own arrivals. Return their rate."""
    rows = [line.split(",", 1) for line in trace.read_text().splitlines()[1 : 1 + _ROWS]]
    times_s = [(datetime.fromisoformat(when) - datetime.fromisoformat(rows[0][0])).total_seconds() for when, _ in rows]
    rate = (_ROWS - 1) / times_s[-1]
    laps = product(range(10), zip(times_s, rows, strict=True))
    lines = (f"{lap * _ROWS / rate + time_s},{lengths}" for lap, (time_s, (_, lengths)) in laps)
    os.makedirs(_LONGER.parent, exist_ok=True)
    _LONGER.write_text("\n".join(["time_s,input_len,output_len", *lines]))
    return rate


async def _plan(*arguments: str) -> list[dict[str, Any]]:
    pipes: dict[str, Any] = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(BATON, "plan", *arguments, "--json", **pipes)
    printed, said = await process.communicate()
    if process.returncode:
        raise BatonError(f"`baton plan` failed.\n{said.decode()}")
    shapes: list[dict[str, Any]] = json.loads(printed)["shapes"]
    return shapes
