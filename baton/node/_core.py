"""Every decision of a node, in either role. Pure code: events and the time go in, and work comes out.

The caller passes in one event at a time. After each it does all of `take_work()`, in order. Whenever no step is
running, it calls `start_step`, starts the slices that it gets, does the work, and later calls `finish_step`. Before
`start_step`, it runs the passes of the `drafter`, if there is one.
"""

from collections.abc import Callable
from itertools import count

from baton.core import AttemptId, Guide, KVShape, Role, Sample, Slice, never_fits
from baton.node._arrivals import Arrivals
from baton.node._attempt import RECEIVER_IS_CONNECTED, SENDER_IS_CONNECTED, Attempt, MakeGuide, Phase
from baton.node._departures import Departures
from baton.node._rates import Rates
from baton.node._reports import Reports, SendReply
from baton.protocol import node_pb2 as pb
from baton.protocol import transfer_pb2 as transfer_pb
from baton.scheduling import CopyBlock, CopyState, Scheduler, Sequence, State
from baton.scheduling.speculation import drafter_for
from baton.settings import SchedulerConfig
from decode_node import NO_GRANT, ExpectKV, Grant, ReceivingWork, Revoke, SendAnswer
from kv_transfer import Endpoint, Frame, Sent, TransferRefused
from prefill_node import AskWindows, CloseTransfer, SendingWork, refused

Work = SendReply | MakeGuide | CopyBlock | CopyState | SendingWork | ReceivingWork

_ENDED = "the attempt has ended"


