"""`baton simulate`."""

import contextlib
import math
import random
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import click

from baton.cli._options import given, setting_options
from baton.cli._sources import load_settings
from baton.cli._summary import print_result, print_trial
from baton.cli._table import print_table
from baton.cli._testbed_flags import choose_testbed, describe_testbed, testbed_options
from baton.cli._workload_flags import (
    FILE,
    Flags,
    WorkloadCommand,
    arrival_times,
    check_flags,
    describe,
    drop_unrunnable,
    is_closed_loop,
    load_workload,
    make_sweep,
    saved_settings,
    workload_options,
)
from baton.core import ROLES, Role, StartupError
from baton.planner import Testbed
from baton.settings import SchedulingSettings
from baton.simulator import Replay, SimulatedLeader, usage
from baton.stress import Tokenizer, Workload, save, summarise
from controller.elasticity import STARTUP_S


@click.command(cls=WorkloadCommand, context_settings={"show_default": True})
@workload_options
@click.option("--seed", type=int, default=0, help="One seed gives one run.")
@click.option("--model", help="Calculate costs and pools from this model's config.json. Default: one of 8B.")
@testbed_options
@click.option("--faults", type=click.IntRange(0, 10**4), default=0, help="Random crashes, freezes and partitions.")
@click.option("--urgent-share", type=float, default=0.0, help="The share of the requests that go before the rest.")
@click.option("--startup-time", type=float, default=STARTUP_S, help="Seconds until a node that is added serves.")
@click.option("--step-log", type=FILE, help="Write a JSON line for each step.")
@setting_options(SchedulingSettings)
def simulate(**flags: Any) -> None:
    """Run a workload on a simulated cluster, with the real scheduling code and no model."""
    chosen = {name: flags[name] for name in SchedulingSettings.model_fields}
    settings = load_settings(SchedulingSettings, given(chosen), variables={})
    if settings.prefill == "auto":
        raise StartupError("--prefill auto goes by a host's devices, and a simulated cluster has none. Give a number.")
    if not 0 <= flags["urgent_share"] <= 1:
        raise StartupError(f"--urgent-share is {flags['urgent_share']:g}, and must be from 0 to 1.")
    if flags["urgent_share"] and settings.scheduling_policy != "priority":
        raise StartupError("--urgent-share needs --scheduling-policy priority.")
    if not 0 <= flags["startup_time"] <= 3600:
        raise StartupError(f"--startup-time is {flags['startup_time']:g}, and must be from 0 to 3600 seconds.")
    settings.check_elasticity(sum(map(settings.count, ROLES)))
    result_path = check_flags(flags, "profile", "step_log")
    if flags["sweep"] and flags["step_log"]:
        raise StartupError("--step-log records one run, and --sweep makes many. Drop one of them.")
    testbed = choose_testbed(flags, flags["model"])
    warnings = testbed.warnings(settings)
    tokenizer = Tokenizer(flags["tokenizer"], download=True) if flags["tokenizer"] else None
    workload = load_workload(flags, tokenizer, testbed.max_model_len(settings))
    due_s = arrival_times(flags, workload)
    server = f"simulated with {testbed.origin} costs, " + " + ".join(_describe_nodes(settings, role) for role in ROLES)
    server += f", with KV links of {flags['link_rate']:g} GB/s" if flags["link_rate"] else ""
    about = {"workload": describe(flags, workload, due_s), "model": testbed.profile.model, "server": server}
    click.echo(f"{about['workload']}\n{describe_testbed(flags, testbed, is_split=bool(settings.prefill))}")
    run = _sweep if flags["sweep"] else _run
    result: dict[str, Any] = run(flags, settings, testbed, workload, due_s) | about
    result |= {"costs": testbed.origin, "warnings": warnings, "settings": saved_settings(flags)}
    _print(result)
    if result_path:
        save(result_path, result)


