"""Gated DeltaNet in Triton and in fla-core, against the reference and against transformers."""

import pytest
import torch

from baton.core import GraphRule, StateShape
from baton.engine._batch import NO_STATE, StateSpan
from baton.engine.backends import RecurrentLayer
from baton.engine.backends._delta_rule import recur
from baton.engine.backends.cuda import DeviceStates, open_device
from baton.engine.backends.cuda._cache import DeviceBuffer
from baton.engine.backends.cuda.triton import _recurrence
from baton.hardware._gpu_memory import activation_bytes
from baton.models import RecurrenceSpec
from tests.checkpoints import tiny_checkpoint
from tests.engine.driving import piece, random_tokens
from tests.families import RECURRENT_FAMILIES, assert_logprobs_equal_transformers
from tests.gpu.target import DEVICE, ON_GPU
from tests.gpu.test_memory import peak_bytes

PUBLISHED = RecurrenceSpec(key_heads=2, group=3, key_dim=128, value_dim=128, taps=4)


def assert_equals_reference(spec, lengths, tolerance, chunked=None):
    """The spans start afresh, go on in place, and go on in another slot. Two rows and a span are padding."""
    torch.manual_seed(0)
    slots = [(NO_STATE, 3), (1, 1), (0, 4)]
    spans = [StateSpan(sum(lengths[:index]), length, *slots[index]) for index, length in enumerate(lengths)]
    rows, heads, convolved = sum(lengths), spec.value_heads, spec.key_heads * spec.channels
    pool = torch.randn(5, 2, spec.key_heads, spec.state_floats)
    pool[2:] = torch.nan
    vectors = torch.randn(spec.taps, convolved), torch.rand(heads) / 8, torch.randn(heads), torch.randn(spec.value_dim)
    inputs = torch.randn(rows + 2, convolved + heads * spec.value_dim), torch.randn(rows + 2, 2 * heads)
    own_pool = pool.to(DEVICE, copy=True)
    rule = _recurrence.DeltaRule(spec, 1e-6, own_pool, torch.float32)
    rule._chunked = chunked
    words = torch.tensor([*spans, (0, 0, 0, 0)], dtype=torch.int32, device=DEVICE).flatten()
    layer = RecurrentLayer(1, *(each.to(DEVICE) for each in vectors))
    actual = rule.prepare(rows + 2, words, spans)(layer, *(each.to(DEVICE) for each in inputs)).cpu()
    expected = recur(spec, 1e-6, pool, spans, RecurrentLayer(1, *vectors), *(each[:rows] for each in inputs))
    torch.testing.assert_close(actual, torch.cat([expected, 0 * expected[:2]]), atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(own_pool.cpu(), pool, atol=tolerance, rtol=tolerance, equal_nan=True)


def test_the_kernels_equal_the_reference_and_touch_only_their_slots():
    assert_equals_reference(RecurrenceSpec(2, 2, 12, 40, 4), [2, 1, 4], 1e-4)
    assert_equals_reference(*((PUBLISHED, [70, 1, 600]) if ON_GPU else (RecurrenceSpec(1, 1, 8, 6, 3), [18])), 1e-4)


class Counter(int):
    """The interpreter counts a kernel's loops in Python's integers, which lack this method of Triton's."""

    def to(self, _):
        return int(self)


@pytest.mark.slow
def test_long_spans_go_to_the_chunked_kernels_beside_a_decode(monkeypatch):
    pytest.importorskip("fla.ops")
    spec, lengths, calls = PUBLISHED, [512, 1, 700], []
    if not ON_GPU:
        spec, lengths = RecurrenceSpec(2, 2, 16, 16, 4), [9, 1, 70]
        monkeypatch.setattr(_recurrence, "LEAST_CHUNKED", 9)
        monkeypatch.setattr("triton.runtime.autotuner.Autotuner.prune_configs", lambda self, _: self.configs[:1])
        monkeypatch.setattr("triton.runtime.autotuner.Autotuner._bench", lambda *_, **__: [0, 0, 0])
        monkeypatch.setattr(
            "fla.ops.common.chunk_delta_h.range", lambda *ends: map(Counter, range(*ends)), raising=False
        )

    def chunked(queries, *others, **named):
        calls.append(queries.shape[1])
        return _recurrence._chunked_kernels()(queries, *others, **named)

    # A GPU's products are in TF32.
    assert_equals_reference(spec, lengths, 3e-2 if ON_GPU else 1e-4, chunked)
    assert calls == lengths[::2]


@pytest.mark.slow
def test_a_hybrid_equals_transformers_in_eager_steps_and_in_padded_graphs_and_fits_its_share(gpu_engine, tmp_path):
    narrow = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_value_head_dim": 16}
    layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "linear_attention"]}
    folder = tiny_checkpoint(tmp_path, **RECURRENT_FAMILIES["qwen3-next"] | narrow | layers)
    engine = gpu_engine(folder, block_size=4, max_num_seqs=2, graphs=GraphRule(8, warms_up=ON_GPU))
    assert_logprobs_equal_transformers(engine, folder, stops=(5, 11, 12, 13))
    assert engine.graph_steps == 3
    step, share = [piece(random_tokens(48), 0, 48, list(range(12)))], activation_bytes(engine.spec, "float32", 48)
    assert share / 4 < peak_bytes(lambda: engine.logits(step)) <= share


@pytest.mark.parametrize("on_device", [False, True])
def test_a_state_is_copied_and_moved_by_layers_and_heads(on_device):
    device = open_device(torch.device(DEVICE))
    states, values = DeviceStates(StateShape(3, 4, 24), 3, device), torch.randn(3, 3, 4, 6)
    with device.step():
        states.values.copy_(values)
    size = 2 * 2 * 24
    data = DeviceBuffer(states.values.new_empty(size, dtype=torch.uint8), device) if on_device else bytearray(size)
    data = data if on_device else memoryview(data)
    states.copy(0, 1)
    states.read_into(data, 1, range(1, 3), range(2, 4))
    states.write(2, range(2), range(1, 3), data)
    values[1], values[2, :2, 1:3] = values[0], values[0, 1:, 2:]
    with device.step():
        assert states.values.cpu().equal(values)
