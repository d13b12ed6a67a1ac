"""What every rank of a node does: it runs steps on the model's thread, and moves the KV of its own heads."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar, assert_never

from baton.cluster import Network
from baton.core import KVShape, Sample, Shard, Slice, StepRunner
from baton.scheduling import CopyBlock, CopyState
from baton.settings import KvTransport
from baton.tasks import Tasks
from decode_node import ExpectKV, Revoke
from kv_transfer import sent_heads
from kv_transfer.link import Copier, Listener, Sender, StepProgress, open_transport
from prefill_node import CloseTransfer, OpenLanes, SendKV

RankWork = OpenLanes | SendKV | CloseTransfer | ExpectKV | Revoke | CopyBlock | CopyState
_T = TypeVar("_T")


class Rank:
    def __init__(
        self,
        shard: Shard,
        kv_shape: KVShape,
        network: Network,
        kv_transport: KvTransport,
        load_engine: Callable[[], StepRunner],
        tasks: Tasks,
    ) -> None:
        """`kv_shape` is the whole model's. `load_engine` is called on the model's thread."""
        self._first_head = shard.kv_heads(kv_shape.heads).start
        self._sent_heads = sent_heads(shard, kv_shape.heads)
        self._shard = shard
        self._network = network
        self._kv_transport = kv_transport
        self._load_engine = load_engine
        self._tasks = tasks
        self._model_thread = ThreadPoolExecutor(1, thread_name_prefix="model")
        self._closing = ExitStack()

    async def load(self, listener: Listener) -> StepRunner:
        self._engine = await self.on_model_thread(self._load_engine)
        self.copier = Copier(self._engine.cache, self._first_head)
        self._closing.callback(self.copier.close)
        self.transport = await open_transport(
            self._kv_transport,
            self.copier,
            self._tasks,
            on_loopback=self._network.is_loopback,
            node=self._shard.meeting,
        )
        self._closing.callback(self.transport.close)
        self.sender = Sender(
            self.copier.store, self.transport, self._sent_heads, listener, self._network, self._tasks, self._shard
        )
        return self._engine

    def close(self) -> None:
        self._closing.close()
        self._model_thread.shutdown(wait=False)

    def start_step(self, slices: Sequence[Slice]) -> asyncio.Future[list[list[Sample]]]:
        fences, progress = self.copier.take_fences(), StepProgress()
        self._progress = progress

        def run() -> list[list[Sample]]:
            for fence in fences:
                fence.result()
            samples = self._engine.run(slices, progress.advance)
            progress.finish()
            return samples

        return self.on_model_thread(run)

    def on_model_thread(self, work: Callable[[], _T]) -> asyncio.Future[_T]:
        return asyncio.get_running_loop().run_in_executor(self._model_thread, work)

    def do(self, work: RankWork) -> None:
        match work:
            case OpenLanes():
                self.sender.open_lanes(*work)
            case SendKV(attempt, blocks, tokens, tail, is_computed, state_slot):
                progress = StepProgress() if is_computed else self._progress
                if is_computed:
                    progress.finish()
                self.sender.send_kv(attempt, blocks, tokens, progress, tail)
                if state_slot is not None:
                    self.sender.send_state(attempt, state_slot, tokens.stop, progress)
            case CloseTransfer():
                self.sender.close(*work)
            case ExpectKV():
                self.copier.store.expect(work.blocks)
                if work.window_blocks:
                    self.copier.store.expect(work.window_blocks, windowed=True)
            case Revoke():
                self.copier.fence()
            case CopyBlock():
                self.copier.copy_block(*work)
            case CopyState():
                self.copier.copy_state(*work)
            case _:
                assert_never(work)
