"""`baton up`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import click

from baton.cli._options import given, setting_options
from baton.cli._sources import load_settings
from baton.core._settings import Settings


@click.command()
@click.argument("model_argument", metavar="[MODEL]", required=False)
@click.option("--config", type=click.Path(path_type=Path), envvar="BATON_CONFIG", help="A YAML file of settings.")
@setting_options(Settings)
def up(model_argument: str | None, config: Path | None, **flags: Any) -> None:
    """Run a cluster on this host, until Ctrl-C.

    MODEL is a name on the Hugging Face hub, or a folder. Each flag is also a key in the config file and a BATON_*
    variable. A flag beats a variable, which beats the file.
    """
    if model_argument and flags["model"]:
        raise click.UsageError("The model is given twice. Drop MODEL or --model.")
    settings = load_settings(Settings, given(flags | {"model": model_argument or flags["model"]}), os.environ, config)
    from baton.launch._up import run_cluster  # Slow to import, and no other command needs it.

    run_cluster(settings, partial(_print_welcome, settings))


def _print_welcome(settings: Settings) -> None:
    from baton.cluster._ports import http_url

    url = http_url(settings.host, settings.port)
    body = '{"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 64}'
    click.echo(
        f"\nBaton is ready at {url}/v1\n\n"
        f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d '{body}'\n"
        f"  baton admin --address 127.0.0.1:{settings.admin_port} status\n"
    )
