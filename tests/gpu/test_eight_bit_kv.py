"""The Triton kernels on an 8-bit KV cache."""

import pytest
import torch

from baton.core import KVShape
from baton.engine import PagedCache
from baton.engine._kv_rows import from_rows, to_rows
from baton.engine.backends import AttentionLayer
from baton.models import ModelSpec
from tests.engine.driving import make_engine, piece, random_tokens, scattered_tables
from tests.gpu.target import ON_GPU
from tests.gpu.test_kernels import CPU, TOLERANCES, WHERE, attend, attend_by_oracle, random_qkv, with_heads

pytestmark = pytest.mark.parametrize("kv_dtype", ["int8", "fp8"])


@pytest.mark.parametrize(
    ("head_dim", "window", "dtype"), [(64, None, torch.bfloat16 if ON_GPU else torch.float16), (22, 20, torch.float32)]
)
def test_the_kernels_store_and_attend_as_the_oracle(tiny, kv_dtype, head_dim, window, dtype):
    torch.manual_seed(0)
    spec, spans = with_heads(ModelSpec.read(tiny), 4, 2, head_dim), [(0, 9), (30, 41), (140, 141)]
    shape = KVShape(1, 2, head_dim, dtype.itemsize, kv_dtype=kv_dtype)
    cache, reference = (PagedCache(shape, 8, 32, where) for where in (WHERE, CPU))
    cache.pages, reference.pages = cache.pages.view(dtype), reference.pages.view(dtype)
    reference.pages.view(torch.float32).fill_(torch.nan)
    tables = scattered_tables(cache, [stop for _, stop in spans])
    for (start, _), table in zip(spans, tables, strict=True):
        slots = [table[token // 8] * 8 + token % 8 for token in range(start)]
        reference.pages[0][:, :, slots] = to_rows(torch.randn(2, 2, start, head_dim), shape, dtype)
    cache.pages.copy_(reference.pages)
    slices = [piece([0] * stop, start, stop, table) for (start, stop), table in zip(spans, tables, strict=True)]
    qkv, layer = random_qkv(spec, 21, dtype), AttentionLayer(0, head_dim**-0.5, window=window)
    qkv[0, -head_dim:] = 0

    out, padding = attend(spec, cache, slices, qkv, layer, bucket=32)
    errors = (out.float().cpu() - attend_by_oracle(spec, reference, slices, qkv, layer)).abs()
    stored, expected = (from_rows(each.pages.cpu(), shape) for each in (cache, reference))
    # A GPU's division is not exact, so it may settle a near tie the other way.
    ties = int((~stored.isclose(expected, rtol=1e-5, atol=1e-9, equal_nan=True)).sum())
    assert ties <= 20 * ON_GPU
    assert errors.max() < (0.25 if ties else TOLERANCES[dtype])
    assert errors.mean() < max(TOLERANCES[dtype] / 4, 1e-3 * bool(ties))
    assert not padding.any()


def test_kv_from_a_cpu_serves_on_a_gpu(tinier, gpu_engine, kv_dtype):
    cpu, gpu = make_engine(tinier, kernel="torch", kv_dtype=kv_dtype), gpu_engine(tinier, kv_dtype=kv_dtype)
    tokens, layers = random_tokens(21), range(1)
    cpu.run([piece(tokens, 0, 20, [0, 1])])
    gpu.cache.write([5, 3], range(20), layers, cpu.cache.read([0, 1], range(20), layers))
    actual, expected = gpu.logits([piece(tokens, 20, 21, [5, 3])]), cpu.logits([piece(tokens, 20, 21, [0, 1])])
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=0)
