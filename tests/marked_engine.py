"""An engine whose KV is a mark of the tokens that made it, so that one wrong block gives a wrong answer."""

import struct
from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from baton.core import KVShape, Sample, Window

LAYERS = 2
VOCABULARY = 997


def window_of(tokens):
    """An engine with this window has two more layers. No answer depends on them, but every step checks all it sees."""
    return Window(tokens, frozenset([LAYERS, LAYERS + 1]))


def shape_of(config):
    extra = len(config.window.layers) if config.window else 0
    return replace(MarkedEngine.shape, layers=LAYERS + extra, window=config.window)


def _mark(layer, previous, token):
    return hash((layer, previous, token))


def _start(adapter):
    """What the first token's mark follows, so that every mark depends on the adapter."""
    return int(adapter or "0", 16)


def _draw(marks, seed, choice, vocabulary):
    return hash((tuple(marks), seed, choice)) % vocabulary


def logits_of(marks, vocabulary):
    """Made-up logits, for the real sampler."""
    return np.random.default_rng(hash(tuple(marks)) % 2**64).standard_normal(vocabulary, np.float32)


def reference_marks(tokens, adapter=""):
    chains = (accumulate(tokens, partial(_mark, layer), initial=_start(adapter)) for layer in range(LAYERS))
    return [mark for chain in chains for mark in list(chain)[1:]]


def reference_logits(tokens, vocabulary):
    """The logits that follow `tokens`, worked out with no cache."""
    return logits_of(reference_marks(tokens), vocabulary)


def _fit(token, grammar, output):
    """A made-up grammar, whose text is a number. A token's remainder by that is set by the whole output before it."""
    return token - token % int(grammar.lark) + sum(output, len(output)) % int(grammar.lark)


def _score(marks, token):
    return -(hash((tuple(marks), token)) % 1000) / 8


def reference_scores(prompt, adapter=""):
    """The position, token and logprob of each token of a prompt but its first."""
    chains = [list(accumulate(prompt, partial(_mark, layer), initial=_start(adapter)))[1:] for layer in range(LAYERS)]
    return [
        (position, token, _score([mark for chain in chains for mark in chain[:position]], token))
        for position, token in enumerate(prompt[1:], 1)
    ]


def reference(request, choice=0, vocabulary=VOCABULARY):
    """What one undisturbed node would answer, worked out with no cache."""
    layers, output = [[] for _ in range(LAYERS)], []
    pending = request.prompt
    while not output or not request.finish_reason(output[-1], len(output)):
        for layer, marks in enumerate(layers):
            for token in pending:
                marks.append(_mark(layer, marks[-1] if marks else _start(request.adapter), token))
        token = _draw([mark for marks in layers for mark in marks], request.sampling.seed, choice, vocabulary)
        pending = [_fit(token, request.grammar, output) if request.grammar else token]
        output += pending
    return output


