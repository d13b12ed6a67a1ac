"""Finding a GGUF model: local files, the hub, refusals, and --tokenizer."""

import json
import os
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from baton.api.text import Tokenizer
from baton.core import StartupError
from baton.launch._download import find_model, name_for_others, spec_at_hand
from baton.launch._draft import DraftModel
from baton.launch._fingerprint import Stamps, fingerprint
from baton.launch.specs import find_spec
from baton.models import gguf
from baton.settings import Settings
from tests.gguf_files import contents, source_checkpoint, tokenizer_keys, write_gguf
from tests.launch.hub import MODEL
from tests.launch.test_hub import cache, files, hub  # noqa: F401
from tests.tokenizer import HERMES_TEMPLATE, save_tokenizer

pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def write(tmp_path_factory, tmp_path):
    """A value of None takes a key or a tensor out."""

    def write(name="model.gguf", keys=(), tensors=(), kind="Q8_0", parts=1):
        metadata, own = contents(source_checkpoint(tmp_path_factory, "llama3"), "llama3")
        own = {key: each for key, each in (own | dict(tensors)).items() if each is not None}
        (tmp_path / name).parent.mkdir(exist_ok=True)
        types = kind if callable(kind) else lambda _: kind
        return write_gguf(tmp_path / name, metadata | dict(keys), own, types, parts=parts)

    return write


def find(name, revision=None, **options):
    return find_model(str(name), revision, **{"needs_weights": True} | options)


def refusal(name, revision=None, **options):
    with pytest.raises(StartupError) as caught:
        find(name, revision, **options)
    return str(caught.value)


def test_copies_of_a_file_have_one_fingerprint_and_other_weights_under_its_name_have_another(write, tmp_path):
    path = write()
    first = fingerprint(find(path)[0], "float32", None)
    assert fingerprint(find(shutil.copy(path, tmp_path / "sha256-0123"))[0], "float32", None) == first
    write(tensors={"output_norm.weight": np.ones(64, "f4")})
    assert first.differences(fingerprint(find(path)[0], "float32", None)) == ["weights"]


def test_a_file_that_is_replaced_gets_its_new_template_and_defaults(write):
    folder, _ = find(path := write())
    assert find(path)[0] == folder
    write(keys={"tokenizer.chat_template": "New", "general.sampling.temp": 0.5, "tokenizer.ggml.eot_token_id": 7})
    folder, spec = find(path)
    assert json.loads((folder / "tokenizer_config.json").read_text())["chat_template"] == "New"
    assert (spec.sampling.temperature, spec.eos_token_ids) == (0.5, {2, 7})


def test_a_baton_that_reads_a_vocabulary_otherwise_does_not_take_an_earlier_ones_tokenizer(write, monkeypatch):
    old, _ = find(path := write())
    earlier = gguf.tokenizer_files
    monkeypatch.setattr(gguf, "tokenizer_files", lambda model: earlier(model) | {"tokenizer.json": "New"})
    assert (find(path)[0] / "tokenizer.json").read_text() == "New" != (old / "tokenizer.json").read_text()


@pytest.mark.parametrize("name", ["config.json", "tokenizer_config.json", gguf.link_name(1)])
def test_a_folder_that_has_lost_a_file_or_its_contents_is_mended(write, name):
    folder, _ = found = find(path := write())
    whole = fingerprint(folder, "float32", None)
    for damage in lambda file: None, lambda file: file.touch():
        (folder / name).unlink()
        damage(folder / name)
        assert (find(path), fingerprint(folder, "float32", None)) == (found, whole)


def test_hosts_that_share_a_cache_and_start_at_once_do_not_disturb_each_other(write):
    path = write()
    with ThreadPoolExecutor(4) as pool:
        stamps = list(pool.map(lambda _: Stamps.of(find(path)[0], reads_weights=True), range(8)))
    assert stamps == [Stamps.of(find(path)[0], reads_weights=True)] * 8


def test_any_part_names_the_whole_model_and_a_missing_or_renamed_one_is_refused(write, tmp_path):
    first = write(parts=3)
    second = first.with_name("model-00002-of-00003.gguf")
    assert find(second) == find(first)
    assert "is part 1 of 3" in refusal(shutil.copy(first, tmp_path / "alone.gguf"))
    second.unlink()
    assert f"{second} cannot be read" in refusal(first)


