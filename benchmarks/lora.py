"""The `batch` workload on three adapters and the model, mixed evenly, against the same on the model alone."""

import asyncio
import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median

from baton.launch.specs import find_spec
from baton.models import ADAPTER_FILES, AdapterStore, ModelSpec
from baton.settings import Settings
from baton.stress.client import connect
from benchmarks.cluster import baton_up
from benchmarks.serving import batch, checked, listed, random_words

_NAMES, _RANK = ("one", "two", "three"), 16
_GOAL = 0.8


async def run(rounds: int, flags: Sequence[str]) -> None:
    """The first of `flags` may be a model. The clusters take turns."""
    model = flags[0] if flags and not flags[0].startswith("-") else Settings().model
    rates: dict[str, list[float]] = {"The model alone, without --enable-lora": [], "The mix": []}
    with tempfile.TemporaryDirectory() as folder:
        await asyncio.to_thread(_write_adapters, Path(folder), find_spec(model))
        with_lora = "--enable-lora", *(f"--lora-modules={name}={folder}/{name}" for name in _NAMES)
        for _ in range(rounds):
            for own, extra, names in zip(rates.values(), [(), with_lora], [(), _NAMES], strict=True):
                async with baton_up(*flags, *extra) as cluster, connect(cluster.url) as client:
                    clients = [client, *(replace(client, model=name) for name in names)]
                    checked([await each.stream(random_words(64), 8) for each in clients])
                    own.append((await batch(*clients))["output tokens/s"])
    for name, own in rates.items():
        print(f"{name}: {median(own):.1f} output tokens/s (runs: {listed(own)})")
    alone, mixed = map(median, rates.values())
    print(f"With rank {_RANK} on every projection, the mix keeps {mixed / alone:.0%}. The goal is {_GOAL:.0%}.")


def _write_adapters(folder: Path, spec: ModelSpec) -> None:
    """Their values are random, which costs what trained ones do."""
    import torch
    from safetensors.torch import save_file

    shapes = AdapterStore(folder, spec, _RANK).shapes
    for name in _NAMES:
        (own := folder / name).mkdir()
        tensors = {
            f"base_model.model.{weight.removesuffix('.weight')}.lora_{side}.weight": 0.01 * torch.randn(shape)
            for weight, (outputs, inputs) in shapes.items()
            for side, shape in (("A", (_RANK, inputs)), ("B", (outputs, _RANK)))
        }
        (own / ADAPTER_FILES[0]).write_text(json.dumps({"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK}))
        save_file(tensors, own / ADAPTER_FILES[1])
