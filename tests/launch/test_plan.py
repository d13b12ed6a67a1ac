from dataclasses import replace

import pytest

from baton.core import StartupError
from baton.hardware import reserve_bytes
from baton.launch.planning import Machine, make_plan
from baton.launch.planning.slots import RankPlace
from baton.models import ModelSpec
from baton.settings import HeadSettings, Settings
from tests.checkpoints import llama3_spec

GIB = 1 << 30
KERNELS = {"cpu": ["avx2", "portable", "torch"], "cuda": ["triton", "torch"]}
MACHINE = Machine(cores=[0, 2, 4, 6, 8], core_quota=5, memory_bytes=64 * GIB, gpu_bytes=[], kernels=KERNELS)


@pytest.fixture(scope="module")
def plan(tiny_model):
    spec = ModelSpec.read(tiny_model)
    return lambda machine=MACHINE, **settings: make_plan(Settings(dtype="float32", **settings), spec, machine)


def capacity(slot):
    return slot.configs["decode"].capacity * 512  # A token's KV is 512 bytes.


def nodes(plan, later=()):
    """The ranks of the first nodes, and then of those that are added."""
    placed = [placement for _, placement in plan.first]
    for role in later:
        placed.append(plan.place(role, {slot for each in placed if each for slot in each.slots}))
    return [each and each.ranks for each in placed]


def cores(plan, later=()):
    return [(rank.cores, rank.threads) for ranks in nodes(plan, later) for rank in ranks]


def gpus(plan, later=()):
    return [ranks and [int(rank.device.removeprefix("cuda:")) for rank in ranks] for ranks in nodes(plan, later)]


def sizes(prefill, decode):
    return {"prefill_set": {"tensor_parallel_size": prefill}, "decode_set": {"tensor_parallel_size": decode}}


@pytest.fixture(scope="module")
def large(tiny_model):
    """Plans a model with the shape of Llama 3 70B."""
    spec = llama3_spec(tiny_model, "70B")

    def made(gpus, gpu_gib=80, **settings):
        machine = replace(MACHINE, gpu_bytes=[gpu_gib * GIB] * gpus)
        return make_plan(HeadSettings(dtype="bfloat16", **settings), spec, machine)

    return made


def test_cores_are_divided_with_none_left_over_or_shared_and_later_nodes_are_not_pinned(plan):
    assert cores(plan(), ["decode"]) == [([0, 2, 4], 3), ([6, 8], 2), ([], 1)]


def test_nodes_are_not_pinned_where_they_outnumber_the_cores_or_a_quota_applies(plan):
    assert cores(plan(prefill=3, decode=3)) == [([], 1)] * 6
    assert cores(plan(replace(MACHINE, core_quota=4))) == [([], 2)] * 2


@pytest.mark.parametrize(("memory_gib", "pool_gib"), [(64, 4), (6, 1)])
def test_default_pools_take_half_of_the_spare_memory_up_to_a_cap(plan, memory_gib, pool_gib):
    for slot in plan(replace(MACHINE, memory_bytes=memory_gib * GIB)).slots[:2]:
        assert capacity(slot) == pytest.approx(pool_gib * GIB, rel=0.01)


