"""The life of every request, from its first dispatch to its one end. Pure code: events go in, and work comes out.

The caller passes in one event at a time, and after each does all of `take_work()`, in order. It sends each node its
commands on one ordered stream, and calls `tick` several times a second while `has_waiting` is true.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from baton.core._errors import RequestError
from baton.core._member import NodeRecord
from baton.core._request import FinishReason, Request
from baton.core._settings import DispatchMethod, LocalPrefill
from baton.v1 import _node_pb2 as pb
from controller._budget import DPBudget
from controller._routing import Route, Router

MAX_RETRIES = 3  # So that a request that crashes nodes cannot take the cluster down.
FIRST_BACKOFF_S = 0.25
PATIENCE_S = 30.0  # How long a request waits for a decode node while none is even starting.


class SendCommand(NamedTuple):
    node_id: str
    command: pb.Command


class Output(NamedTuple):
    """A choice's next token. Each is delivered once, and in order."""

    request_id: int
    choice: int
    token: int
    logprob: float
    finish_reason: FinishReason | None
    cached_tokens: int


class Failed(NamedTuple):
    request_id: int
    error: RequestError


Work = SendCommand | Output | Failed


@dataclass(slots=True)
class _Attempt:
    number: int
    prefill: str | None
    decode: str | None
    decoding: bool = False  # The decode node has sent a token, so the prefill node no longer matters.


@dataclass(slots=True)
class _Life:
    id: int
    request: Request
    prefill_rank: int | None
    arrival_s: float
    outputs: dict[int, list[int]] = field(default_factory=dict)  # The accepted tokens of each open choice.
    attempt: _Attempt | None = None
    retries: int = 0
    cached_tokens: int | None = None


