"""Recurrent layers and their pool of states. test_families.py has each family's logprobs."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.core import Shard, StartupError
from baton.models import ModelSpec, check_index
from baton.node.ranks._step_delta import StepReader, StepWriter
from tests.adapters import store_of, tiny_adapter
from tests.checkpoints import reference_logits, tiny_checkpoint
from tests.engine.adapting import logprobs_together, pefts_logprobs
from tests.engine.driving import KERNELS, generate, make_engine, piece, random_tokens
from tests.engine.test_sharding import Ranks
from tests.families import RECURRENT_FAMILIES, assert_logprobs_equal_transformers, family_checkpoint, logprobs_in_steps

TOKENS = random_tokens(60)
BLOCKS = list(range(16))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return family_checkpoint(tmp_path_factory, "qwen3-next")


def step(start, stop, source, target, tokens=TOKENS, blocks=BLOCKS):
    return replace(piece(tokens, start, stop, blocks), state_from=source, state_to=target, prompt_len=30)


def assert_last_logits(actual, folder, *sequences):
    expected = torch.stack([reference_logits(folder, tokens)[-1] for tokens in sequences])
    torch.testing.assert_close(actual.log_softmax(1), expected.log_softmax(1), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernel", KERNELS)
def test_steps_may_be_shorter_than_the_convolution_and_end_on_either_side_of_a_chunk(folder, kernel):
    stops = (1, 2, 4, 67, 131, 196, 325, 326, 327)
    assert_logprobs_equal_transformers(make_engine(folder, kernel=kernel), folder, stops=stops)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize(("key_dim", "value_dim", "taps"), [(128, 128, 4), (15, 14, 1)])
def test_heads_may_have_the_published_size_or_fill_no_vector(tmp_path, kernel, key_dim, value_dim, taps):
    sizes = {"linear_key_head_dim": key_dim, "linear_value_head_dim": value_dim, "linear_conv_kernel_dim": taps}
    heads = {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
    folder = tiny_checkpoint(tmp_path, **RECURRENT_FAMILIES["qwen3.5"] | sizes | heads)
    assert_logprobs_equal_transformers(make_engine(folder, kernel=kernel), folder)


@pytest.mark.parametrize("kernel", KERNELS)
def test_forks_go_on_from_one_state_and_leave_it_for_a_later_one(folder, kernel):
    engine, other = make_engine(folder, kernel=kernel), TOKENS[:32] + random_tokens(9, seed=1)
    engine.run([step(0, 32, None, 5)])
    forks = [step(32, 33, 5, 1), step(32, 41, 5, 2, other, [0, 1, 20])]
    assert_last_logits(engine.logits(forks), folder, TOKENS[:33], other)
    engine.cache.states.copy(5, 7)
    for slot in 7, 5:
        assert_last_logits(engine.logits([step(32, 60, slot, slot)]), folder, TOKENS)


def test_a_replayed_step_may_have_more_sequences_than_the_one_that_was_recorded(folder):
    engine, tables = make_engine(folder), [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
    engine.run([step(0, 31, None, slot, blocks=table) for slot, table in enumerate(tables)])
    assert_last_logits(engine.logits([step(31, 34, 0, 9, blocks=tables[0])]), folder, TOKENS[:34])
    decodes = [step(31, 32, slot, slot, blocks=table) for slot, table in enumerate(tables)]
    assert_last_logits(engine.logits(decodes), folder, *[TOKENS[:32]] * 3)


@pytest.mark.parametrize(("senders", "receivers"), [(2, 4), (4, 1)])
@pytest.mark.parametrize("name", RECURRENT_FAMILIES)
def test_a_sequence_moves_between_unequal_ranks_kernels_and_blocks(tmp_path_factory, name, senders, receivers):
    folder = family_checkpoint(tmp_path_factory, name)
    sender, receiver = Ranks(folder, senders, kernel="torch"), Ranks(folder, receivers, block_size=5)
    sender.logits([step(0, 37, None, 3)])
    whole, kv, states = ModelSpec.read(folder).kv_shape("float32"), {}, {}
    tokens, layers = range(37), range(whole.layers)
    for rank, engine in enumerate(sender.engines):
        for own, head in enumerate(Shard(rank, senders).kv_heads(whole.heads)):
            kv[head] = engine.cache.read(BLOCKS, tokens, layers, range(own, own + 1))
        for own, head in enumerate(Shard(rank, senders).part(whole.state.heads)):
            states[head] = memoryview(bytearray(whole.state.slot_bytes // whole.state.heads))
            engine.cache.states.read_into(states[head], 3, range(whole.state.layers), range(own, own + 1))
    for rank, engine in enumerate(receiver.engines):
        for own, head in enumerate(Shard(rank, receivers).kv_heads(whole.heads)):
            engine.cache.write(BLOCKS, tokens, layers, kv[head], range(own, own + 1))
        for own, head in enumerate(Shard(rank, receivers).part(whole.state.heads)):
            for layer in range(whole.state.layers):
                data = states[head][layer * whole.state.head_bytes :][: whole.state.head_bytes]
                engine.cache.states.write(8, range(layer, layer + 1), range(own, own + 1), data)
    assert_last_logits(receiver.logits([step(37, 38, 8, 8)]), folder, TOKENS[:38])


@pytest.mark.parametrize(
    ("slices", "message"),
    [
        ([step(0, 4, None, None)], "to slot None"),
        ([step(0, 4, None, 64)], "to slot 64, in a pool of 64"),
        ([step(0, 4, 1, 1)], "tokens 0 to 4 cannot go from the state in slot 1"),
        ([step(4, 5, None, 1)], "in slot None"),
        ([step(4, 5, -1, 1)], "in slot -1"),
        ([step(0, 4, None, 1), step(0, 4, None, 1)], "another slice of its step writes"),
        ([step(4, 5, 1, 1), step(4, 5, 1, 2)], "another slice of its step writes"),
        ([replace(step(59, 61, 1, 1), draft=(3,))], "takes no draft"),
    ],
)
def test_a_step_that_would_spoil_a_state_is_refused_and_changes_none(folder, slices, message):
    engine = make_engine(folder)
    with pytest.raises(ValueError, match=message):
        engine.run(slices)
    assert engine.cache.states.values.isnan().all()


def test_bytes_that_do_not_fit_a_state_are_refused(folder):
    states = make_engine(folder).cache.states
    data, first = memoryview(bytes(states.shape.head_bytes)), range(1)
    for slot, layers, heads in (-1, first, first), (64, first, first), (0, range(2, 3), first), (0, first, range(2)):
        with pytest.raises(ValueError, match=r"outside|bytes, not"):
            states.write(slot, layers, heads, data)


def test_followers_are_told_the_slots():
    slices = StepReader().read(StepWriter().write([step(0, 4, None, 0), step(4, 5, 2, 3)]))
    assert [(each.state_from, each.state_to) for each in slices] == [(None, 0), (2, 3)]


def test_only_the_layers_that_attend_have_kv_and_tell_of_it(folder):
    engine, heard = make_engine(folder), []
    engine.run([step(0, 4, None, 0)], heard.append)
    assert (heard, engine.cache.shape.layers, engine.cache.shape.state.layers) == ([1], 1, 2)


def test_ranks_must_divide_the_key_heads(tmp_path):
    spec = ModelSpec.read(tiny_checkpoint(tmp_path, **RECURRENT_FAMILIES["qwen3.5"] | {"linear_num_key_heads": 2}))
    with pytest.raises(StartupError, match=r"does not divide the 2 key heads of .* Use one of: 1, 2\."):
        spec.sharded(Shard(0, 4))


def test_random_weights_are_the_same_model_on_any_number_of_ranks(folder):
    one, two = make_engine(folder, dummy_seed=1), Ranks(folder, 2, dummy_seed=1)
    assert generate(one, [TOKENS], 4) == generate(two, [TOKENS], 4)


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_may_be_stored_either_way_beside_a_draft_layer(tmp_path_factory, tmp_path, stacked, caplog):
    source = family_checkpoint(tmp_path_factory, "qwen3.5-moe-vision")
    tensors = load_file(source / "model.safetensors") | {"mtp.fc.weight": torch.ones(2, 2)}
    for prefix in (f"model.language_model.layers.{index}.mlp.experts." for index in range(3) if stacked):
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}{expert}.{kind}_proj.weight") for expert in range(6)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {f"{prefix}gate_up_proj": torch.cat([gate, up], dim=1), f"{prefix}down_proj": down}
    shutil.copy(source / "config.json", tmp_path)
    save_file(tensors, tmp_path / "part.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "part.safetensors")}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    check_index(ModelSpec.read(tmp_path), tmp_path)
    assert_logprobs_equal_transformers(Ranks(tmp_path, 2), source)
    assert "does not use" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("name", ["qwen3.5-moe-vision", "qwen3-next"])
def test_an_fp8_checkpoint_equals_transformers_on_its_decoded_weights(tmp_path_factory, tmp_path, name, ranks):
    """As Qwen publishes them: in blocks, but for the tables, the routers and the narrow gates."""
    source, block = family_checkpoint(tmp_path_factory, name), 32
    coded, decoded = load_file(source / "model.safetensors"), load_file(source / "model.safetensors")
    for key in [key for key in coded if key.endswith(("_proj.weight", "_qkv.weight", "_z.weight", "_qkvz.weight"))]:
        scales = torch.nn.functional.max_pool2d(coded[key].abs()[None], block, ceil_mode=True)[0] / 448
        spread = scales.kron(torch.ones(block, block))[: coded[key].shape[0], : coded[key].shape[1]]
        coded[key], coded[f"{key}_scale_inv"] = (coded[key] / spread).to(torch.float8_e4m3fn), scales
        decoded[key] = coded[key].float() * spread
    method = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [block, block]}
    config = json.loads((source / "config.json").read_text())
    for kind, tensors, more in ("coded", coded, {"quantization_config": method}), ("decoded", decoded, {}):
        (tmp_path / kind).mkdir()
        (tmp_path / kind / "config.json").write_text(json.dumps(config | more))
        save_file(tensors, tmp_path / kind / "model.safetensors")
    assert_logprobs_equal_transformers(Ranks(tmp_path / "coded", ranks), tmp_path / "decoded")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next"])
def test_an_adapter_on_the_recurrent_and_the_gated_layers_equals_peft(tmp_path_factory, tmp_path, name):
    folder = family_checkpoint(tmp_path_factory, name)
    adapter = tiny_adapter(tmp_path / "adapter", folder, r=4, target_modules=r".*_attn\.(\w+_proj|in_proj_\w+)")
    store, digests = store_of(tmp_path, folder, adapter)
    actual = logprobs_together(Ranks(folder, 2, adapters=store, max_loras=1), ["", *digests])
    torch.testing.assert_close(actual, pefts_logprobs(folder, [None, adapter]), atol=1e-4, rtol=0)


def test_weights_and_kv_in_eight_bits_stay_close_to_transformers_on_any_ranks(folder):
    tokens, actual = logprobs_in_steps(make_engine(folder, quantization="int8", kv_dtype="int8"))
    assert 1e-4 < (actual - reference_logits(folder, tokens).log_softmax(1)).abs().median() < 0.15
    whole, split = make_engine(folder, quantization="int8"), Ranks(folder, 2, quantization="int8")
    torch.testing.assert_close(logprobs_in_steps(whole), logprobs_in_steps(split), atol=1e-4, rtol=0)
