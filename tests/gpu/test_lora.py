"""LoRA with the Triton kernels, in eager steps and in padded graphs."""

from itertools import pairwise

import pytest
import torch

from baton.core import GraphRule
from baton.engine.backends import LoraBank
from baton.engine.backends.cuda.triton._lora import add_lora
from tests.gpu.target import DEVICE, ON_GPU

DTYPES = [torch.float32, torch.bfloat16] if ON_GPU else [torch.float32]


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_row_gains_its_own_adapter_whatever_is_beside_it(dtype):
    """Several tiles of rows, of columns and of ranks, and several spans of inputs, none of them whole."""
    generator, edges, ranks = torch.Generator().manual_seed(0), [0, 130, 150, 300], [[20, 0, 4], [0, 0, 0], [8, 8, 12]]
    shapes = (37, 300), (37, 200), (3, 3, 20, 200), (3, 20, 300)
    base, x, a, b = (torch.randn(shape, generator=generator).mul(0.2).to(dtype) for shape in shapes)
    slots, expected = torch.randint(-1, 3, (40,), generator=generator, dtype=torch.int32), base.float().clone()
    for slot, own in enumerate(ranks):
        rows = slots[:37] == slot
        for part, (rank, (first, stop)) in enumerate(zip(own, pairwise(edges), strict=True)):
            low = x[rows].float() @ a[slot, part, :rank].float().T
            expected[rows, first:stop] += low @ b[slot, :rank, first:stop].float()
            a[slot, part, rank:], b[slot, rank:, first:stop] = torch.nan, torch.nan
    bank = LoraBank(
        a.to(DEVICE), b.to(DEVICE), *(torch.tensor(e, dtype=torch.int32).to(DEVICE) for e in (ranks, edges))
    )

    def run(rows):
        return add_lora(base[rows].to(DEVICE, copy=True), x[rows].to(DEVICE), bank, slots[rows].to(DEVICE)).cpu()

    actual = run(slice(0, 37))
    torch.testing.assert_close(actual.float(), expected, atol=1e-5 if dtype == torch.float32 else 0.03, rtol=0)
    assert torch.equal(run(slice(4, 7)), actual[4:7])


@pytest.mark.slow
def test_three_adapters_and_the_base_equal_peft_in_graphs_that_others_were_captured_for(gpu_engine, tiny, tmp_path):
    pytest.importorskip("peft")
    from tests.adapters import store_of, three_adapters
    from tests.engine.adapting import logprobs_together, pefts_logprobs

    stops, folders = (2, 7, 8), list(three_adapters(tmp_path, tiny).values())
    store, digests = store_of(tmp_path, tiny, *folders)
    engine = gpu_engine(adapters=store, max_loras=3, budget=24, max_num_seqs=5, graphs=GraphRule(16, warms_up=ON_GPU))
    expected = pefts_logprobs(tiny, [*folders, None], stops)
    # The steps have 8, 20 and 4 rows, and then 6, 15 and 3, which leaves padding where an adapter's rows were.
    torch.testing.assert_close(logprobs_together(engine, [*digests, ""], stops), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(logprobs_together(engine, digests[::-1], stops), expected[:3].flip(0), atol=1e-4, rtol=0)
    assert engine.graph_steps == 5