@pytest.mark.parametrize("memory_gib", [6, 16, 64])
def test_a_host_has_slots_to_scale_into_and_all_of_them_fit(plan, memory_gib):
    slots = plan(replace(MACHINE, memory_bytes=memory_gib * GIB)).slots
    assert len(slots) >= 4
    assert GIB + sum(GIB // 2 + capacity(slot) for slot in slots) <= memory_gib * GIB


def test_gpus_are_dealt_out_in_turn_and_get_their_own_defaults(plan, tiny_model):
    made = plan(replace(MACHINE, gpu_bytes=[10 * GIB] * 2), decode=2)
    assert gpus(made, ["prefill", "decode"]) == [[0], [1], [0], [1], None]
    assert (made.kernel, made.slots[0].configs["decode"].budget) == ("triton", 8192)
    reserve = reserve_bytes(ModelSpec.read(tiny_model), "float32", 8192, Settings().graph_rule)
    assert 0.99 < (capacity(made.slots[0]) + reserve) / (4.5 * GIB) < 1


@pytest.mark.parametrize(
    ("settings", "budget"), [({}, 512), ({"max_num_seqs": 600}, 600), ({"prefill_chunk_size": 1024}, 1024)]
)
def test_the_default_budget_grows_to_what_other_flags_need(plan, settings, budget):
    assert plan(**settings).slots[0].configs["prefill"].budget == budget


@pytest.mark.parametrize(("chunked", "flag"), [(True, "--max-num-batched-tokens"), (False, "--max-model-len")])
def test_a_gpu_too_small_for_a_step_names_the_flag_that_sizes_it(plan, chunked, flag):
    with pytest.raises(StartupError, match=rf"1\.\d for its steps.* lower {flag},"):
        plan(replace(MACHINE, gpu_bytes=[GIB]), enable_chunked_prefill=chunked)


@pytest.mark.parametrize(("kernel", "dtype"), [("auto", "bfloat16"), ("portable", "float32")])
def test_the_default_dtype_follows_the_kernel(tiny_model, kernel, dtype):
    assert make_plan(Settings(kernel=kernel), ModelSpec.read(tiny_model), MACHINE).dtype == dtype


def test_a_head_without_nodes_chooses_for_the_others_gpus(tiny_model):
    made = make_plan(HeadSettings(prefill=0, decode=0, device="cuda"), ModelSpec.read(tiny_model), MACHINE)
    assert (made.dtype, made.slots) == ("bfloat16", [])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda"}, "torch sees no GPU"),
        ({"kernel": "avx512"}, "Use one of: avx2, portable, torch"),
        ({"max_model_len": 2049}, r"exceeds the model's \(2048\)"),
        ({"decode": 200}, r"201 nodes need 100\.\d GiB .* 64.0 GiB is available"),
    ],
)
def test_what_the_machine_or_the_model_cannot_do_is_refused(plan, settings, message):
    with pytest.raises(StartupError, match=message):
        plan(**settings)


def test_a_long_context_does_not_make_the_pools_take_all_memory(tiny_model):
    spec = replace(ModelSpec.read(tiny_model), max_model_len=2**30)
    made = make_plan(Settings(dtype="float32"), spec, replace(MACHINE, memory_bytes=22 * GIB))
    assert sum(map(capacity, made.slots[:2])) == pytest.approx(10 * GIB, rel=0.01)