def test_other_hosts_get_a_whole_path_that_leaves_a_link_beside_its_parts(write, tmp_path, monkeypatch):
    (tmp_path / "link.gguf").symlink_to(write("blobs/0123"))
    monkeypatch.chdir(tmp_path)
    assert name_for_others("link.gguf") == str(tmp_path / "link.gguf")
    assert name_for_others(f"{MODEL}:Q8_0") == f"{MODEL}:Q8_0"


def test_a_file_that_is_cut_anywhere_is_refused_by_its_name(write):
    whole = (path := write()).read_bytes()
    for size in *range(0, 6000, 37), len(whole) // 2, len(whole) - 32:
        path.write_bytes(whole[:size])
        assert f"{path} is truncated or damaged" in refusal(path)


@pytest.mark.parametrize(
    ("place", "data", "cause"),
    [
        (0, b"PK\3\4", "does not start as a GGUF file does"),
        (4, struct.pack("<I", 1), "version 1"),
        (4, struct.pack(">I", 3), "big-endian"),
        (8, struct.pack("<Q", 2**60), "ends within its header"),
        (24, struct.pack("<Q", 2**60), "ends within its header"),
    ],
)
def test_a_damaged_header_is_refused(write, place, data, cause):
    with (path := write()).open("r+b") as file:
        file.seek(place)
        file.write(data)
    assert cause in refusal(path)


@pytest.mark.parametrize(("place", "change"), [(0, -6), (4, 32), (4, -32), (4, 1)])
def test_a_tensor_whose_type_or_offset_is_damaged_is_refused(write, place, change):
    data, key = bytearray((path := write()).read_bytes()), b"blk.0.ffn_up.weight"
    place += data.index(key) + len(key) + 20  # Past its shape. From Q8_0, -6 leads to Q4_0.
    struct.pack_into("<I", data, place, struct.unpack_from("<I", data, place)[0] + change)
    path.write_bytes(data)
    assert "does not start where" in refusal(path)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (struct.pack("<QQ", 1 << 20, 0), "65,536 tensors"),
        (struct.pack("<QQ", 0, 1 << 20), "65,536 tensors"),
        (struct.pack("<QQQIIQ", 0, 1, 0, 9, 0, 1 << 26), "4,194,304 values"),
        (struct.pack("<QQQIIQ", 0, 1, 0, 9, 8, 1 << 23), "4,194,304 values"),
        (struct.pack("<QQQ", 0, 1, 1 << 27), "128 MiB"),
    ],
)
def test_a_header_that_is_over_a_limit_is_refused_before_it_is_read(tmp_path, header, cause):
    (path := tmp_path / "huge.gguf").write_bytes(b"GGUF\3\0\0\0" + header)
    os.truncate(path, 1 << 28)
    assert cause in refusal(path)


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture 'mamba'"),
        ({"general.type": "adapter"}, {}, "general.type is 'adapter'"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "llama.attention.clamp_kqv to 8.0"),
        ({"llama.attention.causal": False}, {}, "llama.attention.causal to False"),
        ({"llama.attention.sliding_window": 64}, {}, "llama.attention.sliding_window"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, "llama.attention.head_count_kv to [2, 1]"),
        ({"llama.rope.dimension_count": 8}, {}, "llama.rope.dimension_count to 8"),
        ({"llama.rope.scaling.type": "dynamic"}, {}, "llama.rope.scaling.type"),
        ({"llama.rope.scaling.factor": 2.0}, {}, "llama.rope.scaling.factor"),  # Beside rope_freqs.
        ({"llama.block_count": None}, {}, "has no llama.block_count"),
        ({"llama.block_count": 1}, {}, "holds the tensor blk.1."),
        ({"llama.embedding_length": "wide"}, {}, "is not valid"),
        ({"llama.feed_forward_length": 64}, {}, "has the shape"),
        ({"prism.hadamard.version": 1}, {}, "prism.hadamard.version"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, {}, "tokenizer.ggml.normalizer.lowercase"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer 't5'"),
        ({"tokenizer.ggml.pre": "falcon"}, {}, "tokenizer.ggml.pre 'falcon'"),
        ({"tokenizer.ggml.merges": None}, {}, "has no 'merges'"),
        ({}, {"blk.0.attn_q_norm.weight": np.ones(16, "f4")}, "holds the tensor blk.0.attn_q_norm.weight"),
        ({}, {"blk.1.ffn_up.weight": None}, "model.layers.1.mlp.up_proj.weight"),
    ],
)
def test_what_would_change_the_answers_is_refused_by_name(write, keys, tensors, cause):
    message = refusal(path := write(keys=keys, tensors=tensors))
    assert cause in message
    assert str(path) in message


