import json
import os
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from baton.core import StartupError
from tests.adapters import ATTENTION, store_of, tiny_adapter
from tests.checkpoints import tiny_checkpoint

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    return tiny_adapter(tmp_path_factory.mktemp("adapter"), base, target_modules=ATTENTION)


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


@pytest.fixture
def refused(base, tmp_path):
    def check(adapter, words, base=base):
        store, _ = store_of(tmp_path, base)
        with pytest.raises(StartupError, match=words):
            store.add(adapter)
        assert not list(store.folder.iterdir())

    return check


def edit_config(adapter, **changes):
    (adapter / CONFIG).write_text(json.dumps(json.loads((adapter / CONFIG).read_text()) | changes))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights .'pissa'"),
        ({"target_modules": ["lm_head"]}, "changes lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.lora_embedding_A"),
        ({"r": 24}, "rank 24, and --max-lora-rank is 20"),
        ({"rank_pattern": {"v_proj": 21}}, "rank 21"),
    ],
)
def test_what_peft_writes_and_baton_cannot_run_is_refused_by_name(base, tmp_path, refused, config, words):
    refused(tiny_adapter(tmp_path / "adapter", base, **{"target_modules": ATTENTION} | config), words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"peft_type": "IA3"}, "peft_type .'IA3'"),
        ({"bias": "all"}, "bias"),
        ({"lora_bias": True}, "lora_bias"),
        ({"task_type": "SEQ_CLS"}, "task_type"),
        ({"a_later_feature": {"on": 1}}, "a_later_feature"),
        ({"r": 4}, "the rank 4, and its tensors have 8"),
        ({"lora_alpha": "16"}, "not valid"),
        ({"lora_alpha": float("nan")}, "not valid"),
        ({"lora_alpha": 1e300}, "not valid"),
        ({"revision": " " * (4 << 20)}, "over the limit"),
        ({"alpha_pattern": {"(": 1}}, "not valid"),
        ({"rank_pattern": ["q_proj"]}, "not valid"),
    ],
)
def test_a_config_that_would_change_the_result_is_refused(adapter, refused, changes, words):
    edit_config(adapter, **changes)
    refused(adapter, words)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({f"{QUERY}.lora_A.weight": None}, "only one of"),
        ({f"{QUERY}.lora_A.weight": torch.zeros(8, 64, dtype=torch.int8)}, "is I8"),
        ({f"{QUERY}.lora_A.weight": torch.zeros(8)}, "no matrix"),
        ({f"{QUERY}.base_layer.weight": torch.zeros(64, 64)}, "base_layer.weight is not a lora_A"),
        *(
            ({f"{QUERY}.lora_B.weight": torch.full((64, 8), value, dtype=dtype)}, "NaN or an infinity")
            for value, dtype in [(torch.nan, torch.float32), (torch.inf, torch.bfloat16), (-torch.inf, torch.float16)]
        ),
    ],
)
def test_tensors_that_would_give_garbage_are_refused(adapter, refused, changes, words):
    tensors = load_file(adapter / WEIGHTS) | changes
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, adapter / WEIGHTS)
    refused(adapter, words)


def test_a_file_that_is_truncated_or_missing_is_refused(adapter, refused):
    os.truncate(adapter / WEIGHTS, (adapter / WEIGHTS).stat().st_size - 1)
    refused(adapter, "truncated")
    (adapter / WEIGHTS).unlink()
    refused(adapter, f"has no {WEIGHTS}")


def test_a_file_that_no_engine_could_open_is_refused(adapter, refused):
    whole = (adapter / WEIGHTS).read_bytes()
    for damaged in whole + bytes(8), whole.replace(b'"pt"', b"1234", 1), whole.replace(b":[0,", b":[4,", 1):
        (adapter / WEIGHTS).write_bytes(damaged)
        refused(adapter, "damaged")


@pytest.mark.parametrize("shape", [{"hidden_size": 32}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}])
def test_an_adapter_for_another_base_is_refused(adapter, refused, tmp_path, shape):
    refused(adapter, "for another base model", tiny_checkpoint(tmp_path / "other", **shape))


def test_a_digest_goes_by_the_contents_alone_and_outlives_their_source(base, original, adapter, tmp_path):
    store, (first, copy) = store_of(tmp_path, base, original, adapter)
    edit_config(adapter, lora_alpha=16)
    assert first == copy != (second := store.add(adapter))
    shutil.rmtree(adapter)
    assert [{pair.scale for pair in store.read(each).values()} for each in (first, second)] == [{1}, {2}]
    assert not any(map(store.keep, ["", "..", "0" * 32]))


def test_a_sweep_removes_only_what_is_neither_listed_nor_in_use(base, adapter, tmp_path):
    store, digests = store_of(tmp_path, base)
    for alpha in 1, 2, 3:
        edit_config(adapter, lora_alpha=alpha)
        digests.append(store.add(adapter))
    (store.folder / "left by a crash").mkdir()
    for path in store.folder.iterdir():
        os.utime(path, (0, time.time() - 3600))
    store.keep(digests[1])
    store.sweep({digests[0]})
    assert {path.name for path in store.folder.iterdir()} == set(digests[:2])
