"""Which nodes have cached which blocks, as their reports say. It only steers dispatch, so it may be wrong."""

from collections.abc import Iterable

from baton.scheduling import prompt_hashes

# Each length at which some node's copy of a prompt ends, with the nodes that hold that much.
Holders = list[tuple[int, frozenset[str]]]

_NOBODY: frozenset[str] = frozenset()


class CacheIndex:
    """It has at most one entry for each block of the nodes' pools. Blocks that are reported together share a set."""

    def __init__(self) -> None:
        self._holders: dict[int, frozenset[str]] = {}
        self._block_sizes: set[int] = set()  # Of every node that has been here. Usually there is one.
        self._alone: dict[str, frozenset[str]] = {}  # Most blocks have one holder.
        self.has_gaps = False  # The model is recurrent, so nodes report only the blocks that have a snapshot.

    def add(self, node_id: str, block_size: int) -> None:
        self._block_sizes.add(block_size)
        self._alone[node_id] = frozenset([node_id])

    def remove(self, node_id: str) -> None:
        self.update(node_id, added=(), evicted=[digest for digest, ids in self._holders.items() if node_id in ids])
        del self._alone[node_id]

    def update(self, node_id: str, added: Iterable[int], evicted: Iterable[int]) -> None:
        index, alone = self._holders, self._alone[node_id]
        before, after = _NOBODY, alone
        for digest in added:
            if (ids := index.get(digest, _NOBODY)) is not before:
                before, after = ids, ids | alone if ids else alone
            index[digest] = after
        before, after = alone, _NOBODY
        for digest in evicted:
            if (ids := index.pop(digest, alone)) is not before:
                before, after = ids, ids - alone
            if after:
                index[digest] = after

    def holders(self, prompt: list[int], cache_salt: str) -> Holders:
        if self.has_gaps:
            return self._snapshot_holders(prompt, cache_salt)
        found: Holders = []
        for block_size in self._block_sizes if self._holders else ():
            length, holders = 0, _NOBODY
            for digest in prompt_hashes(prompt, block_size, cache_salt):
                if not (deeper := self._holders.get(digest)):
                    break
                # Caches evict chains from their ends, so the holders only ever thin out.
                if len(deeper) < len(holders):
                    found.append((length, holders))
                length, holders = length + block_size, deeper
            if holders:
                found.append((length, holders))
        return found

    def _snapshot_holders(self, prompt: list[int], cache_salt: str) -> Holders:
        return [
            (depth * block_size, ids)
            for block_size in (self._block_sizes if self._holders else ())
            for depth, digest in enumerate(prompt_hashes(prompt, block_size, cache_salt), 1)
            if (ids := self._holders.get(digest))
        ]


def cached_on(node_id: str, holders: Holders) -> int:
    most = 0
    for length, ids in holders:
        if length > most and node_id in ids:
            most = length
    return most