@pytest.mark.parametrize(
    ("name", "keys", "tensor"),
    [
        ("qwen35", {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}, "blk.3.nextn.enorm.weight"),
        ("gemma4", {}, "blk.3.attn_k_norm.weight"),
    ],
)
def test_blocks_for_drafting_and_projections_of_shared_kv_are_passed_over(
    tmp_path_factory, tmp_path, name, keys, tensor
):
    metadata, tensors = contents(source_checkpoint(tmp_path_factory, name), name)
    more = write_gguf(tmp_path / "more.gguf", metadata | keys, tensors | {tensor: np.ones(24, "f4")})
    assert find(more)[1] == find(write_gguf(tmp_path / "model.gguf", metadata, tensors))[1]


def test_a_type_that_is_not_read_is_refused_by_name(write):
    blocks = {"output.weight": np.zeros((260, 36), np.uint8)}
    path = write(tensors=blocks, kind=lambda key: "NVFP4" if key in blocks else "Q8_0")
    assert f"type NVFP4 is not supported, and {path} has it in output.weight" in refusal(path)


def test_wrong_names_say_what_to_do(write, tmp_path):
    assert "is a file" in refusal(write(), "main")
    assert "absent.gguf cannot be read" in refusal(tmp_path / "absent.gguf")
    assert "For GGUF, name the file" in refusal(tmp_path)


def test_a_plan_has_the_size_of_the_weights_and_needs_no_tokenizer(write):
    path = write(keys={"tokenizer.ggml.model": "t5"}, kind="Q4_0")
    sizes = find_spec(str(path)).weight_bytes(2)
    assert sizes == find(write("other.gguf", kind="Q4_0"))[1].weight_bytes(2)
    assert sizes.tables == 2 * 260 * 64 // 32 * 18


def test_a_gguf_draft_model_is_checked_against_the_models_vocabulary(write, tiny_model):
    def draft(path):
        settings = Settings(speculative_config={"model": str(path), "num_speculative_tokens": 2})
        return DraftModel.find(settings, needs_weights=True, model=tiny_model)

    assert draft(write()).spec.quantisation.method == "gguf"
    with pytest.raises(StartupError, match="another vocabulary"):
        draft(write(keys=swapped_tokens()))


def swapped_tokens():
    tokens = tokenizer_keys()["tokenizer.ggml.tokens"]
    tokens[10], tokens[11] = tokens[11], tokens[10]
    return {"tokenizer.ggml.tokens": tokens}


def test_another_tokenizer_replaces_one_that_is_guessed_or_unsupported_but_not_another_vocabulary(
    write, tmp_path, caplog
):
    other = str(save_tokenizer(tmp_path / "other", HERMES_TEMPLATE))
    for name in "default", "falcon":
        folder, _ = find(write(keys={"tokenizer.ggml.pre": name}), tokenizer=other)
        assert Tokenizer(folder, 100).template.call_format
    assert not caplog.text
    find(write(keys={"tokenizer.ggml.pre": "default"}))
    assert "--tokenizer" in caplog.text
    assert "another vocabulary" in refusal(write(keys=swapped_tokens()), tokenizer=other)
    assert "has no tokenizer.json" in refusal(write(), tokenizer=str(tmp_path))


