"""GGUF through real clusters, against transformers' own reader. Run with -s to see the accuracy of GGUF_FILES."""

import asyncio
import json
import os
from pathlib import Path

import pytest
import torch
import transformers

from baton.launch._cache_folder import cache_folder
from baton.launch.ssh import READY
from tests.checkpoints import assert_same_tokens
from tests.end_to_end.accuracy import assert_close_to_transformers
from tests.gguf_files import contents, source_checkpoint, write_gguf
from tests.launch.hub import MODEL
from tests.launch.test_hub import cache, files, hub  # noqa: F401
from tests.tokenizer import ids
from tests.up import Command, Up

pytestmark = pytest.mark.slow


@pytest.fixture
def variables(tmp_path, etcd):
    """Of a cache of their own, which has the user's etcd so that none is downloaded."""
    (tmp_path / "own/baton").mkdir(parents=True)
    for each in cache_folder().glob("etcd*"):
        (tmp_path / "own/baton" / each.name).symlink_to(each)
    return {"XDG_CACHE_HOME": str(tmp_path / "own")}


def dequantised(path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(path.parent, gguf_file=path.name, dtype=torch.float32).eval()


def test_a_head_without_weights_and_a_host_with_ranks_and_a_draft_model_serve_parts_from_the_hub(
    hub,  # noqa: F811
    tmp_path_factory,
    tmp_path,
    variables,
):
    def kind(key):
        return "Q8_0" if "attn_v" in key else "Q5_0" if "ffn_down" in key else "Q4_0"

    model = contents(source_checkpoint(tmp_path_factory, "qwen2"), "qwen2")
    model[0]["qwen2.rope.scaling.type"] = "none"  # transformers reads no scaling from GGUF.
    whole = write_gguf(tmp_path / "whole.gguf", *model, kind)
    write_gguf(tmp_path / "small-Q4_0.gguf", *model, kind, parts=2)
    hub.push({path.name: path.read_bytes() for path in tmp_path.glob("small-*")})
    speculation = json.dumps({"model": whole.name, "num_speculative_tokens": 2})
    flags = "--node-address 127.0.0.1 --prefill 0 --decode 0 --dtype float32 --local-prefill never --num-blocks 128"
    flags = *flags.split(), "--prefill-set", "tensor-parallel-size=2", "--speculative-config", speculation
    with Up(f"{MODEL}:Q4_0", *flags, verb="head", ready="baton join", cwd=tmp_path, variables=variables) as head:
        assert not hub.fetched
        with Command("join", head.admin_address, "--prefill=1", "--decode=1", ready=READY, variables=variables):
            output = asyncio.run(head.tokens("Hello, " * 6, 24))
            asyncio.run(head.node_where("decode", lambda node: node["kv_bytes_received"]))
    assert_same_tokens(dequantised(whole), ids("Hello, " * 6), output)


@pytest.mark.parametrize("name", [each for each in os.environ.get("GGUF_FILES", "").split(os.pathsep) if each])
async def test_a_real_file_stays_close_to_transformers_on_its_dequantised_weights(name, variables):
    def folder():
        return next(Path(variables["XDG_CACHE_HOME"]).glob("baton/models/*/local"))

    path = Path(name).absolute()
    await assert_close_to_transformers(path, dequantised(path), "bfloat16", folder, variables=variables)
