"""How a sender cuts a step's KV, and what it reports of its link's speed."""

import asyncio
from types import SimpleNamespace

import pytest

from baton.core import KVShape
from kv_transfer._frames import Source
from kv_transfer.link import Sender, StepProgress


@pytest.mark.parametrize(("tokens", "parts"), [(1, [16]), (127, [16]), (128, [8, 8]), (512, [2] * 8), (1024, [2] * 8)])
async def test_a_steps_kv_leaves_in_up_to_eight_parts_of_at_least_a_mebibyte(tokens, parts):
    store, progress, sent = SimpleNamespace(shape=KVShape(16, 2, 128, 2)), StepProgress(), []  # 16 KiB for a token.
    sender = Sender(store, SimpleNamespace(frame_bytes=1 << 30), range(2), None, None, None)

    async def send_frame(lane, attempt, read, size):
        sent.append(size / (tokens * 1024))

    sender._send_frame, lane = send_frame, SimpleNamespace(heads=range(2))
    sending = asyncio.create_task(sender._send_layers(lane, Source(store, [], None, ""), range(tokens), progress))
    for layers in range(1, 17):
        progress.advance(layers)
        for _ in range(3):
            await asyncio.sleep(0)
    await sending
    assert sent == parts


async def test_the_wait_for_a_frozen_receiver_is_not_charged_to_the_next_transfer(monkeypatch):
    clock, sent, stuck = SimpleNamespace(now=0.0), [], asyncio.Event()
    monkeypatch.setattr("kv_transfer.link._sender.time", SimpleNamespace(monotonic=lambda: clock.now))
    store = SimpleNamespace(shape=SimpleNamespace(token_bytes=1))
    sender = Sender(store, None, range(1), SimpleNamespace(sent=lambda _, each: sent.append(each.busy_s)), None, None)

    async def pack(read, size):
        clock.now += 0.25
        return b"", None

    async def write_for_ever(message):
        stuck.set()
        await asyncio.Future()

    def send(*streams):
        return sender._send_frame(SimpleNamespace(pack=pack, streams=streams), None, print, 1)

    frozen = asyncio.create_task(send(SimpleNamespace(call=SimpleNamespace(write=write_for_ever))))
    await stuck.wait()
    clock.now += 3
    frozen.cancel()
    await asyncio.wait([frozen])
    await send()
    assert sent == [0.25, 0.25]
