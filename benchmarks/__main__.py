"""`make bench`."""

import asyncio
import shlex
import subprocess
import sys

import click

from baton.core import BatonError
from benchmarks import (
    accuracy,
    api_server,
    decisions,
    elasticity,
    failures,
    footprint,
    harness,
    kv_dtypes,
    link,
    link_grid,
    lora,
    moves,
    observing,
    planning,
    priority,
    published,
    recurrent,
    serving,
    sharding,
    speculation,
    split,
    steps,
    sustained,
    windows,
)

_NAMES = [
    "decisions",
    "steps",
    "accuracy",
    "kv-dtypes",
    "gpu-host",
    "serving",
    "footprint",
    "speculation",
    "lora",
    "recovery",
    "moves",
    "busy",
    "overload",
    "priority",
    "observing",
    "front",
    "harness",
    "split",
    "switching",
    "switching-slow",
    "autoscaling",
    "sharding",
    "link",
    "link-grid",
    "windows",
    "recurrent",
    "published",
    "plan",
    "plan-real",
]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(_NAMES))
@click.option("--peer", "peers", multiple=True, metavar="URL", help="Another server, to take turns with Baton.")
@click.option(
    "--rounds", type=click.IntRange(1), default=3, show_default=True, help="Runs of each, where it has several."
)
@click.option("--up", "flags", default="", metavar="FLAGS", help="The model and flags for their `baton up`.")
@click.option(
    "--workload",
    "workloads",
    multiple=True,
    type=click.Choice(list(serving.WORKLOADS)),
    help="Of serving. By default, all.",
)
@click.option("--checkpoint", "checkpoints", multiple=True, help="Of accuracy: a quantised release of its model.")
def bench(
    names: tuple[str, ...],
    checkpoints: tuple[str, ...],
    peers: tuple[str, ...],
    rounds: int,
    flags: str,
    workloads: tuple[str, ...],
) -> None:
    """Run the named benchmarks, or all. Keep the machine otherwise quiet."""
    for name in names or _NAMES:
        click.echo(f"\n{name}")
        try:
            match name:
                case "decisions":
                    decisions.run()
                case "kv-dtypes":
                    kv_dtypes.run()
                case "accuracy":
                    accuracy.run(checkpoints)
                case "steps":
                    steps.run()
                case "gpu-host":  # In a process of its own, since it gives Triton a driver that is not there.
                    subprocess.run([sys.executable, "-m", "benchmarks.gpu_host"], check=True)
                case "serving":
                    asyncio.run(serving.run(peers, rounds, shlex.split(flags), workloads or list(serving.WORKLOADS)))
                case "footprint":
                    asyncio.run(footprint.run(rounds, shlex.split(flags)))
                case "speculation":
                    asyncio.run(speculation.run(rounds, shlex.split(flags)))
                case "lora":
                    asyncio.run(lora.run(rounds, shlex.split(flags)))
                case "recovery":
                    asyncio.run(failures.recovery())
                case "moves":
                    asyncio.run(moves.run(shlex.split(flags)))
                case "busy":
                    asyncio.run(failures.busy())
                case "overload":
                    asyncio.run(failures.overload())
                case "priority":
                    asyncio.run(priority.run())
                case "observing":
                    asyncio.run(observing.run())
                case "front":
                    api_server.run()
                case "harness":
                    harness.run()
                case "switching" | "switching-slow":
                    elasticity.switching(slow=name == "switching-slow")
                case "autoscaling":
                    elasticity.autoscaling()
                case "split":
                    asyncio.run(split.run())
                case "sharding":
                    sharding.run()
                case "link":
                    link.run()
                case "link-grid":
                    link_grid.run()
                case "windows":
                    windows.run()
                case "recurrent":
                    recurrent.run(rounds)
                case "published":
                    published.run()
                case "plan":
                    asyncio.run(planning.large())
                case "plan-real":
                    asyncio.run(sustained.run())
        except BatonError as error:
            sys.exit(f"Error: {error}")


bench(prog_name="make bench ARGS=")
