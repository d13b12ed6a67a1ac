"""A simulated cluster with marked KV, which checks the architecture's invariants after every event."""

from array import array
from collections import Counter
from dataclasses import replace
from functools import partial

from baton.core import Request, Sampling
from baton.protocol.transfer_pb2 import Answer
from baton.scheduling import State
from baton.settings import Settings
from baton.simulator import AMPLE_BLOCKS, Costs, SimulatedCluster
from baton.simulator._controller import Call
from tests.marked_engine import (
    VOCABULARY,
    GuidedEngine,
    MarkedDraftModel,
    reference,
    reference_marks,
    reference_scores,
    window_of,
)
from tests.marked_states import RecurrentEngine, check_state_pool

# The setting of the worked examples in docs/scheduling.md.
EXAMPLE = {"block_size": 4, "prefill_chunk_size": 4, "max_num_batched_tokens": 100, "local_prefill": "never"}


def prompt(length, name=0):
    """Prompts of different names share no token."""
    return list(range(1000 * (name + 1), 1000 * (name + 1) + length))


class Client:
    def __init__(self, request, choices, index=None, on_end=None):
        self.request = request
        self.tokens = [[] for _ in range(choices)]
        self.cached_tokens = None
        self.ends = []  # One entry for each time that it ended: None, or an error.
        self.cut_short = set()  # The choices that the client stopped.
        self.reasons = {}
        self.on_token = None
        self._on_end = on_end
        self._scores = reference_scores(request.prompt, request.adapter) if request.scores_prompt else []
        self.call = Call(request, choices, index, self._take, self._end)

    @property
    def error(self):
        (error,) = self.ends
        return error

    def _take(self, output):
        assert not self.ends, "a token came after the end"
        self.tokens[output.choice].append(output.token)
        self.cached_tokens, self.reasons[output.choice] = output.cached_tokens, output.finish_reason
        scores = [(each.position, each.token, each.logprob) for each in output.prompt_scores]
        assert scores == self._scores, "the prompt's scores are wrong"
        if self.on_token:
            self.on_token(output)

    def _end(self, error):
        self.ends.append(error)
        if self._on_end:
            self._on_end(self)

    def check(self, pools, vocabulary=VOCABULARY):
        """`pools` are the capacities of the decode nodes."""
        assert len(self.ends) == 1, f"the request ended {len(self.ends)} times"
        for choice, tokens in enumerate(self.tokens):
            if self.error and not tokens:
                continue
            expected = reference(self.request, choice, vocabulary)
            filled_a_pool = self.reasons.get(choice) == "length" and len(self.request.prompt + tokens) - 1 in pools
            whole = not (self.error or choice in self.cut_short or (self.request.is_open_ended and filled_a_pool))
            assert tokens == (expected if whole else expected[: len(tokens)]), "the tokens are wrong"


def _check_cache(node):
    """Every cached block has the KV of the tokens that it is cached under, whether or not a request has hit it."""
    links = {link.identity: link for link in node.core.scheduler.ledger.cache._by_hash.values()}
    for link in links.values():
        chain = [link]
        while chain[0].parent in links:
            chain.insert(0, links[chain[0].parent])
        if chain[0].depth == 1:
            tokens = array("I", b"".join(each.content for each in chain))
            marks = node.engine.marks([each.block for each in chain], len(tokens))
            assert marks == reference_marks(tokens, chain[0].parent.partition(":")[0]), (
                "a rejected draft's KV is cached"
            )


def _check_window_pool(ledger, config):
    holders = Counter()
    for state, sequences in ledger.by_state.items():
        for sequence in sequences:
            holders.update(held := ledger.windows.held_by(sequence))
            assert sequence.blocks or not held, "a sequence waits while it holds blocks"
            if state in (State.DECODING, State.MOVING):
                ahead = len(sequence.blocks) - sequence.computed // config.block_size
                assert len(held) <= config.blocks_behind + ahead, "a decode holds blocks that it has passed"
            else:
                assert len(held) <= config.window_peak or state is State.LEAVING, "a prompt holds more than its peak"
    assert holders == ledger.windows.pool._holders, "the pool's counts differ from what the sequences hold"


