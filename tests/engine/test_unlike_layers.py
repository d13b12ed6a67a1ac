"""Layers that differ in their heads or share their KV, as Gemma 4's do."""

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.core import AttemptId, Shard, StartupError
from baton.models import ModelSpec
from baton.settings import Settings
from baton.simulator import Costs, SimulatedCluster
from kv_transfer import Endpoint, Landing, sent_heads, write_frame
from kv_transfer._frames import Piece, Source
from kv_transfer._lanes import lanes
from tests.checkpoints import reference_logits, tiny_checkpoint
from tests.engine.driving import make_engine, piece, random_tokens, scattered_tables
from tests.engine.serving import serve_forks
from tests.engine.test_sharding import Ranks
from tests.families import FAMILIES, assert_logprobs_equal_transformers, family_checkpoint, logprobs_in_steps
from tests.quantised_checkpoints import FORMATS, quantise

SHARED, EXPERTS, UNIFIED = "gemma4-shared-kv", "gemma4-moe-vision", "gemma4-unified-vision"
ATTEMPT = AttemptId("controller", 1)


def hand_off(shape, senders, receivers, tables, tokens):
    """As the ranks' links do, in small frames."""
    held = [Shard(rank, len(receivers)).kv_heads(shape.heads) for rank in range(len(receivers))]
    own = (shape.sharded(Shard(rank, len(receivers))) for rank in range(len(receivers)))
    landings = [Landing(each, ATTEMPT, "d", tokens, heads.start) for each, heads in zip(own, held, strict=True)]
    for rank, engine in enumerate(senders):
        shard = Shard(rank, len(senders))
        source = Source(engine.cache, tables[0], ATTEMPT, "d", shard.kv_heads(shape.heads).start)
        for lane in lanes(sent_heads(shard, shape.heads), [Endpoint("", heads) for heads in held]):
            for part in source.pieces(Piece(tokens, range(shape.layers), lane.heads), 3000):
                frame = source.read(part, memoryview(bytearray(part.nbytes(engine.cache.shape))))
                assert frame.data.nbytes <= 3000
                for target in lane.ranks:
                    landings[target].accept(frame)
                    write_frame(receivers[target].cache, tables[1], frame, held[target].start)
                    landings[target].written()
    assert all(landing.complete for landing in landings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "prefill", "decode", "kv_dtype"),
    [
        (EXPERTS, 4, 1, "auto"),
        (EXPERTS, 2, 4, "auto"),
        (EXPERTS, 4, 2, "int8"),
        (UNIFIED, 2, 1, "fp8"),
        (UNIFIED, 1, 4, "auto"),
        (SHARED, 4, 2, "auto"),
    ],
)
def test_logprobs_equal_transformers_after_a_hand_off_between_unequal_ranks(
    tmp_path_factory, name, prefill, decode, kv_dtype
):
    folder, tokens = family_checkpoint(tmp_path_factory, name), random_tokens(50)
    nodes = [Ranks(folder, size, block_size=block, kv_dtype=kv_dtype) for size, block in ((prefill, 4), (decode, 3))]
    tables = [scattered_tables(node.cache, [50])[0] for node in nodes]
    nodes[0].logits([piece(tokens, 0, 41, tables[0], choices=())])
    shape = replace(ModelSpec.read(folder).kv_shape("float32"), kv_dtype=kv_dtype)
    hand_off(shape, nodes[0].engines, nodes[1].engines, tables, range(41))
    stayed, actual = (
        node.logits([replace(piece(tokens, 41, 50, table), scored=range(42, 50))]).log_softmax(1)
        for node, table in zip(nodes, tables, strict=True)
    )
    expected = reference_logits(folder, tokens)[41:].log_softmax(1)
    torch.testing.assert_close(actual, stayed, atol=1e-4 if kv_dtype == "auto" else 0.02, rtol=0)
    errors = (actual - expected).abs()
    assert errors.max() < 1e-4 if kv_dtype == "auto" else errors.median() < 0.1


