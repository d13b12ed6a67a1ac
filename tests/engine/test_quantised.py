"""Quantised checkpoints, against transformers on the values that each format's package reads from them."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.core import Shard, StartupError
from baton.engine._weights import Checkpoint, open_matrix
from baton.engine.backends.cpu import Arena
from baton.hardware import cpu_kernels
from baton.models import ModelSpec, as_stored, check_index, layer_weights
from tests.checkpoints import reference_logits, tiny_checkpoint
from tests.engine.driving import make_engine
from tests.engine.test_sharding import Ranks
from tests.families import FAMILIES, assert_logprobs_equal_transformers, logprobs_in_steps
from tests.quantised_checkpoints import FORMATS, gptq, quantise

DOWN = "model.layers.1.mlp.down_proj"


def pair(root, name, **settings):
    plain = tiny_checkpoint(root / "plain", **settings)
    return quantise(plain, root / "packed", *FORMATS[name]()), plain


def mean_error(engine, folder):
    tokens, actual = logprobs_in_steps(engine)
    return float((actual - reference_logits(folder, tokens).log_softmax(1)).abs().mean())


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_the_values_and_the_logprobs_that_its_package_does(tmp_path, name, caplog):
    packed, plain = pair(tmp_path, name)
    for key, expected in load_file(plain / "model.safetensors").items():
        torch.testing.assert_close(Checkpoint(packed).read(key, *expected.shape), expected, rtol=1e-6, atol=1e-7)
    # Two ranks cut the 96 inputs of the MLP's second projection within a group.
    for engine in make_engine(packed), make_engine(packed, kernel="torch"), Ranks(packed, 2):
        assert_logprobs_equal_transformers(engine, plain)
    assert mean_error(make_engine(packed, dtype="bfloat16"), plain) < 0.04
    assert not caplog.text


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).with_name("written").glob("*.safetensors")), ids=lambda p: p.stem
)
def test_what_autoawq_and_gptqmodel_wrote_reads_as_they_read_it(tmp_path, path):
    method, bits = path.stem.split("-")[:2]
    config = json.loads((tiny_checkpoint(tmp_path) / "config.json").read_text())
    section = {"quant_method": method.removesuffix("_v2"), "bits": int(bits), "group_size": 16}
    section |= {} if method == "awq" else {"checkpoint_format": method}
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": section}))
    (tmp_path / "model.safetensors").write_bytes(path.read_bytes())
    expected = load_file(path)["values"]
    actual = Checkpoint(tmp_path).read("a.weight", *expected.shape)
    assert torch.equal(actual.half(), expected)


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen3-moe", "block fp8"), ("mixtral", "gptq in act-order"), ("phi4-mini", "awq"), ("granite", "int8")],
)
def test_experts_fused_tensors_and_biases_work_quantised_over_ranks(tmp_path, family, name):
    widths = {key: 64 for key in FAMILIES[family] if key.endswith("intermediate_size")}
    packed, plain = pair(tmp_path, name, **FAMILIES[family] | widths)
    assert_logprobs_equal_transformers(Ranks(packed, 4), plain)


def test_the_tensors_that_are_present_decide_what_is_quantised(tmp_path, caplog):
    plain, wanted = tiny_checkpoint(tmp_path / "plain"), re.compile(r".*(0\.mlp.*|q_proj|lm_head)\.weight").fullmatch
    packed = quantise(plain, tmp_path / "packed", *FORMATS["gptq in act-order"](), wanted)
    assert_logprobs_equal_transformers(make_engine(packed), plain)
    assert "v_proj.weight are quantised too differently to be fused" in caplog.text


def test_autogptqs_biases_of_zeros_and_scales_for_attention_are_passed_over_but_no_other_bias(tmp_path, caplog):
    packed, plain = pair(tmp_path, "gptq")
    tensors = load_file(path := packed / "model.safetensors")
    tensors[f"{DOWN}.bias"] = torch.zeros_like(tensors[f"{DOWN}.scales"][0])
    tensors |= {f"model.layers.0.self_attn.{name}": torch.ones(1) for name in ("q_scale", "k_scale", "v_zero_point")}
    save_file(tensors, path := path.rename(packed / "shard.safetensors"))
    index = packed / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": dict.fromkeys(tensors, path.name)}))
    check_index(ModelSpec.read(packed), packed)
    assert_logprobs_equal_transformers(make_engine(packed), plain)
    assert not caplog.text
    tensors[f"{DOWN}.bias"][-1] = 1
    save_file(tensors, path)
    with pytest.raises(StartupError, match=f"{DOWN}.bias, which is no part"):
        make_engine(packed)


def test_the_older_key_of_compressed_tensors_is_read(tmp_path):
    packed, plain = pair(tmp_path, "int8")
    config = packed / "config.json"
    config.write_text(config.read_text().replace("quantization_config", "compression_config"))
    assert_logprobs_equal_transformers(make_engine(packed), plain)


def test_gemma_4s_experts_may_be_quantised_one_by_one(tmp_path):
    plain = tiny_checkpoint(tmp_path / "plain", **FAMILIES["gemma4-moe-vision"])
    tensors = load_file(path := plain / "model.safetensors")
    stacked = {key: tensors.pop(key) for key in list(tensors) if ".experts." in key}

    def names(key, expert):
        prefix, module = key.rsplit(".", 1)
        return [f"{prefix}.{expert}.{part}_proj.weight" for part in module.split("_")[:-1]]

    for key, stack in stacked.items():
        for expert, matrix in enumerate(stack):
            tensors |= dict(zip(own := names(key, expert), map(torch.clone, matrix.chunk(len(own))), strict=True))
    save_file(tensors, path)
    packed = quantise(plain, tmp_path / "packed", *FORMATS["fp8 by row"]())
    values = load_file(path)
    for key, stack in stacked.items():
        values[key] = torch.stack([torch.cat(list(map(values.pop, names(key, each)))) for each in range(len(stack))])
    save_file(values, path, {"format": "pt"})
    assert_logprobs_equal_transformers(make_engine(packed), plain)


def test_a_tensor_is_read_from_any_byte_and_without_the_header_being_parsed_again(tmp_path):
    path = tiny_checkpoint(tmp_path) / "model.safetensors"
    expected, data = load_file(path)[f"{DOWN}.weight"].clone(), path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    path.write_bytes((length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :])
    checkpoint = Checkpoint(tmp_path)
    path.write_bytes(bytes(9 + length) + data[8 + length :])
    assert torch.equal(checkpoint.read(f"{DOWN}.weight", *expected.shape), expected)
    path.write_bytes(data[:length])
    with pytest.raises(StartupError, match="truncated"):
        checkpoint.read(f"{DOWN}.weight", *expected.shape)


@pytest.mark.parametrize(("ranks", "act_order"), [(2, True), (4, True), (4, False)])
def test_a_ranks_size_counts_the_groups_that_it_has_only_parts_of(tmp_path, ranks, act_order):
    plain = tiny_checkpoint(tmp_path / "plain", hidden_size=128, intermediate_size=1664, head_dim=32)
    packed = quantise(plain, tmp_path / "packed", *gptq(4, 128, desc_act=act_order))
    spec, shard, held = as_stored(ModelSpec.read(packed), packed), Shard(1, ranks), 0
    for index in range(len(spec.layers)):
        own = layer_weights(spec, index, shard)
        for weight, _ in own.qkv, own.output, *own.gate_up, *own.down:
            quantised = open_matrix(Checkpoint(packed), weight, torch.float32, None).quantised
            held += quantised.read().codes.numel() * quantised.form.size.bytes(2)
    assert sum(spec.sharded(shard).weight_bytes(2)[1:]) == pytest.approx(held, rel=0.03)


class Counting(Arena):
    size = 0

    def pack(self, matrix, fill, *parts):
        self.size += sum(part.size for part in parts)
        return super().pack(matrix, fill, *parts)


@pytest.mark.skipif(not cpu_kernels(), reason="the kernels are not built")
@pytest.mark.parametrize("name", ["awq", "fp8 by row", "mxfp4", "int4"])
def test_weights_stay_quantised_in_memory_and_are_planned_so(tmp_path, name):
    settings, flag = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}, name if name == "int4" else None
    folder = tiny_checkpoint(tmp_path, **settings) if flag else pair(tmp_path, name, **settings)[0]
    make_engine(folder, dtype="float32", arena=(arena := Counting()), quantization=flag)
    stated = ModelSpec.read(folder)
    for spec in stated, as_stored(stated, folder):
        assert sum(spec.quantised_as(flag).weight_bytes(4)) == pytest.approx(arena.size, rel=0.03)
    assert arena.size < 0.35 * 4 * stated.parameter_count


@pytest.mark.parametrize("family", ["granite-moe", "gpt-oss", "phi4-mini"])
def test_rounding_at_load_is_the_same_for_any_ranks_and_finer_in_more_bits(tmp_path, family):
    folder, errors = tiny_checkpoint(tmp_path, **FAMILIES[family]), []
    for flag in "int8", "int4":
        whole, split = make_engine(folder, quantization=flag), Ranks(folder, 2, quantization=flag)
        torch.testing.assert_close(logprobs_in_steps(whole), logprobs_in_steps(split), atol=1e-4, rtol=0)
        errors.append(mean_error(whole, folder))
    assert 0 < 4 * errors[0] < errors[1] < 1


def test_the_flag_may_name_a_checkpoints_format_but_not_contradict_it(tmp_path):
    packed, plain = map(ModelSpec.read, pair(tmp_path, "gptq 2, 8 bits, one group"))
    assert packed.quantised_as("gptq_marlin") == packed
    with pytest.raises(StartupError, match="int4 contradicts the checkpoint, which is in gptq"):
        packed.quantised_as("int4")
    with pytest.raises(StartupError, match="awq needs a checkpoint in that format"):
        plain.quantised_as("awq")


def edited(**changes):
    def edit(tensors):
        for suffix, change in changes.items():
            if (found := change(tensors.pop(f"{DOWN}.{suffix}", None))) is not None:
                tensors[f"{DOWN}.{suffix}"] = found.contiguous()

    return edit


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("awq", edited(qzeros=lambda _: None), "its zeros is missing"),
        ("awq", edited(scales=lambda each: each[:2], qzeros=lambda each: each[:2]), "no one size that cuts 96 into 2"),
        ("awq", edited(qweight=lambda each: each.short()), "I16 is not supported for its codes"),
        ("awq", edited(scales=lambda each: each / 0), "scales holds a scale that is no number"),
        ("gptq", edited(g_idx=lambda each: each + 1), "g_idx names a group that has no scale"),
        ("gptq", edited(qweight=lambda each: each.T), "qweight should have the shape"),
        ("int8", edited(weight_scale=lambda _: None), "is stored as I8"),
        ("fp8 by row", edited(weight=lambda each: each.float()), "F32 is not supported for its codes"),
        ("fp8 by row", edited(weight=lambda each: each.to(torch.float8_e5m2)), "F8_E5M2 is not supported"),
        ("int8", edited(**{"experts.down_proj_packed": lambda _: torch.ones(1)}), "stacked in one tensor"),
        ("mxfp4", edited(weight_global_scale=lambda _: torch.ones(1)), "weight_global_scale, which is no part"),
    ],
)
def test_tensors_that_would_decode_to_garbage_are_refused_by_name(tmp_path, name, edit, message):
    path = pair(tmp_path, name)[0] / "model.safetensors"
    edit(tensors := load_file(path))
    save_file(tensors, path)
    with pytest.raises(StartupError, match=message) as refusal:
        make_engine(path.parent)
    assert DOWN in str(refusal.value)


def compressed_tensors(kind="pack-quantized", weights=None, **more):
    groups = {"a": {"weights": weights or {"num_bits": 4}}}
    return {"quant_method": "compressed-tensors", "format": kind, "config_groups": groups} | more


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"quant_method": "modelopt"}, "modelopt"),
        ({"bits": 4, "group_size": 64}, "unnamed"),
        ({"quant_method": "awq", "version": "GEMV"}, "version gemv"),
        (gptq(3, 128)[0], "GPTQ in 3 bits"),
        (gptq(4, 128, "marlin")[0], "checkpoint_format marlin"),
        (gptq(4, 128)[0] | {"rotation": "hadamard"}, "rotation"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (compressed_tensors("nvfp4-pack-quantized"), "nvfp4"),
        (compressed_tensors(weights={"num_bits": 3}), "int in 3 bits"),
        (compressed_tensors(transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed_tensors(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
    ],
)
def test_an_unsupported_scheme_is_refused_by_name_from_the_config_alone(tiny, tmp_path, section, named):
    config = json.loads((tiny / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": section}))
    with pytest.raises(StartupError, match=f"{named}.* is not supported"):
        ModelSpec.read(tmp_path)
