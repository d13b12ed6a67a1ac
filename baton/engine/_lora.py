"""LoRA: a fixed number of slots for adapters, and for each row of a step the slot that applies to it.

Every tensor here keeps its address, so a recorded step or a CUDA graph serves any mix of adapters. Each rank fills its
slots from the host's store when a step first needs an adapter, so ranks need to agree on nothing but the slices.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from baton.core import Slice, power_of_two
from baton.engine.backends import Backend, Linear, LoraBank
from baton.engine.backends.cuda import Device
from baton.models import AdapterStore, LoraPair, Piece, Weight, by_module, padded_rank

_BASE = -1


class Adapters:
    def __init__(
        self, store: AdapterStore, slots: int, budget: int, backend: Backend, device: Device, dtype: torch.dtype
    ) -> None:
        self._store = store
        self._slots = slots
        self._backend = backend
        self._device = device
        self._dtype = dtype
        self._banks: list[tuple[Weight, LoraBank]] = []
        self._loaded: OrderedDict[str, int] = OrderedDict()  # The least recently used first.
        # For all the rows, and for those that are left once the model has dropped the ones that give no logits.
        self._maps = np.full((2, power_of_two(max(4, budget))), _BASE, np.int32)
        self._both = torch.tensor(self._maps, device=device.where)
        self._of_all, self._of_wanted = self._both
        self._rows = 0
        self._is_plain = True  # The maps name no adapter.

    def adapted(self, base: Linear, weight: Weight) -> Linear:
        """The base's weights stay as they are, in whatever form."""
        if not all(piece.name in self._store.shapes for piece in weight.pieces):
            return base
        self._banks.append((weight, bank := self._bank(weight)))
        add_lora = self._backend.add_lora

        def project(x: Tensor) -> Tensor:
            rows = x.shape[0]  # A graph's padding only adds to them.
            return add_lora(base(x), x, bank, self._of_wanted if rows < self._rows else self._of_all)

        return project

    def select(self, slices: Sequence[Slice]) -> None:
        """Call this before each step. Raise ValueError if it has more adapters than there are slots."""
        needed = dict.fromkeys(piece.adapter for piece in slices if piece.adapter)
        if len(needed) > self._slots:
            raise ValueError(f"a step has {len(needed)} adapters, and the engine has room for {self._slots}")
        for digest in sorted(needed, key=lambda digest: digest not in self._loaded):  # So that none is evicted.
            if digest not in self._loaded:
                self._load(digest)
            self._loaded.move_to_end(digest)
        lengths = [piece.stop - piece.start for piece in slices]
        self._rows = sum(lengths)
        if self._rows > self._maps.shape[1]:
            raise ValueError(f"a step has {self._rows} tokens, which is over the budget")
        if needed or not self._is_plain:
            slots = np.array([self._loaded.get(piece.adapter, _BASE) for piece in slices], np.int32)
            wanted = slots.repeat([len(piece.scored) + piece.draws for piece in slices])
            self._maps.fill(_BASE)
            self._maps[0, : self._rows], self._maps[1, : len(wanted)] = slots.repeat(lengths), wanted
            self._device.upload(self._maps, into=self._both)
        self._is_plain = not needed

    def _bank(self, weight: Weight) -> LoraBank:
        (outputs, inputs), parts, rank = weight.shape, by_module(weight), padded_rank(self._store.max_rank)
        edges, where = [0, *accumulate(len(_own_outputs(part)) for part in parts)], self._device.where
        return LoraBank(
            # Nothing past an adapter's rank is read, so on a CPU a slot takes memory only as it fills.
            a=torch.empty(self._slots, len(parts), rank, inputs, dtype=self._dtype, device=where),
            b=torch.empty(self._slots, rank, outputs, dtype=self._dtype, device=where),
            ranks=torch.zeros(self._slots, len(parts), dtype=torch.int32, device=where),
            edges=torch.tensor(edges, dtype=torch.int32, device=where),
        )

    def _load(self, digest: str) -> None:
        pairs = self._store.read(digest)
        adapted = {piece.name for weight, _ in self._banks for piece in weight.pieces}
        assert pairs.keys() <= adapted, "the model has left out a projection that adapters may change"
        stored = load_file(next(iter(pairs.values())).a.path)
        slot = len(self._loaded) if len(self._loaded) < self._slots else self._loaded.popitem(last=False)[1]
        for weight, bank in self._banks:
            _fill(bank, slot, weight, pairs, stored)
        self._loaded[digest] = slot


def _fill(
    bank: LoraBank, slot: int, weight: Weight, pairs: Mapping[str, LoraPair], stored: Mapping[str, Tensor]
) -> None:
    """A and B are cut as the base is. Where a rank has only some inputs, the sum over the ranks completes both."""
    parts = by_module(weight)
    ranks = [padded_rank(pair.rank) if (pair := pairs.get(part[0].name)) else 0 for part in parts]
    bank.ranks[slot] = torch.tensor(ranks, dtype=torch.int32)
    if not (most := max(ranks)):
        return
    (outputs, inputs), first = weight.shape, 0
    a, b = torch.zeros(len(parts), most, inputs), torch.zeros(most, outputs)
    for index, part in enumerate(parts):
        own = _own_outputs(part)
        if pair := pairs.get(part[0].name):
            a[index, : pair.rank] = stored[pair.a.key][:, part[0].part[1]]
            b[: pair.rank, first : first + len(own)] = stored[pair.b.key][own].T.float() * pair.scale
        first += len(own)
    bank.a[slot, :, :most] = a
    bank.b[slot, :most] = b[:, list(weight.order)] if weight.order else b  # An order moves none out of its part.


def _own_outputs(part: list[Piece]) -> Tensor:
    return torch.cat([torch.arange(piece.shape[0])[piece.part[0]] for piece in part])
