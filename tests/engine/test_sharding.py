"""A group of gloo is no global, so the ranks here are threads. The end-to-end tests run them as processes."""

import gc
import secrets
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace

import psutil
import pytest
import torch

from baton.core import BatonError, Sampling, Shard, StartupError
from baton.engine import _collectives
from tests.checkpoints import assert_same_tokens, tiny_checkpoint
from tests.engine.driving import KERNELS, generate, make_engine, piece, random_tokens, scattered_tables
from tests.tokenizer import save_tokenizer


class Ranks:
    """Stands in for one engine."""

    def __init__(self, folder, size, timeout_s=60, **settings):
        self._threads = ThreadPoolExecutor(size)
        meeting = str(folder / secrets.token_hex(4))
        shards = [Shard(rank, size, meeting, timeout_s=timeout_s) for rank in range(size)]
        loads = [self._threads.submit(make_engine, folder, shard=shard, **settings) for shard in shards]
        for load in as_completed(loads):  # A rank that fails is heard of, though the others wait for it.
            load.result()
        self.engines = [load.result() for load in loads]
        self.cache = self.engines[0].cache

    def run(self, slices):
        bare = [replace(each, sampling=None, guide=None) for each in slices]
        others = [self._threads.submit(engine.run, bare) for engine in self.engines[1:]]
        samples = self.engines[0].run(slices)
        assert all(other.result() == [[]] * len(slices) for other in others)
        return samples

    def logits(self, slices):
        whole, *_ = self._threads.map(lambda engine: engine.logits(slices), self.engines)
        return whole


MODELS = {
    "llama, a KV head each": (2, "llama", {}),
    "llama, KV heads replicated, tied": (4, "llama", {"tie_word_embeddings": True}),
    "llama, every bias": (2, "llama", {"attention_bias": True, "mlp_bias": True}),
    "llama, two KV heads each": (2, "llama", {"num_attention_heads": 8, "num_key_value_heads": 4}),
    "qwen2, nothing divides evenly": (4, "qwen2", {"vocab_size": 257, "intermediate_size": 99}),
    "qwen3, one KV head": (3, "qwen3", {"num_attention_heads": 6, "num_key_value_heads": 1, "intermediate_size": 97}),
    "llama, bfloat16 in several files": (2, "llama", {"stored_as": torch.bfloat16, "max_shard_size": "40KB"}),
}


@pytest.mark.parametrize("kernel", [KERNELS[0], "torch"])
@pytest.mark.parametrize("model", MODELS)
def test_ranks_give_the_greedy_tokens_of_one(tmp_path, model, kernel):
    size, family, config = MODELS[model]
    folder = tiny_checkpoint(tmp_path, family, **config)
    prompts = [random_tokens(37), random_tokens(5, seed=1)]
    whole = generate(make_engine(folder, kernel=kernel), prompts, 8)
    # In chunks, so that some steps want no logits from the long prompt.
    split = generate(Ranks(folder, size, kernel=kernel, block_size=4), prompts, 8, chunk=4)
    for prompt, actual, expected in zip(prompts, split, whole, strict=True):
        assert_same_tokens(folder, prompt, actual, expected)


@pytest.mark.parametrize("dummy_seed", [None, 3])
def test_every_token_is_embedded_and_scored_and_each_rank_holds_its_own_kv_heads(tmp_path, dummy_seed):
    folder = tiny_checkpoint(tmp_path, "qwen2", vocab_size=259)
    whole, ranks = make_engine(folder, dummy_seed=dummy_seed), Ranks(folder, 4, dummy_seed=dummy_seed)
    (table,) = scattered_tables(whole.cache, [259])
    slices = [replace(piece(list(range(259)), 0, 259, table), scored=range(1, 259))]
    torch.testing.assert_close(ranks.logits(slices), whole.logits(slices), atol=1e-4, rtol=0)

    def kv(engine):
        data = bytearray(engine.cache.read(table, range(259), range(2)))
        return torch.frombuffer(data, dtype=torch.float32).view(-1, engine.cache.shape.heads, 259, 16)

    for engine, head in zip(ranks.engines, [0, 0, 1, 1], strict=True):
        torch.testing.assert_close(kv(engine), kv(whole)[:, head : head + 1], atol=1e-4, rtol=0)