def _print(result: dict[str, Any]) -> None:
    for fault in result["faults"]:
        click.echo(fault)
    if planner := result.get("planner"):
        for decision in planner["decisions"]:
            click.echo(f"At {decision['time_s']:.0f} s: {decision['reason']}")
        for note in planner["notes"]:
            click.echo(note)
        click.echo(f"Node-hours, with start-up and draining: {result['node_hours']:.3f}")
    print_result(result | result.get("closed_loop", {}))
    if "urgent" in result:
        click.echo("\nThe urgent requests alone:")
        print_result(result["urgent"])
    rows = []
    for node, used in zip(result["nodes"], result["usage"], strict=True):
        share = f" ({used['peak_kv_tokens'] / used['pool_tokens']:.0%})" if used["pool_tokens"] else ""
        rows.append([*node.values(), f"{used['peak_kv_tokens']}{share}", used["preemptions"]])
    click.echo()
    print_table(["Node", "Prefilled", "Decoded", "Peak KV tokens", "Preemptions"], rows)


def _describe_nodes(settings: SchedulingSettings, role: Role) -> str:
    return f"{settings.count(role)} {role}" + f" of {settings.size(role)} ranks" * (settings.size(role) > 1)


def _sweep(
    flags: Flags, settings: SchedulingSettings, testbed: Testbed, workload: Workload, _: list[float]
) -> dict[str, Any]:
    # They would miss the targets at any rate.
    workload, skips = drop_unrunnable(workload, testbed.max_model_len(settings))
    sweep = make_sweep(flags, workload)
    for trial in sweep.trials():
        sweep.record(trial, result := _run(flags, settings, testbed, trial.workload, trial.due_s))
        print_trial(trial.rate, result)
    return (sweep.result() or {}) | {"skipped": sum(skips.values()), "skips": skips}


def _run(
    flags: Flags, settings: SchedulingSettings, testbed: Testbed, workload: Workload, due_s: list[float]
) -> dict[str, Any]:
    cluster = testbed.cluster(settings, flags["seed"])
    count = len(workload.rows)
    urgent = set(
        random.Random(f"urgent {flags['seed']}").sample(range(count), math.ceil(flags["urgent_share"] * count))
    )
    with _create(flags["step_log"]) if flags["step_log"] else contextlib.nullcontext() as step_log:
        replay = Replay(
            cluster,
            workload.rows,
            due_s,
            hash_id_tokens=workload.hash_id_tokens,
            max_model_len=testbed.max_model_len(settings),
            max_concurrency=flags["max_concurrency"],
            step_log=step_log,
            urgent=urgent,
        )
        replay.add_faults(flags["faults"], flags["seed"])
        leader = SimulatedLeader(cluster, settings, max(due_s), flags["startup_time"]) if settings.is_planned else None
        replay.run()
    nodes = [
        {"id": name, "prefill_tokens": replay.prefilled[name], "decode_tokens": replay.decoded[name]}
        for name, *_ in usage(cluster)
    ]
    result = summarise(replay.timings, flags["goodput"]) | {"faults": replay.faults, "nodes": nodes}
    result["usage"] = [each._asdict() for each in usage(cluster)]
    result["node_hours"] = cluster.fleet.node_seconds / 3600
    if leader:
        decisions = [{"time_s": at_s, **shape._asdict(), "reason": text} for at_s, (shape, text) in leader.decisions]
        result["planner"] = {"decisions": decisions, "notes": list(leader.notes)}
    timings = replay.timings
    if flags["max_concurrency"] and is_closed_loop(flags, workload, due_s):
        # As `baton stress` counts: from when a client is free.
        timings = [replace(timing, due_s=timing.sent_s or 0) for timing in replay.timings]
        result["closed_loop"] = summarise(timings, flags["goodput"])
    if urgent:
        result["urgent"] = summarise([timings[index] for index in sorted(urgent)], flags["goodput"])
    return result


def _create(path: Path) -> TextIO:
    try:
        return path.open("w")
    except OSError as error:
        raise StartupError(f"{path} cannot be written: {error.strerror}.") from error
