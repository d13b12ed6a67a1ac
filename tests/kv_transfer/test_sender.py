"""What a sender reports of its link's speed."""

import asyncio
from types import SimpleNamespace

from kv_transfer.link import Sender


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