@pytest.mark.parametrize("name", [SHARED, EXPERTS])
@pytest.mark.parametrize("event", ["hit", "preemption", "move", "recovery"])
def test_the_logprobs_of_forks_equal_transformers_after_each_event(tmp_path_factory, name, event):
    folder, prompt = family_checkpoint(tmp_path_factory, name), random_tokens(61)

    def engine_for(config):
        return make_engine(
            folder, **{key: getattr(config, key) for key in ("block_size", "num_blocks", "window_blocks")}
        )

    def serve(tokens):
        return serve_forks(cluster, folder, tokens)[0]

    sizes = {"num_blocks": 28 if event == "preemption" else 64, "block_size": 4, "prefill_chunk_size": 16}
    settings = Settings(decode=2, local_prefill="never", **sizes)
    window = ModelSpec.read(folder).window
    cluster = SimulatedCluster(settings, Costs(step_s=0.02), 0, make_engine=engine_for, window=window, window_share=0)
    decoders = [node for node_id, node in cluster.nodes.items() if "decode" in node_id]

    def disturb():
        (busy,) = (node for node in decoders if node.core.attempts)
        (cluster.crash if event == "recovery" else lambda node: node.post(partial(node.core.drain, moves=True)))(busy)

    if event in ("move", "recovery"):
        cluster.clock.at(0.3, disturb)
    serve(prompt)
    if event == "hit":
        assert serve(prompt + random_tokens(9, seed=1)) == 60
    elif event == "preemption":
        assert any(node.core.scheduler.preemptions for node in decoders)
    else:
        assert all(node.core.steps for node in decoders)
        assert sum(node.core.arrivals.sequences_moved for node in decoders) == 2 * (event == "move")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_heads_of_the_published_sizes_equal_transformers_in_a_longer_context(tmp_path, dtype):
    sizes = {"num_attention_heads": 8, "head_dim": 256, "global_head_dim": 512, "sliding_window": 128}
    folder = tiny_checkpoint(tmp_path, **FAMILIES[UNIFIED] | sizes | {"num_hidden_layers": 2, "layer_types": None})
    tokens, actual = logprobs_in_steps(make_engine(folder, dtype=dtype, num_blocks=80), stops=(200, 598, 599, 600))
    errors = (actual - reference_logits(folder, tokens).log_softmax(1)).abs()
    assert errors.max() < 1e-3 if dtype == "float32" else errors.mean() < 0.04


def test_layers_that_only_read_kv_compute_only_the_wanted_rows(tmp_path_factory):
    engine, rows = make_engine(family_checkpoint(tmp_path_factory, SHARED)), []
    layers = engine._model._layers
    for index, layer in enumerate(layers):
        layers[index] = replace(layer, qkv=lambda x, own=layer.qkv: rows.append(len(x)) or own(x))
    engine.logits([piece(random_tokens(30), 0, 30, [0, 1])])
    assert (rows, engine.cache.shape.layers) == ([30, 30, 1, 1], 2)


def test_the_idle_weights_of_layers_that_only_read_kv_may_be_stored(tmp_path, caplog):
    path = tiny_checkpoint(tmp_path, **FAMILIES[SHARED]) / "model.safetensors"
    stored = load_file(path)
    save_file(
        stored | {f"model.layers.3.self_attn.{name}.weight": torch.ones(1) for name in ("k_norm", "v_proj")}, path
    )
    assert_logprobs_equal_transformers(make_engine(tmp_path), tmp_path)
    assert "does not use" not in caplog.text


@pytest.mark.parametrize("name", [SHARED, EXPERTS])
def test_weights_that_are_rounded_to_8_bits_stay_close_to_transformers(tmp_path, name):
    widths = {"hidden_size_per_layer_input": 32 * (name == SHARED), "moe_intermediate_size": 32, "global_head_dim": 32}
    folder = tiny_checkpoint(tmp_path, **FAMILIES[name] | widths)
    tokens, actual = logprobs_in_steps(make_engine(folder, quantization="int8"))
    assert 1e-4 < (actual - reference_logits(folder, tokens).log_softmax(1)).abs().median() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize(("name", "form"), [(SHARED, "fp8 by ragged block"), (EXPERTS, "fp8 by row")])
def test_an_fp8_checkpoint_equals_transformers_on_its_decoded_weights(tmp_path, name, form):
    """Every linear module is quantised, as by a recipe that leaves out neither routers nor the layers' inputs."""
    plain, ends = tiny_checkpoint(tmp_path / "plain", **FAMILIES[name]), ("proj", "projection", "input_gate")
    packed = quantise(plain, tmp_path / "packed", *FORMATS[form](), lambda key: key[: -len(".weight")].endswith(ends))
    for engine in make_engine(packed), Ranks(packed, 2):
        assert_logprobs_equal_transformers(engine, plain)


def test_ranks_must_suit_both_numbers_of_kv_heads(tmp_path_factory, tmp_path):
    config = json.loads((family_checkpoint(tmp_path_factory, SHARED) / "config.json").read_text())
    full = {"num_key_value_heads": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 6, "per_layer_config": {"1": full, "3": full}}
    (tmp_path / "config.json").write_text(json.dumps(config | heads))
    with pytest.raises(StartupError, match=r"3 neither divides the model's 2 KV heads .* one of: 1, 2, 6\."):
        ModelSpec.read(tmp_path).sharded(Shard(0, 3))


def test_the_published_mixture_is_sized_by_each_layers_own_heads():
    if not (path := Path(os.environ.get("TRACE_DATA", ""), "configs", "google--gemma-4-26B-A4B_config.json")).is_file():
        pytest.skip("TRACE_DATA does not name a folder with configs")
    spec = ModelSpec.read_config(path)
    shape = replace(spec.kv_shape("bfloat16"), window=spec.window)
    assert (shape.pool_bytes(1, 0), shape.pool_bytes(0, 1)) == (20 << 10, 200 << 10)
    assert (round(spec.active_parameter_count / 1e9, 1), spec.tensor_parallel_sizes) == (3.8, [1, 2, 4, 8, 16])
