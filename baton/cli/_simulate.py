"""`baton simulate`."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any, TextIO

import click

from baton.cli._options import given, setting_options
from baton.cli._sources import load_settings
from baton.cli._table import print_table
from baton.core._errors import StartupError
from baton.core._settings import SchedulingSettings
from baton.stress._figures import GOODPUT_TARGETS, LATENCIES, summarise
from baton.stress._simulator._cluster import SimulatedCluster
from baton.stress._simulator._model import Costs
from baton.stress._simulator._replay import Replay
from baton.stress._trace import read_trace
from baton.stress._workload import MAX_ROW_TOKENS, Row, due_times

_DEFAULT_PROMPTS = 1000
_CAUSES_SHOWN = 5


class _PositiveFloat(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail("nan is not a number.", param, ctx)
        return number


_FILE = click.Path(dir_okay=False, path_type=Path)
_LENGTH = click.IntRange(1, MAX_ROW_TOKENS)
_RATE = _PositiveFloat(min=1e-6)
_FACTOR = _PositiveFloat(1e-6, 1e9)


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Let `--goodput` take several values, as it does in `vllm bench serve`."""
        spread: list[str] = []
        for arg in args:
            if spread[-2:-1] == ["--goodput"] and not arg.startswith("-"):
                spread.append("--goodput")
            spread.append(arg)
        return super().parse_args(ctx, spread)


def _parse_goodput(context: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, float]:
    targets = {}
    for value in values:
        name, _, limit = value.lower().partition(":")
        if name not in GOODPUT_TARGETS:
            raise click.BadParameter(f"{value!r} is not NAME:MS, with a name of {', '.join(GOODPUT_TARGETS)}.")
        targets[name] = _RATE.convert(limit, param, context)
    return targets


@click.command(cls=_Command, context_settings={"show_default": True})
@click.option("--dataset-name", type=click.Choice(["random"]), help="The default, unless --dataset-path is given.")
@click.option("--random-input-len", type=_LENGTH, default=1024, help="Tokens in each random prompt.")
@click.option("--random-output-len", type=_LENGTH, default=128, help="Tokens in each output.")
@click.option("--dataset-path", type=_FILE, help="A trace in Mooncake's format.")
@click.option("--num-prompts", type=click.IntRange(1, 10**7), help=f"Default: a whole trace, or {_DEFAULT_PROMPTS}.")
@click.option("--seed", type=int, default=0, help="One seed gives one run.")
@click.option("--time-scale", type=_FACTOR, default=1.0, help="Divides a trace's times.")
@click.option("--request-rate", type=_RATE, help="Requests a second. Default: a trace's times, or all at once.")
@click.option("--burstiness", type=_FACTOR, default=1.0, help="With a rate: 1 is Poisson, and less is burstier.")
@click.option("--max-concurrency", type=click.IntRange(1), help="Most requests in progress at once.")
@click.option("--faults", type=click.IntRange(0, 10**4), default=0, help="Random crashes, freezes and partitions.")
@click.option("--goodput", multiple=True, metavar="NAME:MS...", callback=_parse_goodput, help="As in ttft:500 tpot:50.")
@click.option("--save-result", is_flag=True, help="Write the figures as JSON.")
@click.option("--result-filename", type=_FILE, help="Where to. Default: baton-result.json.")
@click.option("--step-log", type=_FILE, help="Write a JSON line for each step.")
@setting_options(SchedulingSettings)
def simulate(**flags: Any) -> None:
    """Run a workload on a simulated cluster, with the real scheduling code and no model."""
    chosen = {name: flags[name] for name in SchedulingSettings.model_fields}
    settings = load_settings(SchedulingSettings, given(chosen), variables={})
    rows = _rows(flags)
    due_s = due_times(rows, flags["request_rate"], flags["burstiness"], flags["time_scale"], flags["seed"])
    cluster = SimulatedCluster(settings, Costs(), flags["seed"])
    result_path = flags["result_filename"] or (Path("baton-result.json") if flags["save_result"] else None)
    paths = [path.resolve() for path in (flags["dataset_path"], flags["step_log"], result_path) if path]
    if len(set(paths)) < len(paths):
        raise StartupError("Two of --dataset-path, --step-log and --result-filename name one file. Change one.")
    with contextlib.ExitStack() as stack:
        # Opened first, so that a wrong path does not cost a whole run.
        step_log, result_file = (
            stack.enter_context(_create(path)) if path else None for path in (flags["step_log"], result_path)
        )
        replay = Replay(
            cluster,
            rows,
            due_s,
            max_model_len=settings.max_model_len,
            max_concurrency=flags["max_concurrency"],
            step_log=step_log,
        )
        replay.add_faults(flags["faults"], flags["seed"])
        replay.run()
        result = summarise(replay.timings, flags["goodput"])
        result["faults"] = replay.faults
        result["nodes"] = [
            {"id": name, "prefill_tokens": replay.prefilled[name], "decode_tokens": replay.decoded[name]}
            for name in cluster.nodes
        ]
        if result_file:
            print(json.dumps(result, indent=2), file=result_file)
    _print_result(result)


def _rows(flags: dict[str, Any]) -> list[Row]:
    if not flags["dataset_path"]:
        return [Row(flags["random_input_len"], flags["random_output_len"])] * (flags["num_prompts"] or _DEFAULT_PROMPTS)
    if flags["dataset_name"]:
        raise StartupError("--dataset-name random contradicts --dataset-path. Drop one of them.")
    return read_trace(flags["dataset_path"], flags["num_prompts"])


def _create(path: Path) -> TextIO:
    try:
        return path.open("w")
    except OSError as error:
        raise StartupError(f"{path} cannot be written: {error.strerror}.") from error


def _print_result(result: dict[str, Any]) -> None:
    for fault in result["faults"]:
        click.echo(fault)
    click.echo(f"{result['completed']} requests completed and {result['failed']} failed, in {result['duration']:.2f} s")
    causes = sorted(result["failures"].items(), key=lambda item: -item[1])
    for cause, count in causes[:_CAUSES_SHOWN]:
        click.echo(f"  {count} failed: {cause}")
    if rest := sum(count for _, count in causes[_CAUSES_SHOWN:]):
        click.echo(f"  {rest} failed for other causes, which --save-result lists")
    click.echo(
        f"Throughput: {result['request_throughput']:.2f} requests/s, {result['output_throughput']:.1f} output tokens/s"
    )
    if "request_goodput" in result:
        click.echo(f"Goodput: {result['request_goodput']:.2f} requests/s")
    click.echo(
        f"Cache hits: {result['total_cached_tokens'] / max(1, result['total_input_tokens']):.1%} of prompt tokens\n"
    )
    labels = "mean", "median", "p90", "p99"
    print_table(
        ["ms", *labels],
        [[title, *(f"{result[f'{label}_{name}_ms']:.1f}" for label in labels)] for name, title in LATENCIES.items()],
    )
    click.echo()
    print_table(["Node", "Prefilled", "Decoded"], [list(node.values()) for node in result["nodes"]])