def test_an_ordinary_checkpoint_takes_another_tokenizer_and_then_needs_none(tiny_model, tmp_path):
    other = save_tokenizer(tmp_path / "other", HERMES_TEMPLATE, added=["<think>"])
    bare = shutil.copytree(tiny_model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    own = fingerprint(tiny_model, "float32", None)
    for model in tiny_model, bare:
        folder, _ = find(model, tokenizer=str(other))
        assert sorted(own.differences(fingerprint(folder, "float32", None))) == ["chat_template", "tokenizer"]
        assert Tokenizer(folder, 100).template.call_format


@pytest.fixture
def published(hub, write):  # noqa: F811
    first = write("Q4_0/small-Q4_0.gguf", kind="Q4_0", parts=2)
    parts = {f"Q4_0/{path.name}": path.read_bytes() for path in first.parent.iterdir()}
    others = dict.fromkeys(["mmproj-small-Q8_0.gguf", "small-IQ4_0.gguf", "small-Q2_K.gguf", "small-UD-Q2_K.gguf"], b"")
    hub.push(parts | others | {"small.Q8_0.gguf": write().read_bytes()})
    return hub


@pytest.mark.parametrize(
    ("tag", "fetched"),
    [
        ("q8_0", ["small.Q8_0.gguf"]),
        ("small.Q8_0.gguf", ["small.Q8_0.gguf"]),
        ("Q4_0", [f"Q4_0/small-Q4_0-0000{part}-of-00002.gguf" for part in (1, 2)]),
    ],
)
def test_only_the_files_of_a_type_are_fetched_and_then_the_hub_is_not_needed(published, tag, fetched):
    folder, spec = find(f"{MODEL}:{tag}")
    assert (sorted(published.fetched), folder.name) == (fetched, published.main)
    published.status = 503
    assert find(f"{MODEL}:{tag}") == find(f"{MODEL}:{tag}", commit=folder.name) == (folder, spec)


def test_a_host_without_nodes_and_a_plan_fetch_only_headers_and_agree_with_a_host_that_has_the_weights(published):
    name = f"{MODEL}:Q4_0"
    assert spec_at_hand(name, None) is None
    folder, spec = find(name, needs_weights=False)
    assert find_spec(name) == spec
    assert not published.fetched
    published.status = 503
    assert find(name, needs_weights=False)[0] == folder
    published.status = None
    whole, stored = find(name, commit=folder.name)
    assert stored == spec
    own, other = (fingerprint(each, "float32", None, reads_weights=False) for each in (folder, whole))
    assert own == other


def test_a_file_that_cannot_run_is_refused_before_it_is_fetched(published, write):
    published.push({"small-Q8_0.gguf": write(keys={"llama.attention.clamp_kqv": 8.0}).read_bytes()})
    assert f"{MODEL}/small-Q8_0.gguf sets llama.attention.clamp_kqv" in refusal(f"{MODEL}:Q8_0")
    assert not published.fetched


def test_a_type_that_names_no_file_or_several_lists_the_files(published, files):  # noqa: F811
    assert "names no file" in (message := refusal(f"{MODEL}:Q5_K_M"))
    assert "small.Q8_0.gguf" in message
    assert "mmproj" not in message
    assert refusal(f"{MODEL}:Q2_K").endswith("one of: small-Q2_K.gguf, small-UD-Q2_K.gguf.")
    assert "For GGUF" in refusal(MODEL)
    assert "no revision" in refusal(f"{MODEL}:Q8_0", "other")
    published.push(files)
    assert "has no GGUF files" in refusal(f"{MODEL}:Q8_0")


def test_a_download_that_is_cut_fails_and_the_next_one_completes(published):
    published.weights = "cut"
    assert "cannot be downloaded" in refusal(f"{MODEL}:Q4_0")
    published.weights = "sent"
    assert find(f"{MODEL}:Q4_0")[1].quantisation


def test_a_tokenizer_on_the_hub_is_fetched_once_and_without_its_weights(hub, write):  # noqa: F811
    folder, _ = find(path := write(), tokenizer=MODEL)
    assert "tokenizer.json" in hub.fetched
    assert "model.safetensors" not in hub.fetched
    hub.status = 503
    assert find(path, tokenizer=MODEL)[0] == folder
