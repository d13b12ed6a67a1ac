"""Compiles, for a GPU that is not there, every kernel that a step can launch. Prints them as JSON.

The launches are the back end's own, so the arguments are specialised as they would be on the GPU.
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.core import Sampling, Slice, StateShape
from baton.engine import PagedCache
from baton.engine._states import StatePool
from baton.engine.backends import Angles, AttentionLayer, HeadNorms, LoraBank, Matrix, RecurrentLayer, Stack
from baton.engine.backends.cuda._device import Device
from baton.engine.backends.cuda._layout import Layout, Sizes
from baton.engine.backends.cuda.triton import TritonBackend
from baton.engine.backends.cuda.triton._backend import TaskBatch
from baton.engine.backends.cuda.triton._draw import Drawer
from baton.hardware import SamplerRows
from baton.models import SILU, Activation, ModelSpec, RecurrenceSpec, Routing
from benchmarks.gpu_quantised import FORMS, random_matrix

CPU = torch.device("cpu")


def launch_attention(spec, dtype, layer, query_scales=None, kv_dtype="auto"):
    cache = PagedCache(replace(spec.kv_shape(dtype), kv_dtype=kv_dtype), 16, 1, CPU)
    layout, angles = Layout.padding(Sizes(2, 1, 1, 1)), torch.empty(1, 2, spec.head_dim // 2)
    batch = TaskBatch.over(torch.from_numpy(layout.words), layout.sizes, None)
    attend = TritonBackend(spec, cache).attention(batch, Angles(angles, angles, query_scales))
    attend(layer, cache.pages.new_empty(2, (spec.heads + 2 * spec.kv_heads) * spec.head_dim))


def launch_mixture(backend, x, width, routing, activation):
    """With one expert's weights, which are never read, in place of all."""

    def stack(outputs, inputs):
        matrix = Matrix((), (outputs, inputs), x.dtype, lambda: x.new_zeros(()))
        return Stack([matrix], torch.zeros(1, outputs))

    hidden = x.shape[1]
    backend.mixture(
        stack(routing.experts, hidden), stack(2 * width, hidden), stack(hidden, width), routing, activation
    )(x)


def launch_all(spec, dtype):
    """At the shapes of Qwen3-8B. Then the widest heads with every option, and experts as wide as gpt-oss's."""
    spec, vector = replace(spec, heads=32, kv_heads=8, head_dim=128), torch.empty(4096)
    cache, norms = PagedCache(spec.kv_shape(dtype), 16, 1, CPU), HeadNorms(vector, vector)
    backend, new = TritonBackend(spec, cache), cache.pages.new_empty
    launch_attention(spec, dtype, AttentionLayer(0, 128**-0.5, norms=norms))
    backend.add_norm(torch.empty(2, 4096), new(2, 4096), vector)
    backend.activate(new(2, 2 * 14336), SILU)
    drawer = Drawer(Device(CPU), 128256, SamplerRows(1, 1))
    drawer.draw(new(1, 128256), [Slice([0], 0, 1, [], 1, Sampling(), (0,))])

    layer = AttentionLayer(0, 1 / 16, 0, norms, window=4096, soft_cap=50.0, sinks=vector)
    launch_attention(replace(spec, heads=16, head_dim=256), dtype, layer, vector)
    backend.add_norm(new(2, 4096), None, vector)
    backend.add_norm(torch.empty(2, 4096), new(2, 4096), None)
    backend.norm_across_heads(new(2, 6144), backend.mean_squares(new(2, 6144)), 2, norms)
    launch_mixture(backend, new(2, 2880), 2880, Routing(128, 4), Activation(slope=1.702, offset=1.0, limit=7.0))
    for kv_dtype in "int8", "fp8":
        launch_attention(spec, dtype, AttentionLayer(0, 128**-0.5), kv_dtype=kv_dtype)


