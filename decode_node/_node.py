"""A running decode node: joins its core to the KV receiver."""

import grpc

from baton.core._request import AttemptId
from baton.core._step import StepRunner
from baton.node._node import Node, NodeIdentity
from baton.scheduling._scheduler import CopyBlock
from baton.v1 import _transfer_pb2 as pb
from decode_node._core import DecodeCore, SendAnswer
from kv_transfer._frames import Frame
from kv_transfer._receiver import Receiver


class DecodeNode(Node[DecodeCore]):
    def asked(self, ask: pb.Ask) -> None:
        self.core.ask(ask)
        self._after_event()

    def received(self, attempt: AttemptId, frame: Frame) -> None:
        blocks = self.core.frame(attempt, frame)
        self._cache.write(blocks, range(*frame.header.tokens), range(*frame.header.layers), frame.data)

    def committed(self, attempt: AttemptId, commit: pb.Commit) -> None:
        self.core.commit(attempt, commit)
        self._after_event()

    def ended(self, attempt: AttemptId, reason: str) -> None:
        self.core.transfer_ended(attempt, reason)
        self._after_event()

    def _make_core(self, identity: NodeIdentity, incarnation: str) -> DecodeCore:
        return DecodeCore(identity.config, incarnation, identity.kv_shape)

    def _attach(self, engine: StepRunner, server: grpc.aio.Server) -> None:
        self._cache = engine.cache
        self._receiver = Receiver(server, self, self.tasks)

    def _do(self, work: object) -> None:
        match work:
            case SendAnswer():
                self._receiver.answer(*work)
            case CopyBlock():
                self._cache.copy_block(*work)
