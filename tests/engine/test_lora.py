import pytest
import torch

from baton.hardware import lora_bytes
from baton.launch._download import find_model
from baton.models import ModelSpec
from tests.adapters import KINDS, MAX_RANK, store_of, three_adapters, tiny_adapter
from tests.checkpoints import tiny_checkpoint
from tests.engine.adapting import logprobs_together, pefts_logprobs
from tests.engine.driving import KERNELS, make_engine
from tests.engine.test_sharding import Ranks
from tests.families import FAMILIES, family_checkpoint
from tests.gguf_files import contents, source_checkpoint, write_gguf
from tests.quantised_checkpoints import FORMATS, quantise


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its sides are no multiples of a vector."""
    return tiny_checkpoint(tmp_path_factory.mktemp("base"), hidden_size=72, intermediate_size=107)


@pytest.fixture(scope="module")
def mix(base, tmp_path_factory):
    """A store, the digests of three adapters and the base, and what peft makes of each."""
    folders = list(three_adapters(folder := tmp_path_factory.mktemp("adapters"), base).values())
    store, digests = store_of(folder, base, *folders)
    return store, [*digests, ""], pefts_logprobs(base, [*folders, None])


def adapting(base, store, **settings):
    """An engine whose slots are full of NaN, so that reading past a rank spoils a result."""
    engine = make_engine(base, adapters=store, **{"max_loras": 3} | settings)
    for _, bank in engine._adapters._banks:
        bank.a.fill_(float("nan"))
        bank.b.fill_(float("nan"))
    return engine


@pytest.mark.parametrize("kernel", KERNELS)
def test_three_adapters_and_the_base_in_one_batch_equal_peft(base, mix, kernel):
    store, digests, expected = mix
    engine = adapting(base, store, kernel=kernel)
    torch.testing.assert_close(logprobs_together(engine, digests), expected, atol=1e-4, rtol=0)
    # The decodes now replay the steps that were recorded above, with other adapters in their rows.
    torch.testing.assert_close(logprobs_together(engine, digests[::-1]), expected.flip(0), atol=1e-4, rtol=0)
    torch.testing.assert_close(logprobs_together(engine, [""] * 4)[0], expected[3], atol=1e-4, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("kernel", KERNELS[:-1])
def test_a_row_depends_neither_on_its_batch_nor_on_its_slot_nor_on_the_threads(base, mix, kernel, dtype):
    store, digests, expected = mix
    together = logprobs_together(adapting(base, store, kernel=kernel, dtype=dtype, threads=2), digests * 2)
    alone = adapting(base, store, kernel=kernel, dtype=dtype, max_loras=1)  # Each evicts the last.
    for index, digest in enumerate(digests):
        assert torch.equal(logprobs_together(alone, [digest])[0], together[index + 4])
    assert torch.equal(logprobs_together(make_engine(base, kernel=kernel, dtype=dtype), [""])[0], together[3])
    assert (together[:4] - expected).abs().mean() < 0.03


def test_an_adapter_that_a_step_needs_is_never_evicted_for_another(base, mix):
    store, digests, expected = mix
    engine = adapting(base, store, max_loras=2)
    for pair in [0, 1], [2, 0], [1, 2]:
        actual = logprobs_together(engine, [digests[index] for index in pair])
        torch.testing.assert_close(actual, expected[pair], atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="3 adapters"):
        logprobs_together(engine, digests)


def test_the_planner_counts_what_the_slots_hold(base, mix):
    banks = [bank for _, bank in adapting(base, mix[0], dtype="bfloat16")._adapters._banks]
    held = sum(bank.a.nbytes + bank.b.nbytes for bank in banks)
    assert lora_bytes(ModelSpec.read(base), "bfloat16", 3, MAX_RANK) == held


@pytest.mark.parametrize("name", ["awq", "gptq in act-order"])
def test_on_a_quantised_base_an_adapter_equals_peft_on_the_dequantised_weights(tmp_path, name):
    plain = tiny_checkpoint(tmp_path / "plain", hidden_size=128, intermediate_size=128)
    packed = quantise(plain, tmp_path / "packed", *FORMATS[name]())
    adapter = tiny_adapter(tmp_path / "adapter", plain, **KINDS["whole"])
    store, digests = store_of(tmp_path, packed, adapter)
    actual = logprobs_together(adapting(packed, store), ["", *digests])
    torch.testing.assert_close(actual, pefts_logprobs(plain, [None, adapter]), atol=2e-3, rtol=0)


@pytest.mark.usefixtures("own_cache")
def test_on_a_gguf_file_whose_heads_are_interleaved_an_adapter_equals_peft(tmp_path_factory, tmp_path):
    source = source_checkpoint(tmp_path_factory, "llama")
    folder, _ = find_model(str(write_gguf(tmp_path / "a.gguf", *contents(source, "llama"))), None, needs_weights=True)
    adapter = tiny_adapter(tmp_path / "adapter", source, **KINDS["whole"])
    store, digests = store_of(tmp_path, folder, adapter)
    actual = logprobs_together(adapting(folder, store), ["", *digests])
    torch.testing.assert_close(actual, pefts_logprobs(source, [None, adapter]), atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_equals_peft_on_all_its_modules_whole_and_in_ranks(family, tmp_path_factory, tmp_path):
    folder = family_checkpoint(tmp_path_factory, family)
    weights = set(store_of(tmp_path, folder)[0].shapes)
    if "mlp_only_layers" in FAMILIES[family]:  # peft takes the name of any MLP's projection for that of the experts'.
        weights = {name for name in weights if ".mlp." not in name}
    modules = (name.removeprefix("model.").removesuffix(".weight") for name in weights)
    targets = rf"(?!.*(vision|audio)).*\.({'|'.join(modules)})"
    adapter = tiny_adapter(tmp_path / "adapter", folder, r=4, target_modules=targets)
    store, digests = store_of(tmp_path, folder, adapter)
    assert store.read(*digests).keys() == weights
    expected = pefts_logprobs(folder, [None, adapter])
    for engine in adapting(folder, store, state_slots=2), Ranks(folder, 2, adapters=store, state_slots=2):
        torch.testing.assert_close(logprobs_together(engine, ["", *digests]), expected, atol=1e-4, rtol=0)
