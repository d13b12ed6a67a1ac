"""What share of a GPU's memory bandwidth a decode step uses: `python -m benchmarks.gpu [int8|fp8]`.

The model has the shape of Llama 3.1 8B and random weights. A step's time is that of `Engine.run` on the host's clock,
so it includes preparing the inputs, sampling and the wait. Its bytes are the weights and the KV that it must read.
Sampling at a large batch is timed by itself, on random logits, since the KV of such a batch needs a far larger GPU.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import torch
from torch import Tensor

from baton.core import GraphRule, KVDtype, Sample, Sampling, Slice
from baton.engine import Engine
from baton.engine.backends.cuda import open_device
from baton.hardware import SamplerRows, gpu_memory_bytes, reserve_bytes

GOAL = 0.6
_LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_SAMPLINGS = {"greedy": Sampling(temperature=0), "top-p": Sampling(temperature=0.6, top_p=0.9)}
PENALTIES = Sampling(0.7, top_p=0.9, repetition_penalty=1.05, presence_penalty=0.5, frequency_penalty=0.5)
_BLOCK_SIZE = 16


class Workload(NamedTuple):
    config: Mapping[str, object]
    dtype: str = "bfloat16"
    sequences: int = 32
    context: int = 1024
    steps: int = 64
    budget: int = 8192
    graphs: GraphRule = GraphRule(512)
    copy_bytes: int = 1 << 30
    sampled: int = 256  # The batch at which sampling is timed.
    kv_dtype: KVDtype = "auto"


class Decode(NamedTuple):
    step_s: float
    step_bytes: int
    graph_steps: int


class Figures(NamedTuple):
    bandwidth: float  # Bytes a second, read and written, of a plain copy.
    prefill_tokens_per_s: float
    decodes: dict[str, Decode]
    sampling_s: float  # With penalties and top-p, from the logits to the tokens on the host.
    overhead_bytes: int  # Of device memory, beside the weights and the pool.
    reserve_bytes: int

    def share(self, sampling: str) -> float:
        return self.decodes[sampling].step_bytes / self.decodes[sampling].step_s / self.bandwidth


class RandomWeights:
    """Made on the device, in a second where `DummyWeights` would take minutes."""

    def __init__(self, device: str, dtype: str) -> None:
        self._like = torch.empty(0, device=device, dtype=getattr(torch, dtype))

    def read(self, name: str, *shape: int, part: tuple[int | slice, ...] = ()) -> Tensor:
        tensor = self._like.new_empty(shape)
        return (tensor.fill_(1) if name.endswith("norm.weight") else tensor.normal_(0, shape[-1] ** -0.5))[part]

    def coded(self, name: str) -> None:
        return None


def measure(load: Workload, device: str) -> Figures:
    length = load.context + len(_SAMPLINGS) * load.steps + 1
    table = -(-length // _BLOCK_SIZE)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(load.config))
        engine = Engine(
            Path(folder),
            dtype=load.dtype,
            device=device,
            kernel="triton",
            kv_dtype=load.kv_dtype,
            block_size=_BLOCK_SIZE,
            num_blocks=load.sequences * table,
            max_model_len=length,
            threads=1,
            budget=load.budget,
            graphs=load.graphs,
            weights=RandomWeights(device, load.dtype),
        )
    spec, shape, chance = engine.spec, engine.cache.shape, random.Random(0)
    blocks = chance.sample(range(load.sequences * table), load.sequences * table)  # Scattered, as in a pool in use.
    prompts = [chance.choices(range(spec.vocab_size), k=load.context) for _ in range(load.sequences)]
    slices = [
        Slice(prompt, 0, load.context, blocks[index * table : (index + 1) * table], load.context, Sampling(), (0,))
        for index, prompt in enumerate(prompts)
    ]
    together = load.budget // load.context
    prefill_s = sum(_step(engine.run, slices[first : first + together]) for first in range(0, len(slices), together))

    # Of the embedding table, only a few rows are read.
    weights = spec.parameter_count - (not spec.tied_embeddings) * spec.vocab_size * spec.hidden_size
    decodes = {}
    for name, sampling in _SAMPLINGS.items():
        for piece in slices:
            piece.sampling = sampling
        kv_tokens, replayed = load.sequences * (slices[0].stop + load.steps // 2), engine.graph_steps
        step_s = statistics.median(_step(engine.run, slices) for _ in range(load.steps))
        step_bytes = weights * shape.item_bytes + kv_tokens * shape.token_bytes
        decodes[name] = Decode(step_s, step_bytes, engine.graph_steps - replayed)

    overhead = 0
    if device != "cpu":
        free, total = torch.cuda.mem_get_info(device)
        overhead = total - free - spec.parameter_count * shape.item_bytes - engine.cache.pages.nbytes
    reserve = reserve_bytes(spec, load.dtype, load.budget, load.graphs)
    prefill_rate = load.sequences * load.context / prefill_s
    sampling_s = _sampling_s(load, spec.vocab_size, device)
    return Figures(_bandwidth(load.copy_bytes, device), prefill_rate, decodes, sampling_s, overhead, reserve)


def report(load: Workload, figures: Figures) -> str:
    lines = [
        f"A copy moves {figures.bandwidth / 1e9:,.0f} GB/s, counting bytes read and written.",
        f"Prefill of {load.sequences} prompts of {load.context} tokens: {figures.prefill_tokens_per_s:,.0f} tokens/s.",
    ]
    lines += [
        f"Decode, {name}: {decode.step_s * 1e3:.2f} ms for {decode.step_bytes / 1e9:.1f} GB, which is "
        f"{figures.share(name):.0%} of the copy's rate. {decode.graph_steps} of {load.steps} steps replayed a graph."
        for name, decode in figures.decodes.items()
    ]
    lines.append(f"Sampling {load.sampled} sequences with penalties and top-p: {figures.sampling_s * 1e3:.2f} ms.")
    used, reserved = figures.overhead_bytes / 2**30, figures.reserve_bytes / 2**30
    lines.append(f"Beside weights and pool, the GPU holds {used:.1f} GiB. A node reserves {reserved:.1f} GiB for that.")
    return "\n".join(lines)


def _sampling_s(load: Workload, vocab_size: int, device: str) -> float:
    from baton.engine.backends.cuda.triton import Sampler  # Late, since Triton may not be installed.

    opened, chance = open_device(torch.device(device)), random.Random(0)
    sampler = Sampler(opened, vocab_size, SamplerRows(load.sampled, load.sampled))
    logits = 3 * torch.randn(load.sampled, vocab_size, device=device, dtype=getattr(torch, load.dtype))
    prompts = [chance.choices(range(vocab_size), k=load.context) for _ in range(load.sampled)]
    slices = [
        Slice(prompt, 0, load.context, [], load.context, replace(PENALTIES, seed=seed), (0,))
        for seed, prompt in enumerate(prompts)
    ]
    with opened.step():
        return statistics.median(
            _step(lambda step: sampler.queue(step, [logits]).wait(), slices) for _ in range(load.steps)
        )


def _step(run: Callable[[list[Slice]], list[list[Sample]]], slices: list[Slice]) -> float:
    """Run the slices, make each the decode of the token that it drew, and return the seconds."""
    started = time.perf_counter()
    samples = run(slices)
    seconds = time.perf_counter() - started
    for piece, (drawn,) in zip(slices, samples, strict=True):
        piece.tokens.append(drawn.token)
        piece.start, piece.stop = piece.stop, piece.stop + 1
    return seconds


def _bandwidth(size: int, device: str, copies: int = 20) -> float:
    source = torch.rand(size // 4, device=device)
    target = torch.empty_like(source)

    def timed() -> float:
        started = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()  # Waits for the device.
        return time.perf_counter() - started

    return 2 * size * copies / min(timed() for _ in range(5))


def main() -> None:
    if not gpu_memory_bytes():
        sys.exit("The benchmark needs an NVIDIA GPU, and torch sees none here.")
    load = Workload(_LLAMA_8B, kv_dtype=cast(KVDtype, sys.argv[1]) if sys.argv[1:] else "auto")
    figures = measure(load, "cuda:0")
    print(
        f"{torch.cuda.get_device_name(0)}, torch {torch.__version__}, KV dtype {load.kv_dtype}",
        report(load, figures),
        sep="\n",
    )
    if figures.share("greedy") < GOAL:
        sys.exit(f"A greedy decode step misses the goal of {GOAL:.0%}.")


if __name__ == "__main__":
    main()
