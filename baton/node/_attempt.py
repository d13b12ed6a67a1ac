"""All that a node knows of one attempt."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Self

from baton.core import AttemptId, Grammar
from baton.protocol import node_pb2 as pb
from baton.protocol import read_request
from baton.scheduling import Sequence, State
from decode_node import Grant
from prefill_node import Outgoing


class Phase(Enum):
    DISPATCHED = auto()  # It stays here while its grammar is compiled.
    # Its KV goes to another node.
    UNASKED = auto()  # Too many asks are open with that node.
    ASKED = auto()
    SENDING = auto()  # Granted: it is queued, prefilled and streamed.
    COMMITTED = auto()  # It holds its blocks until the acknowledgement.
    # Its KV comes from another node.
    AWAITING_ASK = auto()
    AWAITING_BLOCKS = auto()
    RECEIVING = auto()
    # It runs on another decode node, and is moving here.
    ARRIVING = auto()
    # Nothing crosses, or nothing more.
    RUNNING = auto()
    ENDED = auto()


TRANSITIONS = {
    Phase.DISPATCHED: {Phase.UNASKED, Phase.AWAITING_ASK, Phase.ARRIVING, Phase.RUNNING, Phase.ENDED},
    Phase.UNASKED: {Phase.ASKED, Phase.ENDED},
    Phase.ASKED: {Phase.SENDING, Phase.ENDED},
    Phase.SENDING: {Phase.COMMITTED, Phase.ENDED},
    Phase.COMMITTED: {Phase.ENDED},
    Phase.AWAITING_ASK: {Phase.AWAITING_BLOCKS, Phase.ENDED},
    Phase.AWAITING_BLOCKS: {Phase.RECEIVING, Phase.ENDED},
    Phase.RECEIVING: {Phase.RUNNING, Phase.ENDED},
    Phase.ARRIVING: {Phase.RUNNING, Phase.ENDED},
    Phase.RUNNING: {Phase.ENDED},
    Phase.ENDED: set(),
}
# The phases in which a transfer stream is open, at each of its ends.
SENDER_IS_CONNECTED = {Phase.ASKED, Phase.SENDING, Phase.COMMITTED}
RECEIVER_IS_CONNECTED = {Phase.AWAITING_BLOCKS, Phase.RECEIVING}


class MakeGuide(NamedTuple):
    """Slow work, to be done beside the steps. Its result goes to `NodeCore.guide_made`."""

    attempt: AttemptId
    grammar: Grammar
    outputs: dict[int, list[int]]


@dataclass(slots=True, eq=False)
class Attempt:
    id: AttemptId
    sequences: list[Sequence]  # One for each choice, but choices share one until their first token.
    phase: Phase = Phase.DISPATCHED
    outgoing: Outgoing | None = None  # If its KV goes to another node.
    grant: Grant | None = None  # While it is RECEIVING.
    carried_tokens: float = 0  # If its KV goes to another node: what that had cached, and what the link has sent.
    moves_here: bool = False
    has_begun: bool = False  # The controller has heard that its prefill runs.
    is_served: bool = False  # It has had its first token.

    @classmethod
    def of(cls, attempt: AttemptId, dispatch: pb.Dispatch, incarnation: str, arrival: tuple[float, int]) -> Self:
        """The dispatch alone says what the node of this `incarnation` does: send, receive, or all of the work."""
        request, receives = read_request(dispatch.request), dispatch.receiver.incarnation == incarnation
        starts: list[tuple[tuple[int, ...], list[int]]]
        if any(choice.output for choice in dispatch.choices):
            starts = [((choice.index,), list(choice.output)) for choice in dispatch.choices]
        else:
            starts = [(tuple(choice.index for choice in dispatch.choices), [])]
        state = State.EXPECTED if receives else State.PENDING
        place = request.priority, *arrival
        sequences = [
            Sequence(attempt, request, request.prompt + output, choices, (*place, choices[0]), [], state)
            for choices, output in starts
        ]
        if request.scores_prompt and not receives:
            sequences[0].unscored = range(1 + dispatch.scores_held, len(request.prompt))
        sends = sequences[0].is_sent = dispatch.HasField("receiver") and not receives
        outgoing = Outgoing(sequences[0], dispatch.receiver) if sends else None
        return cls(attempt, sequences, outgoing=outgoing, moves_here=dispatch.is_move)

    @property
    def kv_tokens(self) -> int:
        """The most KV that one of its sequences will hold on this node."""
        first = self.sequences[0]
        return len(first.tokens) if self.outgoing else first.request.kv_tokens

    @property
    def unsent_tokens(self) -> int:
        """Those whose KV has been computed, and waits for the link."""
        if not self.outgoing:
            return 0
        state = self.outgoing.state_tokens if self.phase is Phase.COMMITTED else 0
        return max(0, round(self.sequences[0].computed + state - self.carried_tokens))

    def move(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self.phase], f"an attempt cannot go from {self.phase.name} to {phase.name}"
        self.phase = phase
