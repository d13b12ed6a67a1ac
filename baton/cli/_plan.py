"""`baton plan`."""

import json
import math
import shlex
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from baton.cli._options import given, setting_options
from baton.cli._sources import load_settings
from baton.cli._table import print_table
from baton.cli._testbed_flags import choose_testbed, describe_testbed, testbed_options
from baton.cli._workload_flags import (
    FILE,
    Flags,
    WorkloadCommand,
    check_flags,
    drop_unrunnable,
    load_workload,
    pace,
    traffic_options,
)
from baton.core import StartupError
from baton.planner import GRPC_GB_PER_S, HOST_GPUS, LEAST_ROWS, MOST_DEVICES, Planned, Search, Testbed, Traffic
from baton.settings import SchedulingSettings, flag
from baton.stress import Tokenizer, check_writable, write_text

PLAN_VERSION = 1

_SEARCHED = "prefill", "decode", "tensor_parallel_size"
_WORTH_SPLITTING = 1.1  # Less is within the simulator's own error.
_FAILURES = {"queue": "the queue grows", "refusals": "requests do not fit", "": "nothing, in the rates tried"}
_HEADERS = "Nodes x ranks", "Devices", "Requests/s", "Goodput", "Limited by", "Above that rate"


@click.command(cls=WorkloadCommand, context_settings={"show_default": True})
@click.argument("model")
@testbed_options
@click.option("--devices", type=click.IntRange(1, MOST_DEVICES), help="Default: the fewest for the workload's rate.")
@traffic_options
@click.option("--seed", type=int, default=0, help="Of the arrivals.")
@click.option("--json", "as_json", is_flag=True, help="Print the shapes as JSON, and all else to stderr.")
@click.option("--report", type=FILE, help="Also write an HTML page.")
@setting_options(SchedulingSettings, leave_out={*_SEARCHED, "role_switching", "autoscale", "latency_targets"})
def plan(model: str, **flags: Any) -> None:
    """Find how many GPUs a workload needs, and in what shape, by simulating the real scheduler.

    MODEL is a name on the hub, a folder, a config.json or a GGUF file. No weights are read.
    """
    flags |= {"sweep": True, "save_result": False, "result_filename": None}
    say = partial(click.echo, err=flags["as_json"])
    chosen = given({name: flags.get(name) for name in SchedulingSettings.model_fields})
    settings = load_settings(SchedulingSettings, chosen, variables={})
    _check(flags, settings)
    testbed = choose_testbed(flags, None if flags["profile"] else model)
    tokenizer = Tokenizer(flags["tokenizer"], download=True) if flags["tokenizer"] else None
    longest, counted = testbed.max_model_len(settings), flags | {"num_prompts": flags["num_prompts"] or LEAST_ROWS}
    workload, skips = drop_unrunnable(load_workload(counted, tokenizer, longest), longest)
    pacing, own_rate = pace(flags, workload)
    if not (own_rate or flags["devices"]):
        raise StartupError("Give --devices, or a rate to find the fewest for: --request-rate, or a trace with times.")
    targets = " and ".join(f"{name} {ms:g} ms" for name, ms in flags["goodput"].items())
    about = [f"{workload.description}. {flags['attainment']:.0%} of the requests must be within {targets}."]
    if flags["dataset_path"] and not flags["num_prompts"] and len(workload.rows) + sum(skips.values()) == LEAST_ROWS:
        about.append("Those are the file's first rows. --num-prompts takes more.")
    about += [f"{count} skipped: {cause}" for cause, count in skips.items()]
    about += describe_testbed(flags, testbed, is_split=True).splitlines()
    say("\n".join(about))
    traffic = Traffic(workload, pacing, flags["goodput"], flags["attainment"])
    with _Bar() as bar, Search(testbed, settings, traffic, own_rate, bar.show) as search:
        found = search.best(flags["devices"]) if flags["devices"] else search.fewest()
    warnings = list(dict.fromkeys(text for each in found for text in testbed.warnings(each.shape.applied_to(settings))))
    if testbed.is_measured and testbed.profile.model != model:
        warnings.append(f"The profile is of {testbed.profile.model}, and holds for {model} only if that is the same.")
    if testbed.profile.device == "cpu" and not testbed.profile.costs.handoff_s:
        warnings.append("The profile gives a hand-off no processor time, which flatters a split. Calibrate again.")
    shapes = [_entry(each, model, flags, chosen, testbed) for each in found]
    verdict, rows = list(_verdict(found, own_rate, testbed, is_fewest=not flags["devices"])), list(map(_row, found))
    if flags["as_json"]:
        whole = {"version": PLAN_VERSION, "costs": testbed.origin, "warnings": warnings, "shapes": shapes}
        click.echo(json.dumps(whole, indent=2))
    else:
        click.echo()
        print_table(_HEADERS, rows)
    say("\n" + "\n".join(verdict) + f"\n\n  {shapes[0]['command']}\n")
    for warning in warnings:
        click.echo(f"Warning: {warning}", err=True)
    if flags["report"]:
        from baton.stress.report import render_plan

        write_text(flags["report"], render_plan(about, verdict, warnings, [_HEADERS, *rows], shapes))
        say(f"Wrote {click.format_filename(flags['report'])}")


