"""How fast a GPU multiplies by each form of quantised weights: `python -m benchmarks.gpu_quantised`.

The projection has the shape of the gates and values of Llama 3.1 8B, and the mixture that of a layer of Qwen3-30B-A3B.
The weights are random. Calls take turns among copies of them, so that none finds its own in the L2 cache.
"""

import json
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from baton.engine import PagedCache
from baton.engine.backends import Linear, Matrix, Stack
from baton.engine.backends.cuda import open_device
from baton.engine.quantised import Codes, Quantised
from baton.hardware import gpu_memory_bytes
from baton.models import ModelSpec
from baton.models.quantisation import PLAIN, Form
from benchmarks.gpu_experts import QWEN3_30B

FORMS = {
    "AWQ, GPTQ": Form("int", 4, 128, True),
    "Q4_0": Form("int", 4, 32),
    "Q5_K": Form("int", 5, 32, True),
    "Q6_K": Form("int", 6, 16),
    "Q8_0": Form("int", 8, 32),
    "FP8": Form("fp8", 8, 128),
    "MXFP4": Form("fp4", 4, 32),
}
_COPIES = 4


def random_matrix(form: Form, outputs: int, inputs: int, padding: int | None = None) -> Matrix:
    """With `padding`, its inputs are reordered, among that many columns that stand for none."""
    width = inputs + (padding or 0)
    codes = torch.randint(1 << form.bits, (outputs, width), dtype=torch.uint8)
    if form.levels == "fp8":
        codes.masked_fill_(codes & 0x7F == 0x7F, 0)  # NaN
    scales, offsets = (torch.randn(2, outputs, width // form.group) * inputs**-0.5).bfloat16().float()
    scales /= {"int": 1 << form.bits - 1, "fp8": 256, "fp4": 4}[form.levels]
    order = None if padding is None else torch.randperm(width).clamp(max=inputs)
    quantised = Quantised(form, lambda: Codes(codes, scales, offsets if form.has_offsets else None), order)
    return Matrix((), (outputs, inputs), torch.float32, partial(quantised.values, inputs), quantised)


def table(
    config: Mapping[str, object], shape: tuple[int, int], dtype: str, where: str, steps: Sequence[int], repeats: int
) -> Iterator[str]:
    """Times are a graph's, in microseconds. The rate is that of the projection's weights in the first step."""
    from baton.engine.backends.cuda.triton import TritonBackend  # Late, since Triton may not be installed.

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        spec = ModelSpec.read(Path(folder))
    device, mlp, hidden = open_device(torch.device(where)), spec.layers[0].mlp, spec.hidden_size
    cache = PagedCache(spec.kv_shape(dtype), 1, 1, device.where)
    backend = TritonBackend(spec, cache)
    assert mlp.routing

    def matrix(form: Form | None, outputs: int, inputs: int) -> Matrix:
        made = random_matrix(form or FORMS["Q8_0"], outputs, inputs)
        return made if form else made._replace(read=made.read().detach, quantised=None)

    def seconds(copies: Sequence[Linear], tokens: int, inputs: int) -> float:
        x = cache.pages.new_empty(tokens, inputs).normal_()

        def work() -> Tensor:
            return [each(x) for each in copies][-1]

        work()
        replay = device.capture(work)
        device.wait()
        started = time.perf_counter()
        for _ in range(repeats):
            replay()
        device.wait()
        return (time.perf_counter() - started) / repeats / len(copies)

    headers = ["Form", "GB/s", *(f"{kind} of {tokens}" for kind in ("Projection", "Mixture") for tokens in steps)]
    yield f"| {' | '.join(headers)} |\n|---|{'--:|' * (len(headers) - 1)}"
    for name, form in ({dtype: None} | FORMS).items():
        weights = matrix(form, *shape)
        linears = [backend.linear(weights, None) for _ in range(_COPIES)]
        router = Stack([matrix(None, mlp.routing.experts, hidden)], None)
        gate_up, down = (
            Stack([matrix(form, *sides)] * mlp.routing.experts, None)
            for sides in ((2 * mlp.width, hidden), (hidden, mlp.width))
        )
        mixtures = [backend.mixture(router, gate_up, down, mlp.routing, mlp.activation) for _ in range(_COPIES)]
        times = [seconds(linears, tokens, shape[1]) for tokens in steps]
        times += [seconds(mixtures, tokens, hidden) for tokens in steps]
        size = shape[0] * shape[1] * (form.size if form else PLAIN).bytes(cache.pages.itemsize)
        yield f"| {name} | {size / times[0] / 1e9:.0f} | {' | '.join(f'{each * 1e6:.0f}' for each in times)} |"


if __name__ == "__main__":
    if not gpu_memory_bytes():
        sys.exit("The benchmark of quantised weights needs an NVIDIA GPU, and torch sees none here.")
    print(*table(QWEN3_30B, (28672, 4096), "bfloat16", "cuda:0", (1, 32, 512, 2048), repeats=20), sep="\n")
