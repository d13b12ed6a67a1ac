"""Windowed layers in a pool of their own, with the Triton kernels."""

from dataclasses import replace

import pytest

from baton.core import GraphRule
from baton.engine._batch import Limits
from baton.engine.backends.cuda._rows import RowPacker
from tests.checkpoints import tiny_checkpoint
from tests.engine.driving import piece, random_tokens
from tests.engine.windowed import assert_served_as_by_transformers
from tests.families import FAMILIES
from tests.gpu.target import ON_GPU


@pytest.mark.slow
def test_tokens_equal_transformers_across_a_hand_off_and_forks_in_graphs_and_eager_steps(gpu_engine, tmp_path):
    layers = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    nodes, _ = assert_served_as_by_transformers(
        tiny_checkpoint(tmp_path, "ministral", num_attention_heads=2, num_key_value_heads=1, **layers),
        lambda folder, **pools: gpu_engine(folder, budget=12, graphs=GraphRule(8, warms_up=ON_GPU), **pools),
        [random_tokens(39)],
        count=4,
        prefill_chunk_size=12,
    )
    assert (nodes["prefill-0"].core.steps, nodes["decode-0"].engine.graph_steps) == (4, 3)


@pytest.mark.slow
def test_wide_full_layers_share_out_each_tile_and_cross_a_hand_off(gpu_engine, tmp_path):
    """Four tokens fill a program of the full layer, so a chunk of 11 takes three."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 2, "global_head_dim": 128}
    layers = {"num_hidden_layers": 2, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
    assert_served_as_by_transformers(
        tiny_checkpoint(tmp_path, **FAMILIES["gemma4-unified-vision"] | heads | layers),
        lambda folder, **pools: gpu_engine(folder, budget=12, graphs=GraphRule(8, warms_up=ON_GPU), **pools),
        [random_tokens(39)],
        count=3,
        prefill_chunk_size=11,
    )


def test_window_tables_are_laid_out_as_the_others_and_checked():
    packer, tokens = RowPacker(Limits(4, 100, 64, 256, window_blocks=5), 2), random_tokens(9)
    decode = replace(piece(tokens, 7, 8, [70, 71, 72]), window_blocks=[0, 4])
    chunk = replace(piece(tokens, 0, 3, [80]), window_blocks=[2, 3])
    assert packer.pack([decode, chunk]).window_blocks.tolist() == [0, 4, 2]
    decode.start, decode.stop = 8, 9
    for further in [], [5]:
        with pytest.raises(ValueError, match="windowed layers"):
            packer.pack([replace(decode, window_blocks=decode.window_blocks + further)])
    decode.window_blocks.append(1)
    rows = packer.pack([decode, chunk])
    assert (rows.blocks.tolist(), rows.window_blocks.tolist()) == ([70, 71, 72, 80], [0, 4, 1, 2])
