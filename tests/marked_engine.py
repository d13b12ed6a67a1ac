"""An engine whose KV is a mark of the tokens that made it, so that one wrong block gives a wrong answer."""

import struct

from baton.core._step import KVShape, Sample

LAYERS = 2
VOCABULARY = 997


def _mark(layer, previous, token):
    return hash((layer, previous, token))


def _draw(marks, seed, choice, vocabulary):
    return hash((tuple(marks), seed, choice)) % vocabulary


def reference(request, choice=0, vocabulary=VOCABULARY):
    """What one undisturbed node would answer, worked out with no cache."""
    layers, output = [[] for _ in range(LAYERS)], []
    pending = request.prompt
    while not output or not request.finish_reason(output[-1], len(output)):
        for layer, marks in enumerate(layers):
            for token in pending:
                marks.append(_mark(layer, marks[-1] if marks else 0, token))
        pending = [_draw([mark for marks in layers for mark in marks], request.sampling.seed, choice, vocabulary)]
        output += pending
    return output


class MarkedEngine:
    kernel = "marked"
    shape = KVShape(layers=LAYERS, heads=1, head_dim=1, item_bytes=4)

    def __init__(self, config, vocabulary=VOCABULARY):
        self.cache = self
        self._size = config.block_size
        self._num_blocks = config.num_blocks
        self._vocabulary = vocabulary
        self._marks = {}

    def run(self, slices):
        return [self._run(piece) for piece in slices]

    def read(self, blocks, tokens, layers):
        marks = [self._marks.get(self._slot(blocks, layer, index), -1) for layer in layers for index in tokens]
        return memoryview(struct.pack(f"{len(marks)}q", *marks))

    def write(self, blocks, tokens, layers, data):
        slots = [self._slot(blocks, layer, index) for layer in layers for index in tokens]
        self._marks.update(zip(slots, struct.unpack(f"{len(slots)}q", data), strict=True))

    def copy_block(self, source, target):
        everything = range(self._size), range(LAYERS)
        self.write([target], *everything, self.read([source], *everything))

    def _slot(self, blocks, layer, index):
        block = blocks[index // self._size]
        assert 0 <= block < self._num_blocks
        return layer, block, index % self._size

    def _run(self, piece):
        for layer in range(LAYERS):
            mark = self._marks.get(self._slot(piece.blocks, layer, piece.start - 1), -1) if piece.start else 0
            for index in range(piece.start, piece.stop):
                mark = self._marks[self._slot(piece.blocks, layer, index)] = _mark(layer, mark, piece.tokens[index])
        if not piece.choices:
            return []
        marks = self.read(piece.blocks, range(piece.stop), range(LAYERS)).cast("q").tolist()
        tokens = [_draw(marks, piece.sampling.seed, choice, self._vocabulary) for choice in piece.choices]
        return [Sample(token, logprob=-token / self._vocabulary) for token in tokens]
