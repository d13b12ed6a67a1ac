"""--kv-cache-dtype fp8 and int8, from a row's bytes to a served request."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from baton.core import KVShape, Request
from baton.engine import PagedCache
from baton.engine._batch import Batch
from baton.engine._kv_rows import from_rows, to_rows
from baton.engine.backends import AttentionLayer
from baton.engine.backends.cpu._arena import Arena
from baton.engine.backends.cpu._backend import NativeBackend
from baton.engine.backends.reference import TorchBackend
from baton.models import ModelSpec
from baton.settings import Settings
from baton.simulator import Costs, SimulatedCluster
from baton.simulator._controller import Call
from tests.checkpoints import tiny_checkpoint
from tests.engine.driving import GREEDY, KERNELS, generate, make_engine, piece, random_tokens, scattered_tables
from tests.engine.test_kernels import CPU, emulated_kernels, turned, variant  # noqa: F401
from tests.engine.test_recomputing import assert_recomputing_changes_nothing
from tests.engine.test_sharding import Ranks
from tests.families import family_checkpoint


@pytest.fixture(params=["int8", "fp8"])
def kv_dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


@pytest.mark.parametrize("head_dim", [64, 80, 96, 128, 256])
def test_a_pool_holds_at_least_1_8_times_the_tokens_of_bfloat16(kv_dtype, head_dim):
    shape = KVShape(32, 8, head_dim, 2)
    assert shape.token_bytes >= 1.8 * replace(shape, kv_dtype=kv_dtype).token_bytes


def test_a_row_of_any_size_is_kept_to_half_a_step_and_nan_stays_nan(kv_dtype):
    shape = KVShape(1, 1, 22, 2, kv_dtype=kv_dtype)
    heads = torch.randn(40, 22) * 10.0 ** torch.arange(-15, 25)[:, None]
    heads[0], heads[1, 3], heads[2, 5] = 0, torch.nan, 0
    kept = from_rows(to_rows(heads, shape, torch.bfloat16), shape)
    assert kept[0].abs().max() < 1e-20
    assert kept[1].isnan().all()
    peaks = heads.abs().amax(1, keepdim=True)
    bound = peaks / 254 if kv_dtype == "int8" else (heads.abs() / 16).maximum(peaks / 28672)
    assert ((kept - heads).abs() <= 1.001 * bound)[2:].all()


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size", "item_bytes", "window"),
    [(9, 3, 64, 16, 2, None), (8, 2, 128, 16, 4, 70), (7, 1, 22, 5, 4, None), (2, 2, 80, 4, 2, 9)],
)
def test_the_kernels_store_and_attend_as_the_oracle(
    variant,  # noqa: F811
    kv_dtype,
    heads,
    kv_heads,
    head_dim,
    block_size,
    item_bytes,
    window,
):
    spec = SimpleNamespace(heads=heads, kv_heads=kv_heads, head_dim=head_dim, norm_eps=1e-5)
    shape = KVShape(1, kv_heads, head_dim, item_bytes, kv_dtype=kv_dtype)
    caches = [PagedCache(shape, block_size, 800 // block_size, CPU) for _ in range(2)]
    for cache in caches:
        cache.pages.fill_(torch.nan)
    native = NativeBackend(spec, caches[0], torch.float32, variant, 1, Arena())
    oracle = TorchBackend(spec, caches[1], torch.float32)
    progress, prompt_lens = [(0, 1, 2, 3), (0, 97, 98, 130), (0, 530, 531, 532)], (1, 125, 530)
    tables = scattered_tables(caches[0], [stops[-1] for stops in progress])
    layer = AttentionLayer(0, head_dim**-0.5, window=window)
    for step in range(3):
        slices = [
            replace(piece([0] * 532, *stops[step : step + 2], table), prompt_len=prompt_len)
            for stops, table, prompt_len in zip(progress, tables, prompt_lens, strict=True)
        ]
        batch = Batch.of(slices, block_size, caches[0].num_blocks, CPU)
        qkv = torch.randn(len(batch.tokens), (heads + 2 * kv_heads) * head_dim)
        qkv[0, -head_dim:] = 0
        angles = turned(torch.zeros(len(qkv), head_dim // 2))  # So that both round the same keys.
        actual = native.attention(batch, angles)(layer, qkv.clone())
        errors = (actual - oracle.attention(batch, angles)(layer, qkv)).abs()
        assert errors.max() < 1e-2
        assert errors.mean() < (2e-4 if item_bytes == 2 else 2e-5)
    stored, expected = (from_rows(cache.pages, shape) for cache in caches)
    # The kernels round once where torch rounds twice, which may settle a near tie the other way.
    assert (~stored.isclose(expected, rtol=0, atol=0, equal_nan=True)).sum() <= 5


@pytest.mark.parametrize("kernel", KERNELS)
def test_logits_stay_near_those_of_a_full_cache(llama, kernel, kv_dtype):
    """The random model attends far more sharply than a trained one. FP8 rounds its small heads 6 times as coarsely."""
    whole = [piece(random_tokens(90), 0, 90, list(range(6)))]
    exact, near = (make_engine(llama, kernel=kernel, kv_dtype=each).logits(whole) for each in ("auto", kv_dtype))
    assert 0 < (near - exact).norm() / exact.norm() < (0.03 if kv_dtype == "int8" else 0.25)


@pytest.mark.parametrize("kernel", KERNELS[:-1])
def test_a_recomputed_sequence_has_the_same_logprobs_bit_for_bit(llama, kernel, kv_dtype):
    assert_recomputing_changes_nothing(make_engine(llama, kernel=kernel, dtype="float32", kv_dtype=kv_dtype))


def test_recomputing_on_several_ranks_changes_no_logprob(llama):
    assert_recomputing_changes_nothing(Ranks(llama, 2, kv_dtype="int8"))


def test_a_hand_off_with_windows_forks_drafts_and_a_cache_hit_gives_one_engines_tokens(tmp_path_factory, kv_dtype):
    folder = family_checkpoint(tmp_path_factory, "gemma3")

    def engine_for(config):
        pools = {name: getattr(config, name) for name in ("block_size", "num_blocks", "window_blocks")}
        return make_engine(folder, kv_dtype=kv_dtype, **pools)

    settings = Settings(
        local_prefill="never",
        num_blocks=64,
        prefill_chunk_size=16,
        prefill_set={"block_size": 4},
        decode_set={"block_size": 3},
        speculative_config={"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1},
    )
    window, prompt = ModelSpec.read(folder).window, random_tokens(102, vocab_size=40)
    cluster = SimulatedCluster(settings, Costs(), 0, make_engine=engine_for, window=window, window_share=0)
    (expected,) = generate(make_engine(folder, kv_dtype=kv_dtype), [prompt], 14)
    for hit in False, True:
        outputs = []
        cluster.submit(Call(Request(prompt, 14, GREEDY), 2, on_output=outputs.append))
        cluster.clock.run()
        assert [[each.token for each in outputs if each.choice == choice] for choice in (0, 1)] == [expected] * 2
        assert bool(outputs[0].cached_tokens) == hit
    assert cluster.nodes["decode-0"].core.kv_bytes_received