def launch_quantised(spec, dtype):
    """Each form's smallest tile and its widening. Then, for the most elaborate form, all else."""
    cache = PagedCache(spec.kv_shape(dtype), 16, 1, CPU)
    backend, new = TritonBackend(spec, cache), cache.pages.new_zeros
    for form in FORMS.values():
        table = backend.table(random_matrix(form, 128, 512))
        table(new(1, 512))
        table.lookup(torch.zeros(1, dtype=torch.int32))
    linear = backend.linear(random_matrix(FORMS["Q5_K"], 128, 1024), torch.zeros(128))
    for rows in 64, 128, 513:
        linear(new(rows, 1024))
    router = Stack([random_matrix(FORMS["Q8_0"], 2, 128)], None)
    gate_up, down = random_matrix(FORMS["MXFP4"], 256, 128), random_matrix(FORMS["Q5_K"], 128, 128, padding=32)
    backend.mixture(router, Stack([gate_up] * 2, None), Stack([down] * 2, None), Routing(2, 1), SILU)(new(2, 128))


def launch_gemma(spec, dtype):
    """The full layers of Gemma 4 26B-A4B, whose heads are the widest, and a layer that reads their KV."""
    spec, vector = replace(spec, heads=16, kv_heads=2, head_dim=512), torch.empty(512)
    layer = AttentionLayer(0, 1.0, norms=HeadNorms(vector, vector), kv_projections=1, value_norm=True)
    for kv_dtype in "auto", "fp8":
        launch_attention(spec, dtype, layer, kv_dtype=kv_dtype)
    launch_attention(spec, dtype, layer._replace(kv_projections=0))


def launch_lora(spec, dtype):
    """A qkv projection and a down projection of Qwen3-8B, at ranks 16 and 256."""
    cache = PagedCache(spec.kv_shape(dtype), 16, 1, CPU)
    backend, new, words = TritonBackend(spec, cache), cache.pages.new_empty, torch.zeros(4, dtype=torch.int32)
    for parts, rank, inputs, outputs in (3, 16, 4096, 6144), (1, 256, 12288, 4096):
        bank = LoraBank(new(4, parts, rank, inputs), new(4, rank, outputs), words, words)
        backend.add_lora(new(2, outputs), new(2, inputs), bank, words)


def launch_recurrence(spec, dtype):
    """A recurrent layer of Qwen3.5-27B, and the gates of its attention and of a shared MLP."""
    recurrence, vector = RecurrenceSpec(16, 3, 128, 128, 4), torch.empty(128)
    cache = PagedCache(spec.kv_shape(dtype), 16, 1, CPU)
    cache.states, new = StatePool(StateShape(1, 16, 4 * recurrence.state_floats), 1), cache.pages.new_empty
    backend, layout = TritonBackend(replace(spec, recurrence=recurrence), cache), Layout.padding(Sizes(2, 1, 1, 1, 1))
    recur = backend.recurrence(TaskBatch.over(torch.from_numpy(layout.words), layout.sizes, None))
    recur(RecurrentLayer(0, vector, vector, vector, vector), new(2, 16384), new(2, 96))
    for gates in 6144, 1:
        backend.gate(new(2, 6144), new(2, gates))


def compile_for(capability, launch):
    """Call `launch`, and return the kernels that it would have run."""
    target, compiled, run = GPUTarget("cuda", capability, 32), [], triton.JITFunction.run
    # Triton keeps a target for each device, so each capability poses as a device.
    driver = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = lambda *args, **named: compiled.append(run(*args, **named | {"warmup": True}))
    try:
        launch()
    finally:
        triton.JITFunction.run = run
    return compiled


def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "target": ptx.split(".target ")[1][:5],
        "machine_code_bytes": len(kernel.asm["cubin"]),
        "shared_bytes": kernel.metadata.shared,
        "tensor_cores": "mma" in ptx,
    }


if __name__ == "__main__":
    spec = ModelSpec.read(Path(sys.argv[1]))
    launch = globals()[f"launch_{''.join(sys.argv[2:]) or 'all'}"]
    kernels = [each for capability in (80, 90) for each in compile_for(capability, lambda: launch(spec, "bfloat16"))]
    print(json.dumps([describe(kernel) for kernel in kernels]))