def _check_window_of_step(windows, config, sequence, piece):
    size, seen = config.block_size, max(0, piece.start + 1 - config.window.tokens)
    assert sequence.window_start <= seen, "a step reads a block that was freed or never sent"
    written = piece.window_blocks[piece.start // size : -(-piece.stop // size)]
    assert all(windows.pool._holders[block] == 1 for block in written), "a step writes to a shared block"


class Sim:
    def __init__(
        self,
        costs=None,
        seed=0,
        controllers=1,
        timeout_s=None,
        pools=None,
        vocabulary=VOCABULARY,
        window=None,
        window_share=0,
        state_slots=None,
        **settings,
    ):
        """`state_slots` has a number for each role, and makes the model recurrent."""
        settings = Settings(**settings)
        configs = {
            role: replace(settings.scheduler_config(role, on_gpu=True, default_blocks=AMPLE_BLOCKS), state_slots=slots)
            for role, slots in (state_slots or {}).items()
        }
        self._vocabulary = vocabulary
        self.cluster = SimulatedCluster(
            settings,
            costs or Costs(),
            seed,
            make_engine=partial(RecurrentEngine if state_slots else GuidedEngine, vocabulary=vocabulary),
            make_draft_model=partial(MarkedDraftModel, vocabulary=vocabulary),
            controllers=controllers,
            request_timeout_s=timeout_s,
            num_blocks=pools,
            window=window and window_of(window),
            window_share=window_share,
            configs=configs,
        )
        self.cluster.world.on_step = self._note_step
        self.clock, self.nodes = self.cluster.clock, self.cluster.nodes
        self.clients = []
        self.steps = []  # (node, {seed: tokens prefilled}, [seeds decoded])
        self._granted = set()
        self.cluster.network.send = partial(self._note_message, self.cluster.network.send)

    @property
    def controller(self):
        return self.cluster.controllers["controller-0"]

    @property
    def all_nodes(self):
        return [*self.nodes.values(), *self.cluster.fleet.departed]

    def send(
        self, tokens, max_tokens=2, *, choices=1, index=None, at=0, controller="controller-0", on_end=None, **fields
    ):
        """Send a request, whose seed is its index in `clients`, `at` seconds from now."""
        sampling = Sampling(seed=len(self.clients), min_tokens=fields.pop("min_tokens", 0))
        client = Client(Request(tokens, max_tokens, sampling, **fields), choices, index, on_end)
        self.clients.append(client)

        def submit():
            client.controller = self.cluster.controllers[controller]
            self.cluster.submit(client.call, controller)

        self.clock.after(at, submit)
        return client

    def cancel(self, client):
        client.cut_short = set(range(len(client.tokens)))
        client.controller.post(partial(client.controller.end, client.call, None))

    def stop_choice(self, client, choice):
        client.cut_short.add(choice)
        client.controller.stop_choice(client.call, choice)

    def run(self, *, errors_allowed=False, after_event=None):
        """Run until nothing is left to happen, and check the end state."""

        pools = set()

        def after():
            assert self.clock.now < 10_000, "the cluster never settles"
            # Not at the end, since a node that has switched roles has its former pool only until it restarts.
            pools.update(node.record.capacity for node in self.nodes.values() if node.record.role == "decode")
            self._check_invariants()
            if after_event:
                after_event()

        self.clock.run(after)
        for client in self.clients:
            client.check(pools, self._vocabulary)
            assert errors_allowed or client.error is None, client.error
        self._check_idle()
        for node in self.nodes.values():
            if node.core.drafter:
                _check_cache(node)

    def served(self, role):
        return [node.core.requests_served for name, node in self.nodes.items() if name.startswith(role)]

    def _note_message(self, send, end, message):
        """Grants are seen on the wire, since a node that thaws may give one and take it back within one event."""
        if isinstance(message, Answer) and message.HasField("grant"):
            core = end.host.core
            part = core.arrivals.transfers.get(end.label)
            (sequence,) = [part.sequence] if part else core.attempts[end.label].sequences
            assert sequence.blocks, "a grant holds no blocks"
            self._granted.add(end.label)
        send(end, message)

    def _note_step(self, node, slices):
        pairs = list(zip(node.core.scheduler.step_sequences, slices, strict=True))
        prefills = {
            piece.sampling.seed: piece.stop - piece.start for seq, piece in pairs if seq.state is State.PREFILLING
        }
        self.steps.append(
            (node.name, prefills, [piece.sampling.seed for seq, piece in pairs if seq.state is State.DECODING])
        )
        priorities = {seq.request.priority for seq, _ in pairs if seq.state is State.PREFILLING}
        assert len(priorities) <= 1, "a less urgent prompt shares a step"
        config = node.core.scheduler.config
        assert len({piece.adapter for piece in slices} - {""}) <= config.max_loras, "a step has too many adapters"
        if config.chunk_size:
            assert sum(piece.stop - piece.start for piece in slices) <= config.budget, "a step is over the budget"
        for sequence, piece in pairs:
            assert not piece.draft or piece.stop <= sequence.request.kv_tokens, "a draft goes past max_tokens"
            if config.window:
                _check_window_of_step(node.core.scheduler.ledger.windows, config, sequence, piece)
        written = [
            block
            for piece in slices
            for block in piece.blocks[piece.start // config.block_size : -(-piece.stop // config.block_size)]
        ]
        holders = node.core.scheduler.ledger.pool._holders
        assert all(holders[block] == 1 for block in written), "a step writes to a shared block"

    def _check_invariants(self):
        for node in reversed(self.nodes.values()):
            if node.alive and (node.core.attempts or node.core.scheduler.ledger.pool.held):
                self._check_node(node.core)

    def _check_node(self, core):
        ledger, config = core.scheduler.ledger, core.scheduler.config
        holders, running = [], 0
        for state, sequences in ledger.by_state.items():
            for sequence in sequences:
                assert state is State.LEAVING or sequence.attempt in core.attempts, "a sequence outlived its attempt"
                if state in (State.PENDING, State.EXPECTED, State.WAITING, State.ASKING):
                    assert not sequence.blocks, "a sequence waits while it holds blocks"
                    continue
                running += 1
                holders += sequence.blocks
                if (attempt := core.attempts.get(sequence.attempt)) and attempt.outgoing:
                    assert sequence.attempt in self._granted, "prefill blocks were taken before decode blocks"
        assert Counter(holders) == ledger.pool._holders, "the pool's counts differ from what the sequences hold"
        assert ledger.pool.held <= config.num_blocks
        assert Counter(block for each in ledger.decoding for block in each.blocks) == ledger._decode_holders
        assert all(len(ledger.cache.copies(block)) <= 1 for block in ledger.pool._evictable), "a spare copy is kept"
        assert running <= config.max_num_seqs
        if ledger.windows:
            _check_window_pool(ledger, config)
        if ledger.states:
            check_state_pool(ledger)
        if len(ledger.prefill_queue) > 1:
            assert ledger.prefill_queue.head().order == min(sequence.order for sequence in ledger.prefill_queue)

    def _check_idle(self):
        for node in self.nodes.values():
            assert not node.core.attempts, f"{node.name} still has attempts"
            assert not node.link.transfers | node.incoming, f"{node.name} still has transfers"
            moves = node.core.departures
            assert not any([moves._departures, moves._offered, node.core.arrivals.transfers]), "a move is left"
            assert not any(node.core.scheduler.ledger.load()), f"{node.name} still has load"
            windows = node.core.scheduler.ledger.windows
            assert not (windows and windows.pool.held), f"{node.name} still holds a window"
            states = node.core.scheduler.ledger.states
            assert not (states and states.pool.held), f"{node.name} still holds a state"
            assert not node.core.scheduler.ledger.levels(), f"{node.name} still counts a priority"
        for controller in self.cluster.controllers.values():
            assert not controller.core.requests
            assert not controller.core.moves.by_number
            assert set(controller.core.budget.nodes) == set(self.nodes), "a node is out of routing"
            for node in controller.core.budget.nodes.values():
                assert (node.tokens, node.requests, node.prefill_tokens) == (0, 0, 0), "an estimate is not back at 0"
