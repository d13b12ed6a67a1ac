"""The Triton back end on quantised weights, against torch on the same values."""

import pytest
import torch

from baton.core import GraphRule
from baton.engine.backends import Stack
from baton.engine.backends.cuda import open_device
from baton.engine.backends.cuda.triton import _quantised
from baton.engine.backends.cuda.triton._quantised import PackedWeights
from baton.models import SILU, Routing
from baton.models.quantisation import Form
from benchmarks import gpu_quantised
from benchmarks.gpu_experts import QWEN3_30B
from benchmarks.gpu_quantised import FORMS, random_matrix
from tests.engine.driving import make_engine, piece, random_tokens
from tests.gpu.target import DEVICE, ON_GPU
from tests.gpu.test_kernels import CLAMPED, WHERE, assert_close, backends, placed, random_experts, spec  # noqa: F401

NARROW = torch.bfloat16 if ON_GPU else torch.float16
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture
def made(spec):  # noqa: F811
    torch.manual_seed(0)
    return lambda dtype=torch.float32: backends(spec, dtype)


@each_form
def test_a_table_gives_back_every_value(made, form):
    matrix, rows = random_matrix(form, 37, 3 * form.group), torch.arange(36, -1, -1, dtype=torch.int32)
    table = made()[0].table(matrix)
    torch.testing.assert_close(table.lookup(rows.to(WHERE)).cpu(), matrix.read()[rows], rtol=0, atol=1e-7)
    assert table.lookup(rows[:0].to(WHERE)).shape == (0, 3 * form.group)


@each_form
def test_weights_take_the_memory_that_the_launcher_counts(form):
    packed = PackedWeights.of([random_matrix(form, 8, 256)] * 3, torch.empty(0, dtype=NARROW, device=WHERE))
    assert sum(plane.nbytes for plane in packed.planes) == 3 * 8 * 256 * form.size.bytes(2)


@each_form
@pytest.mark.parametrize("dtype", [torch.float32, NARROW])
@pytest.mark.slow
def test_a_projection_equals_the_oracle_at_every_size_of_step(made, form, dtype, monkeypatch):
    monkeypatch.setattr(_quantised, "WIDENED_BYTES", 1)
    for outputs, inputs, steps in (70, 3 * form.group, (0, 3, 40, 130)), (300, form.group, (513,)):
        matrix, bias = random_matrix(form, outputs, inputs), torch.randn(outputs)
        linear, expected = (each.linear(matrix, bias) for each in made(dtype))
        for rows in steps:
            x = torch.randn(rows, inputs).to(dtype)
            assert_close(linear(x.to(WHERE)), expected(x.float()), dtype)


@pytest.mark.parametrize("biased", [False, True])
def test_a_narrow_matrix_is_summed_in_parts(made, biased):
    matrix, bias = random_matrix(FORMS["Q6_K"], 20, 1616), torch.randn(20) if biased else None
    (linear, expected), x = (each.linear(matrix, bias) for each in made()), torch.randn(5, 1616)
    assert_close(linear(x.to(WHERE)), expected(x), torch.float32)


@pytest.mark.parametrize(("inputs", "padding"), [(48, 0), (37, 27)])
def test_reordered_and_padded_inputs_equal_the_oracle(made, inputs, padding):
    matrix, rows = random_matrix(Form("int", 4, 16, True), 9, inputs, padding), torch.tensor([8, 0, 8])
    table, expected = (each.table(matrix) for each in made())
    assert_close(table.lookup(rows.to(WHERE)), expected.lookup(rows), torch.float32)
    for x in torch.randn(2, inputs), torch.randn(513, inputs):
        assert_close(table(x.to(WHERE)), expected(x), torch.float32)


def assert_mixes_as_the_oracle(made, dtype, gate_up, down, activation):
    (triton, oracle), routing, (hidden, width) = made(dtype), Routing(len(down), 2), down[0].shape
    router, *plain = random_experts(routing, hidden, width, biased=activation == CLAMPED)
    stacks = router, *(Stack(matrices, each.biases) for matrices, each in zip((gate_up, down), plain, strict=True))
    x = torch.randn(7, hidden).to(dtype)
    mixed = triton.mixture(*map(placed, stacks), routing, activation)(x.to(WHERE))
    assert_close(mixed, oracle.mixture(*stacks, routing, activation)(x.float()), dtype)


@each_form
def test_experts_equal_the_oracle(made, form):
    hidden, width = max(48, form.group) // form.group * form.group, form.group
    gate_up, down = (
        [random_matrix(form, *shape) for _ in range(3)] for shape in ((2 * width, hidden), (hidden, width))
    )
    assert_mixes_as_the_oracle(made, NARROW, gate_up, down, CLAMPED)


def test_experts_may_differ_in_their_forms_and_their_orders(made):
    kinds = (Form("int", 4, 16, True), 32), (Form("int", 6, 32), None), (Form("int", 5, 32), 0)
    down = [random_matrix(form, 16, 32, padding) for form, padding in kinds]
    gate_up = [random_matrix(Form(levels, 8, 16), 64, 16) for levels in ("int", "fp8", "int")]  # No form holds all.
    assert_mixes_as_the_oracle(made, torch.float32, gate_up, down, SILU)


@each_form
def test_a_graph_follows_its_input(made, form):
    matrix, device, x = random_matrix(form, 16, 1024), open_device(WHERE), torch.randn(2, 1024)
    (linear, expected), fed = (each.linear(matrix, None) for each in made()), torch.zeros(2, 1024, device=WHERE)
    with device.step():
        linear(fed)
        replay = device.capture(lambda: linear(fed))
        fed.copy_(x)
        assert_close(replay(), expected(x), torch.float32)


@pytest.mark.slow
def test_an_engine_with_quantised_weights_and_kv_agrees_with_the_reference_in_graphs(tinier, gpu_engine):
    settings, tokens = {"quantization": "int4", "kv_dtype": "int8"}, random_tokens(11)
    engine = gpu_engine(tinier, graphs=GraphRule(2), **settings)
    reference = make_engine(tinier, kernel="torch", **settings)
    for start, stop in (0, 10), (10, 11):
        step = [piece(tokens, start, stop, [3])]
        torch.testing.assert_close(engine.logits(step), reference.logits(step), atol=0.1 if ON_GPU else 1e-2, rtol=0)
    assert engine.graph_steps == 1


@pytest.mark.slow
def test_the_benchmark_times_every_form():
    small = {"hidden_size": 128, "moe_intermediate_size": 128, "num_experts": 2, "num_experts_per_tok": 1}
    rows = list(gpu_quantised.table(QWEN3_30B | small, (16, 128), "float32", DEVICE, (1,), repeats=1))[1:]
    assert [row.split("|")[1].strip() for row in rows] == ["float32", *FORMS]
