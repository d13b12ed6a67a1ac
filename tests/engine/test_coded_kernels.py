"""The CPU kernels for quantised weights, against the values of their codes."""

import pytest
import torch

from baton.engine.backends.cpu import Arena
from baton.hardware import INTEGER_KERNELS, cpu_kernels
from tests.quantised import FORMS, random_matrix

pytestmark = pytest.mark.skipif(not cpu_kernels(), reason="the kernels are not built")

ARITHMETICS = [(each, False) for each in cpu_kernels()] + [
    (each, True) for each in cpu_kernels() if each in INTEGER_KERNELS
]


def packed(matrix, variant, in_integers, threads=1):
    from baton.engine.backends.cpu._coded import CodedLinear
    from baton.engine.backends.cpu._kernels import Kernels

    return CodedLinear(matrix, None, Kernels(variant, threads), Arena(), in_integers)


@pytest.mark.parametrize(("variant", "in_integers"), ARITHMETICS)
@pytest.mark.parametrize("reordered", [False, True])
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_each_form_multiplies_and_reads_back_as_its_values_whatever_the_batch(form, reordered, variant, in_integers):
    matrix = random_matrix(form, 75, 1664, reordered)
    linear, values = packed(matrix, variant, in_integers), matrix.read()
    x, rows = (
        torch.randn(37, values.shape[1], generator=torch.Generator().manual_seed(1)),
        torch.tensor([74, 0, 33, 17]),
    )
    batch, tolerance = linear(x), 1e-3 if in_integers else 1e-6
    for actual, expected in (batch, x @ values.T), (linear.lookup(rows), values[rows]):
        assert (actual - expected).norm() < tolerance * expected.norm()
    for count in 1, 2, 5, 9:
        assert torch.equal(linear(x[:count]), batch[:count])
    assert torch.equal(packed(matrix, variant, in_integers, threads=2)(x), batch)


@pytest.mark.parametrize("variant", sorted(set(cpu_kernels()) & set(INTEGER_KERNELS)))
@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_spike_in_the_weights_and_in_the_inputs_overflows_nothing(form, variant):
    matrix = random_matrix(form, 16, 768)
    matrix.quantised.read().scales[:, 1] *= 1e4
    x = torch.zeros(24, 768)
    x[:, form.group], x[1] = 1e3, matrix.read()[0]
    expected = x @ matrix.read().T
    assert (packed(matrix, variant, True)(x) - expected).norm() < 1e-3 * expected.norm()