class ControllerCore:
    def __init__(self, name: str, method: DispatchMethod, local_prefill: LocalPrefill) -> None:
        """`name` is never used again, not even by this controller after a restart."""
        self._name = name
        self.budget = DPBudget(method)
        self.router = Router(self.budget, local_prefill)
        self.requests: dict[int, _Life] = {}
        self._by_number: dict[int, _Life] = {}
        self._waiting: dict[int, float] = {}  # Requests between attempts, and from when each may start its next.
        self._decode_starting = False
        self._request_ids = count()
        self._numbers = count(1)
        self._work: list[Work] = []

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    def take_work(self) -> list[Work]:
        work, self._work = self._work, []
        return work

    def submit(self, request: Request, choices: int, now: float, prefill_rank: int | None = None) -> int:
        """Return the request's id, or raise RequestError."""
        self.router.check(request, prefill_rank)
        life = _Life(next(self._request_ids), request, prefill_rank, now, {choice: [] for choice in range(choices)})
        self.requests[life.id] = life
        self._start(life, now)
        return life.id

    def cancel(self, request_id: int) -> None:
        if life := self.requests.get(request_id):
            self._end(life)

    def stop_choice(self, request_id: int, choice: int) -> None:
        """End one choice early, as when its text has reached a stop string."""
        life = self.requests.get(request_id)
        if life is None or life.outputs.pop(choice, None) is None:
            return
        if not life.outputs:
            self._end(life)
        elif life.attempt:
            self._tell(life.attempt, pb.Abort(number=life.attempt.number, choice=choice))

    def members_changed(self, records: Collection[NodeRecord]) -> None:
        """The list of nodes has changed. A node enters routing with its stream, not with this."""
        self._decode_starting = any(each.role == "decode" and each.state == "starting" for each in records)
        for record in records:
            self.router.learn(record)

    def node_connected(self, record: NodeRecord, now: float) -> None:
        """A stream to a node has opened. If there was another, `node_lost` has been called."""
        self.router.learn(record)
        self.budget.add(record)
        self.tick(now)

    def hello(self, record: NodeRecord) -> pb.Command:
        """Make the command that opens a stream."""
        by_cache = self.budget.method == "cache_aware"
        return pb.Command(
            hello=pb.Hello(controller=self._name, incarnation=record.incarnation, wants_cache_changes=by_cache)
        )

    def node_lost(self, node_id: str, now: float) -> None:
        self.budget.remove(node_id)
        for life in list(self._by_number.values()):
            attempt = life.attempt
            assert attempt is not None
            if node_id == attempt.decode or (node_id == attempt.prefill and not attempt.decoding):
                self._retry(life, f"{node_id} was lost", now, wait_s=0)
            elif node_id == attempt.prefill:
                attempt.prefill = None

    def reply(self, node_id: str, reply: pb.Reply, now: float) -> None:
        self.budget.update(node_id, reply.report)
        for token in reply.tokens:
            if life := self._by_number.get(token.number):
                self._accept(life, node_id, token)
        for failure in reply.failures:
            life = self._by_number.get(failure.number)
            if life is None or life.attempt is None or life.attempt.decoding:
                continue
            if failure.code == pb.Failure.RESOURCE_EXHAUSTED:
                self._fail(life, RequestError(failure.reason, code="context_length_exceeded"))
            else:
                cause = f"its KV transfer from {node_id} failed: {failure.reason}"
                self._retry(life, cause, now, wait_s=FIRST_BACKOFF_S * 2**life.retries)

    def tick(self, now: float) -> None:
        for request_id, from_s in list(self._waiting.items()):
            life = self.requests[request_id]
            if now >= from_s:
                self._start(life, now)
            if life.attempt is None and now >= from_s + PATIENCE_S and not self._decode_starting:
                message = f"No decode node that could hold the request has been ready for {PATIENCE_S:.0f} s."
                self._fail(life, RequestError(message, status=503))

    def _start(self, life: _Life, now: float) -> None:
        route = self.router.route(life.request, list(life.outputs.values()), life.prefill_rank)
        if route is None:
            self._waiting.setdefault(life.id, now)
        else:
            self._waiting.pop(life.id, None)
            self._dispatch(life, route, now)

    def _dispatch(self, life: _Life, route: Route, now: float) -> None:
        prefill, decode = route
        number = next(self._numbers)
        life.attempt = _Attempt(number, prefill.record.id if prefill else None, decode.record.id if decode else None)
        self._by_number[number] = life
        dispatch = pb.Dispatch(
            number=number,
            age_s=now - life.arrival_s,
            request=life.request.to_wire(),
            choices=[pb.Choice(index=index, output=output) for index, output in life.outputs.items()],
        )
        if prefill and decode:
            dispatch.receiver.address, dispatch.receiver.incarnation = decode.record.address, decode.record.incarnation
            dispatch.expect_ask = True
        command = pb.Command(dispatch=dispatch)
        tokens = len(life.request.prompt) + sum(map(len, life.outputs.values()))
        for node in decode, prefill:
            if node:
                self.budget.charge(node, number, tokens, prefills=node is (prefill or decode))
                self._work.append(SendCommand(node.record.id, command))

    def _accept(self, life: _Life, node_id: str, token: pb.Token) -> None:
        assert life.attempt is not None
        life.attempt.decoding |= node_id == life.attempt.decode
        # The decode node repeats the prefill node's token, so it leaves no gap: any other position is a repeat.
        output = life.outputs.get(token.choice)
        if output is None or token.position != len(output):
            return
        if life.cached_tokens is None:
            life.cached_tokens = token.cached_tokens
        output.append(token.token)
        reason = life.request.finish_reason(token.token, len(output))
        self._work.append(Output(life.id, token.choice, token.token, token.logprob, reason, life.cached_tokens))
        if reason:
            del life.outputs[token.choice]
            if not life.outputs:
                self._end(life)

    def _retry(self, life: _Life, cause: str, now: float, wait_s: float) -> None:
        self._abort(life)
        if life.retries == MAX_RETRIES:
            message = f"The request failed {MAX_RETRIES + 1} times, the last because {cause}."
            self._fail(life, RequestError(message, status=503))
            return
        life.retries += 1
        self._waiting[life.id] = now + wait_s
        if not wait_s:
            self._start(life, now)

    def _fail(self, life: _Life, error: RequestError) -> None:
        self._work.append(Failed(life.id, error))
        self._end(life)

    def _end(self, life: _Life) -> None:
        self._abort(life)
        del self.requests[life.id]
        self._waiting.pop(life.id, None)

    def _abort(self, life: _Life) -> None:
        """However an attempt ends, every node that was told of it hears so."""
        if attempt := life.attempt:
            life.attempt = None
            del self._by_number[attempt.number]
            self._tell(attempt, pb.Abort(number=attempt.number))

    def _tell(self, attempt: _Attempt, abort: pb.Abort) -> None:
        for node_id in attempt.decode, attempt.prefill:
            if node_id in self.budget.nodes:
                self._work.append(SendCommand(node_id, pb.Command(abort=abort)))
