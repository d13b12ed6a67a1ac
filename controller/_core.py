"""The life of every request, from its first dispatch to its one end. Pure code: events go in, and work comes out.

The caller passes in one event at a time, and after each does all of `take_work()`, in order. It keeps each stream's
messages in order, and calls `tick` several times a second while `has_timers` is true. It calls `check_silence` at
least once in each heartbeat.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import count

from baton.core import Request, RequestError
from baton.protocol import HEARTBEAT_S, Fingerprint, NodeRecord, read_sample, write_request
from baton.protocol import node_pb2 as pb
from baton.settings import SchedulingSettings
from controller._budget import DPBudget
from controller._moves import Move, Moves
from controller._roster import Roster
from controller._routing import Route, Router, least_pool
from controller._silence import Silences
from controller._work import (
    CloseStream,
    Dispatched,
    Entered,
    Failed,
    Finished,
    OpenStream,
    Output,
    Phase,
    Retried,
    SendCommand,
    Work,
)

MAX_RETRIES = 3  # So that a request that crashes nodes cannot take the cluster down.
MAX_MOVES = 3  # Off silent nodes. So that it cannot freeze them all, nor chase around a machine that is only busy.
_ONE_MOVE_S = 3 * HEARTBEAT_S  # Nodes that froze together are found silent within this time, one after another.
FIRST_BACKOFF_S = 0.25
_COPY_BACKOFF_S = 2.0
PATIENCE_S = 30.0  # How long a request waits for a decode node while none is even on its way.

_PHASES: dict[int, Phase] = {pb.Progress.QUEUE: "queue", pb.Progress.GRANT: "grant", pb.Progress.PREFILL: "prefill"}


@dataclass(slots=True)
class _Attempt:
    number: int
    prefill: str | None
    decode: str | None
    max_tokens: int
    decoding: bool = False  # The decode node has sent a token, so the prefill node no longer matters.
    # The decode node's tokens that outran the prefill node's scores. Until those are in, the prefill node matters.
    early: list[pb.Token] = field(default_factory=list)

    @property
    def nodes(self) -> tuple[str, ...]:
        return tuple(node_id for node_id in (self.decode, self.prefill) if node_id)

    def needs(self, node_id: str) -> bool:
        return node_id == self.decode or (node_id == self.prefill and not self.decoding)


@dataclass(slots=True)
class _RequestState:
    id: int
    request: Request
    prefill_index: int | None
    arrival_s: float
    outputs: dict[int, list[int]]  # The accepted tokens of each open choice.
    attempt: _Attempt | None = None
    retries: int = 0
    moves: int = 0
    moved_s: float = float("-inf")  # When the last of those began.
    cached_tokens: int | None = None
    scores: list[pb.Token] = field(default_factory=list)

    @property
    def lacks_scores(self) -> bool:
        return self.request.scores_prompt and len(self.scores) < len(self.request.prompt) - 1

    @property
    def least_pool(self) -> int:
        return least_pool(self.request, 1 + max(map(len, self.outputs.values())))


class ControllerCore:
    def __init__(
        self, name: str, settings: SchedulingSettings, fingerprint: Fingerprint, timeout_s: float | None = None
    ) -> None:
        """`name` is never used again, not even by this controller after a restart."""
        self.roster = Roster(fingerprint)
        self.budget = DPBudget(settings.load_balance_method, has_priorities=settings.scheduling_policy == "priority")
        self.router = Router(self.budget, settings.local_prefill, settings.targets_s.get("tpot"))
        self.silences = Silences()
        self.moves = Moves(self.budget, self._send)
        self.requests: OrderedDict[int, _RequestState] = (
            OrderedDict()
        )  # Oldest first, so the first deadline is the head's.
        self._name = name
        self._timeout_s = timeout_s
        self._by_number: dict[int, tuple[_RequestState, _Attempt]] = {}
        self._waiting: dict[int, float] = {}  # Requests between attempts, and from when each may start its next.
        self._decode_expected_s = float("-inf")  # When a decode node was last seen on its way.
        self._request_ids = count()
        self._numbers = count(1)
        self._work: list[Work] = []

    @property
    def has_timers(self) -> bool:
        return bool(self._waiting or self.roster.has_dials or (self._timeout_s and self.requests))

    def take_work(self) -> list[Work]:
        work, self._work = self._work, []
        return work

    def submit(self, request: Request, choices: int, now: float, prefill_index: int | None = None) -> int:
        """Return the request's id, or raise RequestError."""
        self.router.check(request, prefill_index)
        state = _RequestState(
            next(self._request_ids), request, prefill_index, now, {choice: [] for choice in range(choices)}
        )
        self.requests[state.id] = state
        self._start(state, now)
        return state.id

    def cancel(self, request_id: int) -> None:
        if state := self.requests.pop(request_id, None):
            self._abort(state)
            self._waiting.pop(request_id, None)

    def fail(self, request_id: int, error: RequestError) -> None:
        self._work.append(Failed(request_id, error))
        self.cancel(request_id)

    def stop_choice(self, request_id: int, choice: int) -> None:
        """End one choice early, as when its text has reached a stop string."""
        state = self.requests.get(request_id)
        if state is None or state.outputs.pop(choice, None) is None:
            return
        if not state.outputs:
            self._finish(state)
        elif state.attempt:
            self._tell(state.attempt, pb.Abort(number=state.attempt.number, choice=choice))

    def members_changed(self, records: Iterable[NodeRecord], now: float, claimed: Iterable[str] = ()) -> None:
        """Take etcd's list of nodes. A node enters routing only with its stream's first reply."""
        replaced = self.roster.update(records, now, claimed)
        self._lose(replaced, now)
        self._work += map(CloseStream, replaced)
        for record in self.roster.paired():
            self.router.learn(record.role, record.index, record.capacity)
        self.tick(now)

    def stream_broke(self, node_id: str, reason: str, now: float) -> None:
        self.roster.stream_broke(node_id, reason, now)
        self._lose([node_id], now)
        self.tick(now)

    def reply(self, node_id: str, reply: pb.Reply, now: float) -> None:
        if node_id not in self.budget.nodes:
            self.roster.stream_opened(node_id)
            self.budget.add(self.roster.dialled[node_id])
        self.silences.heard(node_id)
        self.budget.update(node_id, reply.report)
        for progress in reply.progress:
            if (found := self._by_number.get(progress.number)) and not found[1].decoding:
                self._work.append(Entered(found[0].id, _PHASES[progress.phase]))
        for score in reply.scores:
            if found := self._by_number.get(score.number):
                self._accept_score(*found, score, now)
        for token in reply.tokens:
            if found := self._by_number.get(token.number):
                self._accept(*found, node_id, token, now)
        for failure in reply.failures:
            if found := self._by_number.get(failure.number):
                self._refused(*found, failure, now)
            else:
                self.moves.fail(failure.number, now)
        for news in reply.moves:
            if news.kind == pb.MoveNews.OFFER:
                self._offered(node_id, news, now)
            elif move := self.moves.hear(news, now):
                self._moved(move)

    def tick(self, now: float) -> None:
        by_cache = self.router.reads_caches
        for record in self.roster.take_dials(now):
            hello = pb.Hello(controller=self._name, incarnation=record.incarnation, wants_cache_changes=by_cache)
            self._work += OpenStream(record), SendCommand(record.id, pb.Command(hello=hello))
        while self._timeout_s and (oldest := next(iter(self.requests.values()), None)):
            if now - oldest.arrival_s < self._timeout_s:
                break
            message = f"The request did not finish in {self._timeout_s:g} s (--request-timeout)."
            self.fail(oldest.id, RequestError(message, status=504, code="timeout"))
        if self._waiting:
            self._start_waiting(now)

    def check_silence(self, now: float) -> None:
        """Move requests off the nodes that may have frozen. One with nowhere to go stays, since its node may wake."""
        for node_id in self.silences.check(now):
            self.budget.suspect(node_id)
        silent = {node.id for node in self.budget.nodes.values() if node.is_silent}
        for node_id in silent:
            self.moves.target_lost(node_id)
        for state, attempt in list(self._by_number.values()) if silent else ():
            lost = [each for each in (attempt.decode, attempt.prefill) if each in silent and attempt.needs(each)]
            is_new_move = now - state.moved_s > _ONE_MOVE_S
            if lost and state.moves + is_new_move <= MAX_MOVES and self.budget.has_ready("decode", state.least_pool):
                if is_new_move:
                    state.moves, state.moved_s = state.moves + 1, now
                self._redispatch(state, f"{lost[0]} has fallen silent", now, state.least_pool)

    def _start_waiting(self, now: float) -> None:
        if self.roster.expects_decode_node(now) or self.budget.is_draining("decode"):
            self._decode_expected_s = now
        for request_id in sorted(self._waiting, key=lambda each: (self.requests[each].request.priority, each)):
            from_s = self._waiting[request_id]
            if now >= from_s:
                self._start(self.requests[request_id], now)
            if request_id in self._waiting and now >= max(from_s, self._decode_expected_s) + PATIENCE_S:
                message = f"No decode node that could hold the request has been ready for {PATIENCE_S:g} s."
                self.fail(request_id, RequestError(message, status=503))

    def _start(self, state: _RequestState, now: float) -> None:
        if route := self._route(state, state.least_pool, now):
            self._waiting.pop(state.id, None)
            self._dispatch(state, route, now)
        else:
            self._waiting.setdefault(state.id, now)

    def _route(self, state: _RequestState, pool: int, now: float) -> Route | None:
        may_hand_off = state.retries < MAX_RETRIES  # The last try depends on one node alone.
        outputs = list(state.outputs.values())
        return self.router.route(state.request, outputs, pool, state.prefill_index, now, may_hand_off=may_hand_off)

    def _redispatch(self, state: _RequestState, cause: str, now: float, pool: int) -> None:
        """Start a new attempt at once, which does not count as a retry. Some ready decode node has that `pool`."""
        self._abort(state)
        self._work.append(Retried(state.id, cause))
        route = self._route(state, pool, now)
        assert route, "a request was moved with nowhere to go"
        self._dispatch(state, route, now)

    def _dispatch(self, state: _RequestState, route: Route, now: float) -> None:
        prefill, decode, max_tokens = route
        number = next(self._numbers)
        state.attempt = _Attempt(number, prefill.id if prefill else None, decode.id if decode else None, max_tokens)
        self._by_number[number] = state, state.attempt
        self._work.append(Dispatched(state.id, state.attempt.prefill, state.attempt.decode))
        self._send_dispatch(state, number, route, now)

    def _send_dispatch(
        self, state: _RequestState, number: int, route: Route, now: float, *, is_move: bool = False
    ) -> None:
        prefill, decode, max_tokens = route
        command = pb.Command()
        dispatch = command.dispatch
        dispatch.number, dispatch.age_s = number, now - state.arrival_s
        dispatch.scores_held, dispatch.is_move = len(state.scores), is_move
        write_request(dispatch.request, state.request)
        dispatch.request.max_tokens = max_tokens
        for index, output in state.outputs.items():
            dispatch.choices.add(index=index, output=output)
        if decode and (prefill or is_move):
            dispatch.receiver.address, dispatch.receiver.incarnation = decode.record.address, decode.record.incarnation
        tokens = len(state.request.prompt) + sum(map(len, state.outputs.values()))
        for node in decode, prefill:
            if node:
                prefills = node is (prefill or decode) and not is_move
                self.budget.charge(node, number, tokens, prefills=prefills, priority=state.request.priority)
                self._work.append(SendCommand(node.id, command))

    def _offered(self, source: str, offer: pb.MoveNews, now: float) -> None:
        if offer.number not in self._by_number or offer.number in self.moves.by_source_number:
            return  # Its source is about to hear so.
        state, attempt = self._by_number[offer.number]
        route = self.moves.route(source, offer, state.request, list(state.outputs.values()), attempt.max_tokens, now)
        if route and route.decode and attempt.decoding:
            move = Move(attempt.number, next(self._numbers), source, route.decode.record, route.max_tokens)
            self._send_dispatch(state, move.number, route, now, is_move=True)
            self.moves.begin(move)
        else:
            self.moves.decline(source, attempt.number)

    def _moved(self, move: Move) -> None:
        state, former = self._by_number[move.source_number]
        self.moves.finish(move, state.outputs)
        self._abort(state)
        state.attempt = _Attempt(move.number, None, move.target.id, move.max_tokens, decoding=True)
        self._by_number[move.number] = state, state.attempt
        self._work.append(Dispatched(state.id, former.prefill, move.target.id))

    def _accept_score(self, state: _RequestState, attempt: _Attempt, score: pb.Token, now: float) -> None:
        """An attempt's scores come from one node, in order, from where its dispatch said."""
        state.scores.append(score)
        if attempt.decode and not state.lacks_scores:
            early, attempt.early = attempt.early, []
            for token in early:
                if state.attempt is attempt:
                    self._accept(state, attempt, attempt.decode, token, now)

    def _accept(self, state: _RequestState, attempt: _Attempt, node_id: str, token: pb.Token, now: float) -> None:
        if not attempt.decoding and node_id == attempt.decode:
            if state.lacks_scores:
                attempt.early.append(token)
                return
            attempt.decoding = True
            self.router.backoff.succeeded(attempt.nodes)
            self._work.append(Entered(state.id, "decode"))
        # The decode node repeats the prefill node's token, so it leaves no gap: any other position is a repeat.
        output = state.outputs.get(token.choice)
        if output is None or token.position != len(output):
            return
        if state.cached_tokens is None:
            state.cached_tokens = token.cached_tokens
        output.append(token.token)
        reason = state.request.finish_reason(token.token, len(output))
        if not reason and len(output) == attempt.max_tokens:
            # It has filled its node's pool. Only for much more room is it worth computing its context again.
            pool = least_pool(state.request, 2 * len(output))
            if self.budget.has_ready("decode", pool):
                self._redispatch(state, "it has filled its node's KV pool", now, pool)
            else:
                reason = "length"
        top = read_sample(token).top if state.request.sampling.top_logprobs else ()
        self._work.append(
            Output(state.id, token.choice, token.token, token.logprob, reason, state.cached_tokens, top, state.scores)
        )
        if reason:
            del state.outputs[token.choice]
            if not state.outputs:
                self._finish(state)

    def _finish(self, state: _RequestState) -> None:
        self._work.append(Finished(state.id))
        self.cancel(state.id)

    def _refused(self, state: _RequestState, attempt: _Attempt, failure: pb.Failure, now: float) -> None:
        if failure.code == pb.Failure.RESOURCE_EXHAUSTED:
            self.fail(state.id, RequestError(failure.reason, code="context_length_exceeded"))
        elif failure.code == pb.Failure.GRAMMAR_FAILED:
            param = state.request.grammar.param if state.request.grammar else None
            self.fail(
                state.id, RequestError(f"The schema in {param} cannot be enforced: {failure.reason}.", param=param)
            )
        elif failure.code == pb.Failure.ADAPTER_MISSING:  # Its host was away when it was loaded, and is copying it.
            self.router.backoff.failed(attempt.nodes, now)
            self._retry(state, attempt, failure.reason, now, _COPY_BACKOFF_S * 2**state.retries)
        elif not attempt.decoding:  # Otherwise only the acknowledgement was lost.
            self.router.backoff.failed(attempt.nodes, now)
            cause = f"its KV transfer from {attempt.prefill} to {attempt.decode} failed: {failure.reason}"
            self._retry(state, attempt, cause, now, FIRST_BACKOFF_S * 2**state.retries)

    def _lose(self, node_ids: list[str], now: float) -> None:
        """Retry what depended on nodes whose streams have gone."""
        for node_id in node_ids:
            for state, attempt in list(self._by_number.values()):
                if attempt.needs(node_id):
                    self._retry(state, attempt, f"{node_id} was lost", now)
                elif node_id == attempt.prefill:
                    attempt.prefill = None
            self.moves.target_lost(node_id)
            self.budget.remove(node_id)
            self.silences.forget(node_id)

    def _retry(self, state: _RequestState, attempt: _Attempt, cause: str, now: float, delay_s: float = 0) -> None:
        self._abort(state)
        # A node that said it would leave was not crashed by this request, nor was one that hung up on the controller.
        was_leaving = any(self.budget.nodes[each].report.draining for each in attempt.nodes)
        if not (was_leaving or self.silences.was_just_paused(now)):
            state.retries += 1
        if state.retries > MAX_RETRIES:
            message = f"The request failed {state.retries} times, the last because {cause}."
            self.fail(state.id, RequestError(message, status=503))
        else:
            self._waiting[state.id] = now + delay_s
            self._work.append(Retried(state.id, cause))

    def _abort(self, state: _RequestState) -> None:
        """However an attempt ends, every node that was told of it hears so."""
        if attempt := state.attempt:
            state.attempt = None
            del self._by_number[attempt.number]
            self.moves.attempt_ended(attempt.number)
            self._tell(attempt, pb.Abort(number=attempt.number))

    def _tell(self, attempt: _Attempt, abort: pb.Abort) -> None:
        command = pb.Command(abort=abort)
        for node_id in attempt.nodes:
            self._send(node_id, command)

    def _send(self, node_id: str, command: pb.Command) -> None:
        if node_id in self.roster.dialled:
            self._work.append(SendCommand(node_id, command))