def test_bfloat16_weights_count_as_such_unless_torch_has_to_widen_them(tiny_model):
    spec = replace(ModelSpec.read(tiny_model), vocab_size=10 * GIB // 128, checkpoint_dtype="bfloat16")
    assert make_plan(Settings(dtype="float32"), spec, MACHINE).kernel == "avx2"
    with pytest.raises(StartupError, match=r"80\.0 for weights"):
        make_plan(Settings(dtype="float32", kernel="torch"), spec, MACHINE)


@pytest.fixture(scope="module")
def sharing(tiny_model):
    """Plans 10 GiB of weights on a machine whose nodes can share them."""
    spec = replace(ModelSpec.read(tiny_model), vocab_size=10 * GIB // 512, max_model_len=2**30)

    def made(memory_gib, dtypes=("float32",), **settings):
        machine = replace(MACHINE, memory_bytes=memory_gib * GIB, shared_dtypes=dtypes)
        return make_plan(Settings(dtype="float32", **settings), spec, machine)

    return made


@pytest.mark.parametrize(
    ("settings", "copies", "ranks"),
    [
        ({}, 1, 2),
        ({"decode": 3}, 1, 4),
        (sizes(2, 2), 1, 4),
        (sizes(1, 2) | {"decode": 2}, 2, 5),
        (sizes(2, 1) | {"prefill": 0}, 2, 1),
        ({"kernel": "torch"}, 2, 2),
        ({"dtypes": ("bfloat16",)}, 2, 2),
    ],
)
def test_the_pools_get_half_of_what_one_copy_of_the_weights_for_each_size_leaves(sharing, settings, copies, ranks):
    pools = sum(placement.config.capacity * 512 for _, placement in sharing(40, **settings).first)
    assert pools == pytest.approx((39 - 10 * copies - ranks / 2) * GIB / 2, rel=0.01)


def test_weights_that_fit_only_once_serve_every_node_of_one_size(sharing):
    assert sharing(16).shares_weights
    assert len(sharing(16, num_blocks=64).slots) == 9
    assert sharing(16, prefill=0, **sizes(2, 1)).widths == {"decode": 1}
    with pytest.raises(StartupError, match=r"20\.0 for weights.* Nodes of one size would share their weights"):
        sharing(16, **sizes(2, 1))
    with pytest.raises(StartupError, match=r"2 nodes need 12\.0 GiB \(10\.0 for weights"):
        sharing(11)


def test_cores_are_divided_among_ranks_and_a_slot_that_changes_role_keeps_its_own(plan):
    made = plan(**sizes(4, 1))
    assert cores(made, ["prefill"]) == [([core], 1) for core in MACHINE.cores] + [([], 1)] * 4
    assert made.place("decode", {1}).ranks == [RankPlace("cpu", 4, [0, 2, 4, 6], range(4))]
    assert made.place("prefill", {0}).ranks == [RankPlace("cpu", 1, [])] * 4


def test_a_ranks_pool_holds_its_own_kv_heads_so_only_a_replicated_head_costs_blocks(plan):
    blocks = [plan(tensor_parallel_size=size).first[0][1].config.num_blocks for size in (1, 2, 4)]
    assert blocks == [blocks[0], blocks[0], blocks[0] // 2]


def test_nodes_of_unequal_sizes_take_their_own_gpus_and_trade_them(plan):
    made = plan(replace(MACHINE, gpu_bytes=[10 * GIB] * 8), **sizes(2, 4))
    assert made.widths == {"prefill": 2, "decode": 4}
    assert gpus(made, ["decode", "prefill", "prefill"]) == [[0, 1], [2, 3, 4, 5], None, [6, 7], None]
    assert made.place("decode", {2, 3, 4, 5}).slots == {0, 1, 6, 7}


def test_nodes_may_share_gpus_but_the_ranks_of_one_never_do(plan):
    made = plan(replace(MACHINE, gpu_bytes=[40 * GIB] * 3), prefill=2, **sizes(2, 2))
    assert gpus(made) == [[0, 1], [2, 0], [1, 2]]
    assert made.place("decode", {1, 2, 4, 5}) is None


def test_the_pools_of_a_large_model_fill_what_its_slices_leave(large):
    for size, tokens in (4, 460_000), (8, 1_370_000):
        ((_, placement),) = large(8, prefill=0, tensor_parallel_size=size).first
        assert placement.config.capacity == pytest.approx(tokens, rel=0.05)


@pytest.mark.parametrize(
    ("count", "settings", "message"),
    [
        (8, sizes(4, 3), r"On decode nodes, .* 3 does not divide .* 64 attention heads\. Use one of: 1, 2, 4, 8, 16,"),
        (4, sizes(8, 4), r"prefill node of --tensor-parallel-size 8 needs 8 GPUs on one host, and torch sees 4 here"),
        (8, {}, r"size 1, each rank of a prefill node needs 13\d\.\d GiB .* gets 72\.0 .* would fit is 2, "),
        (2, {"gpu_gib": 24}, r"least size that would fit is 8, .* has 2\. Or raise --gpu-memory-utilization \(0\.9\)"),
        (2, sizes(2, 2), r"which 2 ranks share\. It would fit in a GPU of its own: lower --prefill or --decode"),
        (8, sizes(4, 4) | {"num_blocks": 2**16}, r"80\.0 for KV.* would fit is 8.*or --num-blocks"),
        (8, {"gpu_gib": 2}, "No size would fit"),
        (0, sizes(2, 2), "On a CPU, no larger --tensor-parallel-size would help"),
        (0, sizes(64, 64) | {"decode": 2}, "3 nodes of 192 ranks in all need 96.0 GiB"),
    ],
)
def test_a_size_that_cannot_work_is_refused_with_the_numbers(large, count, settings, message):
    with pytest.raises(StartupError, match=message):
        large(count, **settings)


def test_a_size_that_would_straddle_kv_heads_is_refused(tiny_model):
    spec = replace(ModelSpec.read(tiny_model), heads=12, kv_heads=4)
    with pytest.raises(StartupError, match=r"6 neither divides the model's 4 KV heads .* one of: 1, 2, 4, 12\."):
        make_plan(Settings(tensor_parallel_size=6), spec, MACHINE)


@pytest.mark.parametrize("prefill_size", [1, 3, 8])
def test_a_host_is_not_refused_for_a_role_that_it_does_not_run_and_has_no_slot_for_it(large, prefill_size):
    """With 1 the weights do not fit, 3 does not divide the heads, and 8 is more than the GPUs."""
    made = large(4, prefill=0, **sizes(prefill_size, 4))
    assert (made.widths, made.place("prefill", ())) == ({"decode": 4}, None)
    assert large(0, prefill=0, decode=0, device="cuda", **sizes(prefill_size, 4)).first == []


@pytest.fixture(scope="module")
def windowed(tiny_model):
    """The decode node of an 8B model on a GPU of 40 GiB. Each `period`-th layer is full, and the rest have a window."""
    spec = llama3_spec(tiny_model, "8B", max_model_len=131072)
    full, machine = spec.layers[0], replace(MACHINE, gpu_bytes=[40 * GIB])
    near = replace(full, attention=replace(full.attention, window=1024))

    def made(period, **settings):
        own = replace(spec, layers=tuple(near if layer % period else full for layer in range(1, 31)))
        plan = make_plan(Settings(dtype="bfloat16", prefill=0, **settings), own, machine)
        config = plan.first[0][1].config
        shape = replace(own.kv_shape("bfloat16"), window=config.window)
        return config, shape.pool_bytes(config.num_blocks, config.window_blocks)

    return made


@pytest.mark.parametrize(("period", "gain"), [(2, 1.5), (6, 2.4), (100, 3.5)])
def test_windowed_layers_get_a_smaller_pool_so_the_same_memory_holds_longer_sequences(windowed, period, gain):
    (plain, plain_bytes), (config, pool_bytes) = windowed(1), windowed(period)
    assert (plain.window, plain.window_blocks) == (None, 0)
    assert pool_bytes == pytest.approx(plain_bytes, rel=0.001)
    assert config.num_blocks > gain * plain.num_blocks
    assert config.window_blocks == config.blocks_behind + config.window_peak + config.num_blocks // 4


@pytest.mark.parametrize("settings", [{"num_blocks": 5000}, {"enable_chunked_prefill": False, "max_model_len": 16384}])
def test_every_layer_has_as_many_blocks_if_they_are_given_or_prompts_run_whole(windowed, settings):
    config, _ = windowed(6, **settings)
    assert config.window_blocks == config.num_blocks == windowed(1, **settings)[0].num_blocks


def test_a_window_that_no_sequence_can_pass_needs_no_pool(windowed):
    assert windowed(6, max_model_len=1024) == windowed(1, max_model_len=1024)


def test_cores_are_lent_only_where_a_host_can_share_memory(sharing):
    assert sharing(64).processors
    assert not sharing(64, dtypes=()).processors


def test_the_slots_of_lora_come_out_of_each_ranks_pool_and_a_refusal_says_so(large):
    def pool_bytes(**lora):
        config = large(4, prefill=0, tensor_parallel_size=4, **lora).slots[0].configs["decode"]
        return config.capacity * 80 * 2 * 2 * 128 * 2

    # A rank has all of A for q, k, v, gate and up, all of B for the other two, and a quarter of the rest.
    slot_bytes = 80 * 64 * (7 * 8192 + (2 * 8192 + 2 * 1024 + 3 * 28672) // 4) * 2
    taken = pool_bytes() - pool_bytes(enable_lora=True, max_loras=8, max_lora_rank=64)
    assert taken == pytest.approx(8 * slot_bytes, rel=0.02)
    with pytest.raises(StartupError, match="That counts --max-loras"):
        pool_bytes(enable_lora=True, max_loras=64, max_lora_rank=64)