class NodeCore:
    """The role tells controllers what to send here. What the node does with an attempt follows from its dispatch."""

    def __init__(self, role: Role, config: SchedulerConfig, incarnation: str, shape: KVShape) -> None:
        """`shape` is of rank 0's own heads. The caller sets `endpoints` before the first event, if there are more."""
        self.role = role
        self.incarnation = incarnation
        self.scheduler = Scheduler(config)
        self.drafter = drafter_for(self.scheduler)
        self.attempts: dict[AttemptId, Attempt] = {}
        self.endpoints = [Endpoint("", range(shape.heads))]
        self.has_adapter: Callable[[str], bool] = lambda digest: True  # Whether its host has one.
        self.draining = False
        self.moves_away = False  # It drains, and does not wait for its sequences to end.
        self.stalled = False  # Another rank has fallen silent.
        self.requests_served = 0
        self.kv_bytes_sent = 0
        self.kv_bytes_received = 0
        self.steps = 0
        self.graph_steps = 0
        self._shape = shape
        self._state_tokens = shape.state_tokens
        self._reports = Reports(incarnation)
        self._rates = Rates(config)
        self._windows = AskWindows(config)
        self.departures = Departures(self.scheduler, shape, self._reports)
        self.arrivals = Arrivals(self.scheduler, shape)
        self._early_asks: set[AttemptId] = set()  # They outran their dispatch, or the compiling of its grammar.
        self._work: list[Work] = []
        self._slices: list[Slice] = []
        self._step_started_s = 0.0
        self._dispatches = count()

    @property
    def is_idle(self) -> bool:
        return not (self.attempts or self._slices)

    def drain(self, *, moves: bool) -> None:
        self.draining, self.moves_away = True, moves or self.moves_away

    def resume(self) -> None:
        self.draining = self.moves_away = False

    def switch(self, role: Role, config: SchedulerConfig, incarnation: str) -> None:
        """Become a new node with the same pools and prefix cache. It is idle, and the caller has ended its streams."""
        assert self.is_idle, "only an idle node switches"
        self.role, self.incarnation = role, incarnation
        self.scheduler.reconfigure(config)
        self.drafter = drafter_for(self.scheduler)
        self._reports.start_afresh(incarnation)
        computed = self._rates.prompt_tokens_computed
        self._rates, self._windows = Rates(config), AskWindows(config)
        self._rates.prompt_tokens_computed = computed
        for attempt_id in sorted(self._early_asks):
            self._refuse(attempt_id, _ENDED)
        self.resume()

    def take_work(self) -> list[Work]:
        self._advance()
        ledger = self.scheduler.ledger
        load = ledger.load()._asdict() | {
            "unsent_tokens": self._unsent_tokens(),
            "requests_served": self.requests_served,
            "kv_bytes_sent": self.kv_bytes_sent,
            "kv_bytes_received": self.kv_bytes_received,
            "preemptions": self.scheduler.preemptions,
            "sequences_moved_out": self.departures.sequences_moved,
            "sequences_moved_in": self.arrivals.sequences_moved,
            "draining": self.draining,
            "stalled": self.stalled,
        }
        steps = {"graph_steps": self.graph_steps, "eager_steps": self.steps - self.graph_steps}
        counts = steps | self._rates.report() | self._draft_counts() | {"state_tokens": self._state_tokens}
        work, self._work = self._work, []
        return [*work, *self._reports.take(load, counts, ledger.take_hit_changes(), ledger.levels)]

    def _draft_counts(self) -> dict[str, int | list[int]]:
        if not (drafter := self.drafter):
            return {}
        accepted = drafter.accepted_by_position
        return {"drafts": drafter.drafts, "draft_tokens": drafter.draft_tokens, "accepted_by_position": accepted}

    def _unsent_tokens(self) -> int:
        ledger = self.scheduler.ledger
        sequences = *ledger.chunk_queue, *ledger.by_state[State.SENDING]
        return sum([self.attempts[sequence.attempt].unsent_tokens for sequence in sequences])

    # From controllers.

    def connect(self, hello: pb.Hello) -> None:
        """A controller has opened its stream. If it had another, that one has ended."""
        self.disconnect(hello.controller)
        self._reports.connect(hello, self.scheduler.ledger.hit_hashes())

    def disconnect(self, controller: str) -> None:
        self._reports.disconnect(controller)
        for attempt in [each for each in self.attempts.values() if each.id.controller == controller]:
            self._end(attempt)

    def heartbeat(self, now: float) -> None:
        """Have the next `take_work` report to every controller. The caller does this every HEARTBEAT_S."""
        self._reports.heartbeat()
        self.departures.heartbeat()
        self._rates.heartbeat(now, stalled=self.stalled)

    def command(self, controller: str, command: pb.Command, now: float) -> None:
        if command.HasField("batch"):
            for each in command.batch.commands:
                self.command(controller, each, now)
        elif command.HasField("dispatch"):
            self._dispatch(AttemptId(controller, command.dispatch.number), command.dispatch, now)
        elif command.HasField("move"):
            if attempt := self.attempts.get(AttemptId(controller, command.move.number)):
                (self.arrivals if attempt.phase is Phase.ARRIVING else self.departures).obey(attempt, command.move)
        elif attempt := self.attempts.get(AttemptId(controller, command.abort.number)):
            if command.abort.HasField("choice"):
                self._drop_choice(attempt, command.abort.choice)
            else:
                self._end(attempt)

    def guide_made(self, attempt_id: AttemptId, guide: Guide | None) -> None:
        if (attempt := self.attempts.get(attempt_id)) is None:
            return
        if guide is None or guide.failure:
            self._fail(attempt, pb.Failure.GRAMMAR_FAILED, guide.failure if guide else "the node has no vocabulary")
            return
        for sequence in attempt.sequences:
            sequence.guide = guide
        self._start(attempt)

    def _dispatch(self, attempt_id: AttemptId, dispatch: pb.Dispatch, now: float) -> None:
        self._reports.dispatched(attempt_id)
        attempt = Attempt.of(attempt_id, dispatch, self.incarnation, (now - dispatch.age_s, next(self._dispatches)))
        if attempt.kv_tokens > (capacity := self.scheduler.config.capacity):
            reason = never_fits(attempt.kv_tokens, capacity, self.role)
            self._reports.failure(attempt_id, pb.Failure.RESOURCE_EXHAUSTED, reason)
            return
        if (adapter := dispatch.request.adapter) and not self.has_adapter(adapter):
            self._reports.failure(
                attempt_id, pb.Failure.ADAPTER_MISSING, f"a {self.role} node's host lacks its adapter"
            )
            return
        self.attempts[attempt_id] = attempt
        for sequence in attempt.sequences:
            self.scheduler.ledger.enter(sequence)
        if grammar := attempt.sequences[0].request.grammar:
            outputs = {choice.index: list(choice.output) for choice in dispatch.choices}
            self._work.append(MakeGuide(attempt_id, grammar, outputs))
        else:
            self._start(attempt)

    def _start(self, attempt: Attempt) -> None:
        if attempt.outgoing:
            attempt.move(Phase.UNASKED)
            self._windows.add(attempt.outgoing)
        elif attempt.moves_here:
            attempt.move(Phase.ARRIVING)
            self._reports.move(attempt.id, kind=pb.MoveNews.READY)
        elif attempt.sequences[0].state is State.EXPECTED:
            attempt.move(Phase.AWAITING_ASK)
        else:
            attempt.move(Phase.RUNNING)
            self._queue_choices(attempt)

    def _queue_choices(self, attempt: Attempt) -> None:
        """Of choices that have begun elsewhere, one computes the prompt. The others follow it, and share its blocks."""
        states = {sequence.state for sequence in attempt.sequences}
        pending = [sequence for sequence in attempt.sequences if sequence.state is State.PENDING]
        if State.DECODING not in states:
            pending = [] if states & {State.WAITING, State.PREFILLING} else pending[:1]
        for sequence in pending:
            self.scheduler.ledger.move(sequence, State.WAITING)

    def _drop_choice(self, attempt: Attempt, choice: int) -> None:
        for sequence in attempt.sequences:
            if sequence.choices == (choice,):
                self.scheduler.release(sequence)
            elif choice in sequence.choices:
                sequence.choices = tuple(each for each in sequence.choices if each != choice)
        if attempt.phase is Phase.RUNNING:
            self._queue_choices(attempt)
        self._end_if_done(attempt)

    # Steps.

    def start_step(self, now: float) -> list[Slice]:
        self._advance()
        self.departures.offer_victim(self.attempts)
        self._slices, self._step_started_s = self.scheduler.schedule(now), now
        self._rates.step_started(now)
        for sequence in self.scheduler.ledger.chunk_queue:
            if not (attempt := self.attempts[sequence.attempt]).has_begun:
                attempt.has_begun = True
                self._reports.progress(attempt.id, pb.Progress.PREFILL)
            if attempt.outgoing:
                self._work += attempt.outgoing.send_up_to(self.scheduler.computed_after_step(sequence))
        return self._slices

    def finish_step(self, samples: list[list[Sample]], now: float) -> None:
        results = list(zip(self.scheduler.step_sequences, self._slices, samples, strict=True))
        decodes = self.scheduler.step_decodes
        self._rates.step_finished(self._slices, decodes, now)
        self.scheduler.apply(now)
        self.steps += 1
        for sequence, piece, drawn in results:
            if (attempt := self.attempts.get(sequence.attempt)) is None:
                continue
            if piece.guide and piece.guide.failure:
                self._fail(attempt, pb.Failure.GRAMMAR_FAILED, piece.guide.failure)
            elif sequence.state is State.DECODING:
                for sample in drawn:
                    self._reports.token(sequence, piece.choices[0], sample)
                    self.scheduler.append(sequence, sample.token)
            elif sequence.state is State.PREFILLING:
                self._reports.scores(attempt.id, piece.scored, drawn)
                if piece.choices:
                    first = dict(zip(piece.choices, drawn[len(piece.scored) :], strict=True))
                    self._prefilled(attempt, sequence, first)
            if sequence.state is State.DONE:
                self._end_if_done(attempt)
        if self.drafter:
            seconds = now - self._step_started_s
            self.drafter.step_finished(results[:decodes], seconds, had_prompts=len(results) > decodes)
        self._slices = []

    def _prefilled(self, attempt: Attempt, sequence: Sequence, first: dict[int, Sample]) -> None:
        """A sequence's KV is complete, and each choice has its next token. Decode it here, or commit it elsewhere."""
        self.requests_served += not attempt.is_served
        attempt.is_served = True
        for choice in sequence.choices:
            self._reports.token(sequence, choice, first[choice])
        length = sequence.output_len + 1
        if not attempt.outgoing:
            forks, copies = self.scheduler.start_decoding(sequence, first)
            attempt.sequences += forks
            self._work += copies
            self._queue_choices(attempt)
        elif all(sequence.request.finish_reason(first[choice].token, length) for choice in sequence.choices):
            self._end(attempt)
        else:
            attempt.move(Phase.COMMITTED)
            self.scheduler.ledger.move(sequence, State.SENDING)
            self._work.append(attempt.outgoing.commit(first))

    def _advance(self) -> None:
        """Take the moves and the hand-offs as far as the last events allow."""
        self._work += *self.departures.advance(), *self.arrivals.advance()
        if self.moves_away:
            self.departures.offer_all(self.attempts.values())
        for attempt_id in self._windows.take_due():
            self._send_ask(self.attempts[attempt_id])
        for attempt_id in sorted(self._early_asks):
            self._match_ask(attempt_id)
        for sequence in self.scheduler.grant():
            attempt = self.attempts[sequence.attempt]
            attempt.move(Phase.RECEIVING)
            attempt.grant = Grant(sequence, ExpectKV.of_prompt(sequence, self.incarnation), self._shape, self.endpoints)
            self._work += attempt.grant.expectation, *attempt.grant.announce()

    # The sending side.

    def answer(self, attempt_id: AttemptId, answer: transfer_pb.Answer) -> None:
        """The receiver has said something on an attempt's transfer stream."""
        if attempt_id in self.departures.transfers:
            self.departures.answer(attempt_id, answer)
        if (attempt := self.attempts.get(attempt_id)) is None or attempt.outgoing is None:
            return
        if answer.HasField("refusal"):
            self.transfer_broke(attempt_id, refused(answer))
        elif answer.HasField("acknowledgement"):
            self._end(attempt)
        elif attempt.phase is Phase.ASKED:
            attempt.move(Phase.SENDING)
            attempt.carried_tokens = answer.grant.held_tokens
            self._work.append(attempt.outgoing.take_grant(answer.grant, self._shape))
            self.scheduler.ledger.move(attempt.outgoing.sequence, State.WAITING)
            self._reports.progress(attempt_id, pb.Progress.QUEUE)

    def transfer_broke(self, attempt_id: AttemptId, reason: str) -> None:
        if attempt_id in self.departures.transfers:
            self.departures.broke(attempt_id, reason)
        elif (attempt := self.attempts.get(attempt_id)) and attempt.phase in SENDER_IS_CONNECTED:
            self._fail(attempt, pb.Failure.TRANSFER_FAILED, reason)

    def kv_sent(self, attempt_id: AttemptId, sent: Sent) -> None:
        """A frame of rank 0 has left."""
        self.kv_bytes_sent += sent.kv_bytes
        if (attempt := self.attempts.get(attempt_id)) and attempt.outgoing:
            sent = sent._replace(tokens=sent.tokens / attempt.outgoing.share)  # Routing counts a prompt's tokens.
            attempt.carried_tokens += sent.tokens
        if self.role == "prefill":  # Moves say nothing of whether the link keeps up with prompts.
            self._rates.sent(sent)

    def _send_ask(self, attempt: Attempt) -> None:
        assert attempt.outgoing, "only a sender asks"
        attempt.move(Phase.ASKED)
        self._work.append(attempt.outgoing.ask())
        self._reports.progress(attempt.id, pb.Progress.GRANT)

    # The receiving side.

    def ask(self, ask: transfer_pb.Ask) -> None:
        """A transfer stream has opened, for an attempt that has no other."""
        attempt_id = AttemptId(ask.controller, ask.number)
        if ask.incarnation != self.incarnation:
            self._refuse(attempt_id, "the ask is for another incarnation of this node")
        elif ask.HasField("round"):
            self.arrivals.ask(ask, self.attempts.get(AttemptId(ask.round.controller, ask.number)), self.endpoints)
        else:
            self._early_asks.add(attempt_id)

    def frame(self, attempt_id: AttemptId, frame: Frame) -> list[int]:
        """Return the block table through which to write a frame, or raise TransferRefused. Queue the write at once."""
        if not (grant := self._grant(attempt_id)):
            raise TransferRefused(NO_GRANT)
        grant.landing.accept(frame)
        self.kv_bytes_received += frame.data.nbytes
        return grant.expectation.table(self._shape, frame)

    def frame_written(self, attempt_id: AttemptId) -> bool:
        """Return whether a commit was waiting for it, as one can for a frame that came on a lane."""
        if grant := self._grant(attempt_id):
            grant.landing.written()
        return self._settle(attempt_id)

    def commit(self, attempt_id: AttemptId, commit: transfer_pb.Commit) -> None:
        """Start decoding once every head has landed, or raise TransferRefused."""
        if not (grant := self._grant(attempt_id)):
            raise TransferRefused(NO_GRANT)
        grant.take_commit(commit)
        self._settle(attempt_id)

    def follower_expects(self, attempt_id: AttemptId) -> None:
        if grant := self._grant(attempt_id):
            grant.unready -= 1
            self._work += grant.announce()

    def follower_landed(self, attempt_id: AttemptId) -> None:
        if grant := self._grant(attempt_id):
            grant.unlanded -= 1
            self._settle(attempt_id)

    def _settle(self, attempt_id: AttemptId) -> bool:
        """Act on the attempt's commit if it now counts, and return whether it did."""
        if not (grant := self._grant(attempt_id)) or not grant.is_complete:
            return False
        if attempt_id in self.arrivals.transfers:
            self.arrivals.landed(attempt_id)
            return True
        attempt = self.attempts[attempt_id]
        if first := grant.first_tokens():
            attempt.move(Phase.RUNNING)
            attempt.grant = None
            self._work.append(SendAnswer(attempt_id, transfer_pb.Answer(acknowledgement={})))
            self._prefilled(attempt, attempt.sequences[0], first)
            self._end_if_done(attempt)
        else:  # The sender heard first that those choices have stopped.
            self._end(attempt, "the commit has no token for any open choice")
        return True

    def transfer_ended(self, attempt_id: AttemptId, reason: str) -> None:
        """A grant lives only as long as its stream. It is the sender that tells the controller."""
        if attempt_id in self._early_asks:
            self._refuse(attempt_id, reason)
        elif attempt_id in self.arrivals.transfers:
            self.arrivals.broke(attempt_id, reason)
        elif (attempt := self.attempts.get(attempt_id)) and attempt.phase in RECEIVER_IS_CONNECTED:
            self._end(attempt, reason)

    def _match_ask(self, attempt_id: AttemptId) -> None:
        attempt = self.attempts.get(attempt_id)
        if attempt and attempt.phase is Phase.AWAITING_ASK:
            self._early_asks.remove(attempt_id)
            attempt.move(Phase.AWAITING_BLOCKS)
            self.scheduler.ledger.move(attempt.sequences[0], State.ASKING)
        elif self._reports.was_dispatched(attempt_id) and not (attempt and attempt.phase is Phase.DISPATCHED):
            self._refuse(attempt_id, _ENDED)

    def _grant(self, attempt_id: AttemptId) -> Grant | None:
        holder = self.attempts.get(attempt_id) or self.arrivals.transfers.get(attempt_id)
        return holder.grant if holder else None

    def _refuse(self, attempt_id: AttemptId, reason: str) -> None:
        self._early_asks.discard(attempt_id)
        self._work.append(SendAnswer(attempt_id, transfer_pb.Answer(refusal=reason)))

    # Endings.

    def _fail(self, attempt: Attempt, code: "pb.Failure.Code", reason: str) -> None:
        self._reports.failure(attempt.id, code, reason)
        self._end(attempt)

    def _end_if_done(self, attempt: Attempt) -> None:
        if all(sequence.state in (State.LEAVING, State.DONE) for sequence in attempt.sequences):
            self._end(attempt)

    def _end(self, attempt: Attempt, refusal: str = _ENDED) -> None:
        """Free all that an attempt holds here. Every way out leads through this, any number of times."""
        if attempt.phase is Phase.ENDED:
            return
        if attempt.outgoing and attempt.phase is Phase.UNASKED:
            self._windows.remove(attempt.outgoing)
        elif attempt.phase in SENDER_IS_CONNECTED:
            self._work.append(CloseTransfer(attempt.id))
        elif attempt.phase in RECEIVER_IS_CONNECTED or attempt.id in self._early_asks:
            if attempt.grant:
                self._work.append(Revoke(attempt.id))
            self._refuse(attempt.id, refusal)
        attempt.move(Phase.ENDED)
        del self.attempts[attempt.id]
        for sequence in attempt.sequences:
            self.scheduler.release(sequence)
