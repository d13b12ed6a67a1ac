"""How fast a GPU runs one mixture of experts: `python -m benchmarks.gpu_experts`.

It has the shape of a layer of Qwen3-30B-A3B, and random weights. A graph always takes the Triton kernels, and a large
eager step takes torch's grouped matmul where that serves, so the two columns compare them.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from baton.engine import PagedCache
from baton.engine.backends import Matrix, Stack
from baton.engine.backends.cuda import open_device
from baton.hardware import gpu_memory_bytes
from baton.models import ModelSpec

QWEN3_30B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_experts": 128,
    "num_experts_per_tok": 8,
}


def table(config: Mapping[str, object], dtype: str, where: str, steps: Sequence[int], repeats: int) -> Iterator[str]:
    """The rates are a graph's. Its bytes are the weights of the experts that the step's tokens choose."""
    from baton.engine.backends.cuda.triton import TritonBackend  # Late, since Triton may not be installed.

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        spec = ModelSpec.read(Path(folder))
    device, mlp, hidden = open_device(torch.device(where)), spec.layers[0].mlp, spec.hidden_size
    cache = PagedCache(spec.kv_shape(dtype), 1, 1, device.where)
    assert mlp.routing
    experts, active, _ = mlp.routing

    def stack(count: int, outputs: int, inputs: int) -> Stack:
        weights = cache.pages.new_empty(count, outputs, inputs).normal_(0, inputs**-0.5)
        return Stack([Matrix((), (outputs, inputs), each.dtype, each.detach) for each in weights], None)

    def seconds(work: Callable[[], Tensor]) -> float:
        work()
        device.wait()
        started = time.perf_counter()
        for _ in range(repeats):
            work()
        device.wait()
        return (time.perf_counter() - started) / repeats

    stacks = stack(1, experts, hidden), stack(experts, 2 * mlp.width, hidden), stack(experts, hidden, mlp.width)
    mix, expert_size = TritonBackend(spec, cache).mixture(*stacks, mlp.routing, mlp.activation), 3 * mlp.width * hidden
    yield "| Tokens | Experts read | Eager, ms | Graph, ms | GB/s | TFLOP/s |\n|--:|--:|--:|--:|--:|--:|"
    for tokens in steps:
        x = cache.pages.new_empty(tokens, hidden).normal_()
        used = len((x.float() @ stacks[0].weights[0].read().float().T).topk(active).indices.unique())
        eager_s, graph_s = seconds(partial(mix, x)), seconds(device.capture(partial(mix, x)))
        rates = used * expert_size * x.itemsize / graph_s / 1e9, 2 * tokens * active * expert_size / graph_s / 1e12
        yield f"| {tokens} | {used} | {eager_s * 1e3:.3f} | {graph_s * 1e3:.3f} | {rates[0]:.0f} | {rates[1]:.1f} |"


if __name__ == "__main__":
    if not gpu_memory_bytes():
        sys.exit("The benchmark of experts needs an NVIDIA GPU, and torch sees none here.")
    print(*table(QWEN3_30B, "bfloat16", "cuda:0", (1, 32, 512, 1024, 2048, 8192), repeats=50), sep="\n")
