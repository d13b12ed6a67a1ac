from tests.simulated import EXAMPLE, Sim, prompt

LORA = EXAMPLE | {"enable_lora": True}


def test_cached_kv_is_shared_only_under_one_adapter_and_no_salt_poses_as_one():
    sim = Sim(**LORA)
    kinds = [{}, {"adapter": "a"}, {"adapter": "b"}, {"cache_salt": "a"}, {"cache_salt": "a:"}]
    clients = [sim.send(prompt(9), at=10 * index, **kind) for index, kind in enumerate(kinds * 2)]
    sim.run()
    assert [client.cached_tokens for client in clients] == [0] * 5 + [8] * 5


def test_an_adapter_with_no_slot_waits_its_turn_and_later_requests_cannot_starve_it():
    sim = Sim(**LORA, max_loras=2, prefill=0)
    for index, adapter in enumerate(["a", "", "b", "a", "c", "a"]):
        sim.send(prompt(3, index), 20, adapter=adapter, at=index * 1e-4)
    sim.run()
    together = [set(decodes) for _, _, decodes in sim.steps]
    assert {0, 1, 2, 3} in together
    assert not any({2, 3, 4} <= each for each in together)
    assert [seed for _, prefills, _ in sim.steps for seed in prefills] == list(range(6))


def test_an_urgent_request_takes_the_slot_of_a_less_urgent_one():
    sim, ended = Sim(**LORA, max_loras=1, prefill=0, scheduling_policy="priority"), []
    slow = sim.send(prompt(3), 200, adapter="a", priority=1, on_end=ended.append)
    urgent = sim.send(prompt(3, 1), 2, adapter="b", at=0.1, on_end=ended.append)
    sim.run()
    assert (ended, sim.nodes["decode-0"].core.scheduler.preemptions) == ([urgent, slow], 1)


def test_a_slot_is_freed_by_preempting_only_the_requests_of_one_adapter():
    sim = Sim(**LORA, max_loras=2, prefill=0, scheduling_policy="priority")
    for index, adapter in enumerate(["a", "b", "", "a", ""]):
        sim.send(prompt(3, index), 40, adapter=adapter, priority=1, at=index * 1e-4)
    sim.send(prompt(3, 5), 2, adapter="c", at=0.1)
    sim.run()
    assert sim.nodes["decode-0"].core.scheduler.preemptions == 1