def _check(flags: Flags, settings: SchedulingSettings) -> None:
    if not flags["goodput"]:
        raise StartupError("A plan needs latency targets, as in --goodput ttft:500 tpot:50.")
    if not (flags["gpu"] or flags["profile"]):
        raise StartupError("Name the hardware: --gpu, as in --gpu H100, or a --profile from `baton calibrate`.")
    if any("tensor_parallel_size" in each.model_fields_set for each in (settings.prefill_set, settings.decode_set)):
        raise StartupError("A plan chooses each role's tensor-parallel-size. Use `baton simulate` to try one yourself.")
    check_flags(flags, "profile", "report")
    if flags["report"]:
        check_writable(flags["report"])


def _entry(found: Planned, model: str, flags: Flags, chosen: dict[str, object], testbed: Testbed) -> dict[str, Any]:
    shape = found.shape
    own = [*shape.flags, *(word for name, value in chosen.items() for word in _words(name, value))]
    hardware = given({name: flags[name] for name in ("gpu", "profile", "link_rate")})
    hardware |= {} if testbed.is_measured else {"model": model}
    # NIXL is the default only within one host.
    needs_nixl = shape.prefill and testbed.profile.device == "cuda" and (testbed.link_gb_per_s or 0) > 2 * GRPC_GB_PER_S
    served = model
    if (path := Path(model)).is_file() and path.suffix.lower() != ".gguf":
        served = str(path.parent) if path.name == "config.json" else "MODEL"
    return shape._asdict() | {
        "devices": shape.devices,
        "max_rate": found.max_rate,
        "goodput": found.max_rate * found.attainment,
        "limit": found.limit,
        "name": str(shape),
        "command": shlex.join(["baton", "up", served, *own, *(["--kv-transport", "nixl"] if needs_nixl else [])]),
        "simulate_flags": [*own, *(word for name, value in hardware.items() for word in _words(name, value))],
    }


def _words(name: str, value: object) -> list[str]:
    if isinstance(value, bool):
        return [flag(name if value else f"no_{name}")]
    return [word for each in (value if isinstance(value, tuple) else [value]) for word in (flag(name), str(each))]


def _row(found: Planned) -> list[str]:
    rates = (
        f"{rate:.{max(0, 2 - math.floor(math.log10(rate)))}f}"
        for rate in (found.max_rate, found.max_rate * found.attainment)
    )
    failure = _FAILURES.get(found.failure, f"{found.failure} is missed")
    return [str(found.shape), str(found.shape.devices), *rates, found.limit, failure]


def _verdict(found: Sequence[Planned], rate: float | None, testbed: Testbed, *, is_fewest: bool) -> Iterator[str]:
    best = found[0]
    split, unsplit = (
        next((each for each in found if bool(each.shape.prefill) == kind), None) for kind in (True, False)
    )
    if rate and is_fewest:
        yield f"The fewest devices that carry the workload's {rate:.3g} requests a second: {best.shape.devices}."
    elif rate:
        yield f"The best shape carries {best.max_rate / rate:.0%} of the workload's {rate:.3g} requests a second."
    if not (split and unsplit):
        falls_short = "carries that rate" if is_fewest else "does as well"
        advice = "Split: no unsplit shape" if split else "Do not split: no split"
        yield f"{advice} of these devices {falls_short}."
    elif (gain := split.max_rate / unsplit.max_rate) >= _WORTH_SPLITTING:
        yield f"Split: that carries {gain:.2f} times what the best unsplit shape does."
    elif best is split:
        yield f"A split gains only {gain - 1:.0%}, which is within the simulator's error. {unsplit.shape} is simpler."
    else:
        yield f"Do not split: the best split carries {gain:.0%} of what unsplit nodes do."
    if testbed.is_measured:
        yield "Add to the command whatever else the measured cluster was started with, such as --quantization."
    if testbed.gpu and best.shape.devices > HOST_GPUS:
        yield f"The command is for one host. On hosts of {HOST_GPUS} GPUs, divide its nodes with `baton launch`."


class _Bar(Progress):
    def __init__(self) -> None:
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
        console = Console(stderr=True)
        super().__init__(*columns, console=console, transient=True, disable=not console.is_terminal)
        self._task = self.add_task("", total=None)

    def show(self, devices: int, settled: int, shapes: int) -> None:
        self.update(self._task, description=f"Shapes of {devices} devices", completed=settled, total=shapes)