@pytest.mark.parametrize("kernel", KERNELS)
def test_ranks_of_odd_widths_stay_close_to_one_in_bfloat16(tmp_path, kernel):
    folder = tiny_checkpoint(tmp_path, "qwen2", vocab_size=259, intermediate_size=99, tie_word_embeddings=True)
    settings = {"dtype": "bfloat16", "kernel": kernel}
    slices = [replace(piece(random_tokens(40), 0, 40, [2, 0, 1]), scored=range(1, 40))]
    actual, expected = Ranks(folder, 4, **settings).logits(slices), make_engine(folder, **settings).logits(slices)
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_ranks_stay_in_step_when_the_logits_come_in_groups_and_after_a_refused_or_empty_step(tiny, monkeypatch):
    monkeypatch.setattr("baton.hardware._gpu_memory._LOGITS", 3 * 256)
    whole, ranks = make_engine(tiny), Ranks(tiny, 2)
    with pytest.raises(ValueError, match="outside the vocabulary of 256"):
        ranks.run([piece([256], 0, 1, [0])])
    assert ranks.run([]) == []
    sampling = Sampling(seed=5, wants_logprob=True)
    slices = [replace(piece(random_tokens(10), 0, 10, [0], sampling, (0, 1)), scored=range(1, 10))]
    (actual,), (expected,) = ranks.run(slices), whole.run(slices)
    assert [each.token for each in actual] == [each.token for each in expected]
    assert [each.logprob for each in actual] == pytest.approx([each.logprob for each in expected], abs=1e-4)


def test_only_the_first_rank_loads_the_vocabulary(tmp_path):
    folder = tiny_checkpoint(tmp_path, vocab_size=512)
    save_tokenizer(folder)
    assert [engine.guides is not None for engine in Ranks(folder, 2).engines] == [True, False]


def test_ranks_listen_on_loopback_alone_whatever_the_environment_says(tiny, monkeypatch):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "no-such-interface")
    before, ranks = listening(), Ranks(tiny, 2)
    assert [address.ip for address in listening() - before] == ["127.0.0.1"] * len(ranks.engines)


def test_a_rank_gives_up_on_one_that_does_not_take_its_step(tiny, monkeypatch):
    monkeypatch.setattr(_collectives, "_TIMEOUT_MARGIN_S", 0)
    ranks = Ranks(tiny, 2, timeout_s=2)
    with pytest.raises(BatonError, match="it lost another of its ranks: Timed out"):
        ranks.engines[1].run([piece([1], 0, 1, [0])])


@pytest.mark.parametrize("lost", [0, 1])
def test_a_rank_notices_at_once_that_another_has_gone(tiny, lost):
    engines = Ranks(tiny, 2, timeout_s=3600).engines
    del engines[lost]
    gc.collect()
    with pytest.raises(BatonError, match="it lost another of its ranks"):
        engines[0].run([piece([1], 0, 1, [0])])


AS_NCCL = """
import os, sys, torch
from baton.core import Shard
from baton.engine._collectives import Nccl

start = torch.distributed.init_process_group
torch.distributed.init_process_group = lambda _, device_id, **options: start("gloo", **options)
torch.cuda.set_device = lambda _: None
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
rank = int(sys.argv[1])
group = Nccl(Shard(rank, 2, sys.argv[2]), torch.device("cpu"))
group.connect()
print(int(group.sum(torch.tensor([rank + 1.0]))), [int(part) for part in group.gather(torch.tensor([rank + 5]))])
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_the_calls_meant_for_nccl_work_on_a_group_of_gloo(tmp_path):
    """That group is a global, so these ranks are processes."""

    def last_line(rank):
        command = [sys.executable, "-c", AS_NCCL, rank, tmp_path / "meeting"]
        return subprocess.check_output(command, text=True, timeout=120).splitlines()[-1]

    assert list(ThreadPoolExecutor(2).map(last_line, "01")) == ["3 [5, 6]", "3 []"]


def test_an_engine_refuses_a_size_that_does_not_divide_the_heads(tiny):
    with pytest.raises(StartupError, match=r"3 does not divide the model's 4 attention heads\. Use one of: 1, 2, 4\."):
        make_engine(tiny, shard=Shard(0, 3))