class MarkedEngine:
    kernel = "marked"
    guides = None
    graph_steps = 0
    allocate_on_device = None
    shape = KVShape(layers=LAYERS, heads=1, head_dim=1, item_bytes=4)

    def __init__(self, config, vocabulary=VOCABULARY):
        self.cache = self
        self._size = config.block_size
        self.shape = shape_of(config)
        self._num_blocks = config.num_blocks, config.window_blocks
        self._vocabulary = vocabulary
        self._pages = defaultdict(lambda: [-1] * self._size)  # By layer and block.

    def run(self, slices, on_layer=None):
        for layer in range(self.shape.layers):
            for piece in slices:
                (self._compute if layer < LAYERS else self._compute_in_window)(piece, layer)
            if on_layer:
                on_layer(layer + 1)
        return [self._verified(piece) if piece.draft else self._samples(piece) for piece in slices]

    def read_into(self, out, blocks, tokens, layers, heads):
        out[:] = self.read(blocks, tokens, layers)

    def read(self, blocks, tokens, layers):
        marks = [self._page(blocks, layer, index)[index % self._size] for layer in layers for index in tokens]
        return memoryview(struct.pack(f"{len(marks)}q", *marks))

    def write(self, blocks, tokens, layers, data, heads=None):
        slots = [(layer, index) for layer in layers for index in tokens]
        for (layer, index), mark in zip(slots, struct.unpack(f"{len(slots)}q", data), strict=True):
            self._page(blocks, layer, index)[index % self._size] = mark

    def copy_block(self, source, target, windowed=False):
        everything = range(self._size), range(LAYERS, self.shape.layers) if windowed else range(LAYERS)
        self.write([target], *everything, self.read([source], *everything))

    def expect(self, blocks, windowed=False):
        assert 0 <= min(blocks) <= max(blocks) < self._num_blocks[windowed]

    def marks(self, blocks, length):
        marks = []
        for layer in range(LAYERS):
            for start in range(0, length, self._size):
                marks += self._page(blocks, layer, start)[: length - start]
        return marks

    def _page(self, blocks, layer, index):
        block = blocks[index // self._size]
        assert 0 <= block < self._num_blocks[layer >= LAYERS]
        return self._pages[layer, block]

    def _compute(self, piece, layer):
        last = piece.start - 1
        mark = self._page(piece.blocks, layer, last)[last % self._size] if piece.start else _start(piece.adapter)
        for index, token in enumerate(piece.between(piece.start, piece.stop), piece.start):
            mark = _mark(layer, mark, token)
            self._page(piece.blocks, layer, index)[index % self._size] = mark

    def _compute_in_window(self, piece, layer):
        for index in range(max(0, piece.start + 1 - self.shape.window.tokens), piece.stop):
            page, slot = self._page(piece.window_blocks, layer, index), index % self._size
            mark = _mark(layer, self._page(piece.blocks, 0, index)[slot], 0)
            if index >= piece.start:
                page[slot] = mark
            assert page[slot] == mark, "a windowed layer's KV is wrong"

    def _verified(self, piece):
        samples = []
        for draw in piece.by_draw():
            samples += self._samples(draw)
            if not piece.confirms(samples):
                return samples

    def _samples(self, piece):
        if not piece.choices:
            return []
        marks = self.marks(piece.blocks, piece.stop)
        tokens = [_draw(marks, piece.sampling.seed, choice, self._vocabulary) for choice in piece.choices]
        return [Sample(token, logprob=-token / self._vocabulary) for token in tokens]


class MarkedDraftModel(MarkedEngine):
    """It draws what the model would, but for one token in four. Its KV must be right, though no answer shows that."""

    def __init__(self, config, vocabulary=VOCABULARY):
        super().__init__(replace(config, window=None), vocabulary)

    def _samples(self, piece):
        marks = reference_marks(piece.between(0, piece.stop))
        assert self.marks(piece.blocks, piece.stop) == marks, "the draft model's KV is wrong"
        return [each._replace(token=each.token + (marks[-1] % 4 == 0)) for each in super()._samples(piece)]


class _Guide:
    def __init__(self, grammar, outputs):
        self.grammar, self.outputs = grammar, outputs
        self.failure = "" if grammar.lark.isdigit() else "it is no number"


class GuidedEngine(MarkedEngine):
    """It also follows made-up grammars, and scores prompts."""

    def __init__(self, config, vocabulary=VOCABULARY):
        super().__init__(config, vocabulary)
        self.guides = SimpleNamespace(make=_Guide)

    def _samples(self, piece):
        scored = [(piece.tokens[position], self.marks(piece.blocks, position)) for position in piece.scored]
        drawn, output = super()._samples(piece), piece.between(piece.prompt_len, piece.stop)
        if guide := piece.guide:
            for choice in piece.choices:
                assert output[: len(guide.outputs[choice])] == guide.outputs[choice], "a guide has another output"
            drawn = [sample._replace(token=_fit(sample.token, guide.grammar, output)) for sample in drawn]
        return [*(Sample(token, _score(marks, token)) for token, marks in scored), *drawn]
